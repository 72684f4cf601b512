package main

import (
	"testing"
	"time"
)

// An outage excuses what would be a breach, so it must cover no more than it did.
func TestCalmBetweenOutages(t *testing.T) {
	at := func(second int64) time.Time { return time.Unix(second, 0) }
	here, elsewhere := &node{}, &node{}
	all := outages{
		{driverAway, here, at(10), at(20)},
		{driverAway, elsewhere, at(20), at(60)},
		{consulAway, here, at(25), at(50)},
		{driverAway, here, at(30), at(35)},
		{driverAway, here, at(70), time.Time{}},
	}
	for _, c := range []struct {
		least          cause
		from, to, want int64
	}{
		{consulAway, 0, 8, 8},
		{consulAway, 12, 18, 0},
		{consulAway, 12, 52, 5},
		{consulAway, 26, 58, 8},
		{driverAway, 12, 52, 17},
		{driverAway, 65, 200, 5},
	} {
		if got := all.longestCalm(here, c.least, at(c.from), at(c.to)); got != time.Duration(c.want)*time.Second {
			t.Errorf("%+v: got %s", c, got)
		}
	}
}

// One rotation excuses nothing, however recent: cross-signing must cover it.
func TestRotationBeforeLast(t *testing.T) {
	all := rotations{time.Unix(10, 0), time.Unix(50, 0), time.Unix(52, 0)}
	for second, want := range map[int64]time.Time{5: {}, 11: {}, 51: all[0], 53: all[1], 500: all[1]} {
		if got := all.beforeLast(time.Unix(second, 0)); !got.Equal(want) {
			t.Errorf("at %d s: got %s, want %s", second, got, want)
		}
	}
}

package main

import (
	"errors"
	"testing"
	"time"
)

func TestAFaultExcusesOnlyTheCallsInItsWay(t *testing.T) {
	reset := errors.New("reset")
	for name, c := range map[string]struct {
		call
		mendedAgo time.Duration
		want      breach
	}{
		"in its way":       {call{instance: "a", err: reset, missing: 1}, 0, ""},
		"another instance": {call{instance: "b", err: reset}, 0, failedCall},
		"after the repair": {call{instance: "a", err: reset}, 2 * slack, failedCall},
		"cut short":        {call{instance: "b", err: reset, missing: 1}, 0, damagedBytes},
		"changed":          {call{instance: "a", err: reset, changed: 1}, 0, damagedBytes},
		"hung":             {call{instance: "a", err: errHung}, 0, failedCall},
	} {
		checker, now := newChecker(t), time.Now()
		checker.traffic.disruptions = []*disruption{{now.Add(-time.Minute), now.Add(-c.mendedAgo), func(c call) bool { return c.instance == "a" }}}
		c.from, c.lastGood = &proxyTask{service: friend}, now
		checker.ended(c.call)
		checker.judgeFailures(now.Add(time.Minute))
		if len(checker.counts) != min(len(c.want), 1) || c.want != "" && checker.counts[c.want] != 1 {
			t.Errorf("%s: %v, want %q", name, checker.counts, c.want)
		}
	}
}

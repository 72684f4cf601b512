package deliver

import (
	"math/rand/v2"
	"testing"
	"time"
)

// Replicas learn of a change at different times, and must still keep apart.
func TestTurnsOfTwoSlotsKeepApart(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	within := func(limit time.Duration) time.Duration { return time.Duration(random.Int64N(int64(limit))) }
	for range 100_000 {
		stagger, slots := time.Second+within(10*time.Second), 2+random.IntN(5)
		a := Method{Stagger: stagger, Splay: time.Duration(slots)*stagger + within(stagger), Slot: random.IntN(slots)}
		b := a
		b.Slot = (a.Slot + 1 + random.IntN(slots-1)) % slots
		now := time.Unix(1_800_000_000, 0).Add(within(24 * time.Hour))
		turn, other := a.Turn(now), b.Turn(now.Add(within(2*a.Splay)-a.Splay))
		if wait := turn.Sub(now); wait < 0 || wait >= a.Splay || !a.Turn(turn).Equal(turn) {
			t.Fatalf("%+v at %s waits %s", a, now, wait)
		}
		if gap := turn.Sub(other).Abs(); gap < stagger-min(stagger/4, maxLateness) {
			t.Fatalf("%+v and %+v restart %s apart", a, b, gap)
		}
	}
}

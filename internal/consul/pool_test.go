package consul

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer/issuertest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

func workFor(d time.Duration) func(context.Context) error {
	return func(ctx context.Context) error {
		wait.Sleep(ctx, d)
		return ctx.Err()
	}
}

func TestRenewalsLeaveSlotsForStarts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPool(SignSlots, StartSlots)
		for range 100 {
			issuertest.Background(t, func(ctx context.Context) { _ = p.Do(ctx, false, workFor(time.Hour)) })
		}
		synctest.Wait()
		began := time.Now()
		if err := p.Do(t.Context(), true, workFor(0)); err != nil || time.Since(began) > 0 {
			t.Errorf("a start waited %s behind hung renewals: %v", time.Since(began), err)
		}
	})
}

func TestStartsGoAheadOfWaitingRenewals(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPool(1, 0)
		var order []bool
		var wg sync.WaitGroup
		for _, urgent := range []bool{false, false, true, false, true} {
			wg.Go(func() {
				_ = p.Do(t.Context(), urgent, func(ctx context.Context) error {
					order = append(order, urgent)
					return workFor(time.Second)(ctx)
				})
			})
			synctest.Wait()
		}
		wg.Wait()
		if want := []bool{false, true, true, false, false}; !slices.Equal(order, want) {
			t.Errorf("ran in the order %v, want %v", order, want)
		}
	})
}

func TestHungStartGivesWayToANewOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPool(SignSlots, StartSlots)
		var preempted atomic.Int32
		for range SignSlots {
			issuertest.Background(t, func(ctx context.Context) {
				if errors.Is(p.Do(ctx, true, workFor(time.Hour)), errPreempted) {
					preempted.Add(1)
				}
			})
		}
		synctest.Wait()
		began := time.Now()
		err := p.Do(t.Context(), true, workFor(0))
		synctest.Wait()
		if err != nil || time.Since(began) != HungAfter || preempted.Load() != 1 {
			t.Errorf("the start took %s and ousted %d (%v), want %s and one", time.Since(began), preempted.Load(), err, HungAfter)
		}
	})
}

func TestSlowConsulStillServesACrowdOfStarts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const starts, slowness = 30, 20 * time.Second
		p := newPool(SignSlots, StartSlots)
		ctx, cancel := context.WithTimeout(t.Context(), (starts/(SignSlots/2)+1)*slowness)
		defer cancel()
		var wg sync.WaitGroup
		for range starts {
			wg.Go(func() {
				err := errPreempted
				for errors.Is(err, errPreempted) {
					err = p.Do(ctx, true, workFor(slowness))
				}
				if err != nil {
					t.Errorf("a start was never served: %v", err)
				}
			})
		}
		wg.Wait()
	})
}

func TestSharedRequestOutlivesItsFirstCallerButNotItsLast(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var g Flights[string, int]
		var inFlight atomic.Int32
		ask := func(timeout time.Duration) (int, error) {
			ctx, cancel := context.WithTimeout(t.Context(), timeout)
			defer cancel()
			return g.Share(ctx, "key", time.Hour, func(ctx context.Context, sending func()) (int, error) {
				sending()
				defer inFlight.Add(-1)
				return int(inFlight.Add(1)), workFor(time.Minute)(ctx)
			})
		}
		go func() { _, _ = ask(time.Second) }()
		synctest.Wait()
		if got, err := ask(time.Hour); got != 1 || err != nil {
			t.Errorf("the second caller got %d, %v; want the first caller's request to finish", got, err)
		}
		if _, err := ask(time.Second); err == nil || inFlight.Load() != 0 {
			t.Errorf("the last caller left with %v and %d requests in flight", err, inFlight.Load())
		}
	})
}

package consul

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer/issuertest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// leader signs 50 a second, and refuses what would queue for over half a second.
type leader struct {
	mu      sync.Mutex
	free    time.Time
	refused int
}

const perSigning = time.Second / 50

func (l *leader) sign(ctx context.Context) error {
	l.mu.Lock()
	queue := max(time.Until(l.free), 0)
	if queue > 500*time.Millisecond {
		l.refused++
		l.mu.Unlock()
		return ExplainRefusal("Rate limit reached, try again later")
	}
	l.free = time.Now().Add(queue + perSigning)
	l.mu.Unlock()
	return workFor(queue + 5*time.Millisecond)(ctx)
}

// renewAll has every certificate fall due at once, and retries as rotation does.
func (l *leader) renewAll(ctx context.Context, wg *sync.WaitGroup, nodes, certificatesEach int) {
	for range nodes {
		c := New(issuer.Options{})
		for range certificatesEach {
			wg.Go(func() {
				for failures := 1; c.Sign(ctx, false, l.sign) != nil && ctx.Err() == nil; failures++ {
					wait.Sleep(ctx, wait.Backoff(failures, time.Second, time.Minute))
				}
			})
		}
	}
}

func TestNodesShareTheSigningLimitWithFewRefusals(t *testing.T) {
	t.Parallel()
	for _, tc := range []struct {
		nodes, certificatesEach int
		slowest                 float64 // times the least that the limit allows
	}{{1, 500, 1.05}, {200, 50, 1.3}} {
		synctest.Test(t, func(t *testing.T) {
			var l leader
			var wg sync.WaitGroup
			began, certificates := time.Now(), float64(tc.nodes*tc.certificatesEach)
			l.renewAll(t.Context(), &wg, tc.nodes, tc.certificatesEach)
			wg.Wait()
			slowness, refusals := time.Since(began).Seconds()/perSigning.Seconds()/certificates, float64(l.refused)/certificates
			t.Logf("%d nodes: %.2f times the floor, %.2f refusals for each certificate", tc.nodes, slowness, refusals)
			if slowness > tc.slowest || refusals > 1 {
				t.Errorf("want at most %.2f times the floor and one refusal each", tc.slowest)
			}
		})
	}
}

func TestStartDoesNotQueueBehindThrottledRenewals(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := New(issuer.Options{})
		refuse := func(context.Context) error { return ExplainRefusal("Rate limit reached") }
		for range 50 {
			issuertest.Background(t, func(ctx context.Context) { _ = c.Sign(ctx, false, refuse) })
		}
		time.Sleep(time.Minute)
		if gap, _ := c.throttle.state(); gap != maxGap {
			t.Fatalf("the gap is %s after a minute of refusals", gap)
		}
		began := time.Now()
		if err := c.Sign(t.Context(), true, workFor(0)); err != nil || time.Since(began) > maxStartGap {
			t.Errorf("a start waited %s: %v", time.Since(began), err)
		}
	})
}

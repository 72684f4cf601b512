package consul

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// A refusal doubles the gap between a node's signings and a success takes three
// tenths off it, which settles at one refusal for two certificates.
const (
	initialGap = 250 * time.Millisecond
	// Below minGap the throttle turns off.
	minGap = 20 * time.Millisecond
	maxGap = 10 * time.Second
	// maxStartGap caps the delay for starts, so they retry sooner than renewals.
	maxStartGap = time.Second
	// forgetAfter is the idle time after which the gap is reset.
	forgetAfter = time.Minute
	// A rate-limited request is retried a few times here, before its caller backs off. A
	// limit that lasts is reported.
	maxRateLimitedTries = 5
	retryFor            = time.Minute
)

// throttle spaces out a node's signings once they meet the limit that the whole
// datacenter shares. Nodes know nothing of each other, but each finds its share.
type throttle struct {
	// Callers queue in these to wait out the gap, one at a time.
	starts, renewals chan struct{}

	mu       sync.Mutex
	gap      time.Duration
	lastSent time.Time
}

func newThrottle() *throttle {
	return &throttle{starts: make(chan struct{}, 1), renewals: make(chan struct{}, 1)}
}

var errThrottled = errors.New("the signing must wait for the throttle")

// Sign runs a signing in its turn, and again if the rate limit refuses it.
func (c *Client) Sign(ctx context.Context, urgent bool, work func(context.Context) error) error {
	var firstRefusal time.Time
	for refusals, waited := 0, false; ; {
		err := c.Signings.Do(ctx, urgent, func(ctx context.Context) error {
			if gap, _ := c.throttle.state(); gap > 0 && !waited {
				return errThrottled // wait without holding a slot
			}
			err := work(ctx)
			c.throttle.observe(err)
			return err
		})
		if IsRateLimited(err) {
			if refusals++; refusals == 1 {
				firstRefusal = time.Now()
			}
			if refusals == maxRateLimitedTries || time.Since(firstRefusal) > retryFor {
				return err
			}
		} else if !errors.Is(err, errThrottled) {
			return err
		}
		if waited = c.throttle.wait(ctx, urgent); !waited {
			return causeOfCancel(ctx, err)
		}
	}
}

// causeOfCancel keeps a refusal as the cause when the caller's time ran out.
func causeOfCancel(ctx context.Context, last error) error {
	if errors.Is(last, errThrottled) {
		return context.Cause(ctx)
	}
	return last
}

func (t *throttle) state() (gap, sinceLast time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if sinceLast = time.Since(t.lastSent); sinceLast > forgetAfter {
		t.gap = 0
	}
	return t.gap, sinceLast
}

func (t *throttle) observe(err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case IsRateLimited(err):
		t.gap, t.lastSent = min(max(2*t.gap, initialGap), maxGap), time.Now()
	case err == nil:
		if t.gap = t.gap * 7 / 10; t.gap < minGap {
			t.gap = 0
		}
	}
}

// wait returns false if ctx ended first.
func (t *throttle) wait(ctx context.Context, urgent bool) bool {
	queue, longest := t.renewals, maxGap
	if urgent {
		queue, longest = t.starts, maxStartGap
	}
	if !wait.Send(ctx, queue, struct{}{}) {
		return false
	}
	defer func() { <-queue }()
	for share := wait.Jitter(time.Second).Seconds(); ; {
		gap, sinceLast := t.state()
		left := time.Duration(share*float64(min(gap, longest))) - sinceLast
		if left <= 0 {
			break
		}
		// The answer to the last signing may yet change the gap.
		if !wait.Sleep(ctx, min(left, time.Second)) {
			return false
		}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.lastSent = time.Now()
	return true
}

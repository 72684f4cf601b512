package consul

import (
	"context"
	"sync"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/pace"
)

// throttlePause is the longest that signings rest after Consul refused one.
// Consul queues half a second's worth of them.
const throttlePause = time.Second

// throttle holds back all of a node's signings once one has met the limit that
// the whole datacenter shares.
type throttle struct {
	mu    sync.Mutex
	until time.Time
}

// sign runs a signing in its turn, after any pause.
func (c *Client) sign(ctx context.Context, urgent bool, work func(context.Context) error) error {
	return c.signings.do(ctx, urgent, func(ctx context.Context) error {
		t := &c.throttle
		t.mu.Lock()
		pause := time.Until(t.until)
		t.mu.Unlock()
		if pause > 0 && !pace.Sleep(ctx, pause) {
			return context.Cause(ctx)
		}
		err := work(ctx)
		if kindOf(err) == kindRateLimited {
			t.mu.Lock()
			t.until = time.Now().Add(pace.Jitter(throttlePause))
			t.mu.Unlock()
		}
		return err
	})
}

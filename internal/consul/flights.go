package consul

import (
	"context"
	"sync"
	"time"
)

// Flights lets callers with the same key share one request. Unlike
// singleflight, a request ends when its last caller leaves, and takes new
// callers only for a limited time, so nobody joins one that has hung.
type Flights[K comparable, V any] struct {
	mu   sync.Mutex
	open map[K]*flight[V]
}

type flight[V any] struct {
	callers int
	sent    time.Time // zero while it waits for a slot
	cancel  context.CancelFunc
	done    chan struct{}
	value   V
	err     error
}

// Share returns the result of work, or of the same work that another caller
// began, provided that it was sent less than window ago. The work calls sending
// just before it sends its request.
func (g *Flights[K, V]) Share(ctx context.Context, key K, window time.Duration, work func(ctx context.Context, sending func()) (V, error)) (V, error) {
	g.mu.Lock()
	f := g.open[key]
	if f == nil || (!f.sent.IsZero() && time.Since(f.sent) >= window) {
		f = g.begin(context.WithoutCancel(ctx), key, work)
	}
	f.callers++
	g.mu.Unlock()

	select {
	case <-f.done:
		return f.value, f.err
	case <-ctx.Done():
	}
	g.mu.Lock()
	f.callers--
	last := f.callers == 0
	if last {
		g.forget(key, f)
	}
	g.mu.Unlock()
	if last {
		f.cancel()
		<-f.done
	}
	var none V
	return none, context.Cause(ctx)
}

func (g *Flights[K, V]) begin(ctx context.Context, key K, work func(context.Context, func()) (V, error)) *flight[V] {
	ctx, cancel := context.WithCancel(ctx)
	f := &flight[V]{cancel: cancel, done: make(chan struct{})}
	if g.open == nil {
		g.open = map[K]*flight[V]{}
	}
	g.open[key] = f
	go func() {
		defer close(f.done)
		defer cancel()
		f.value, f.err = work(ctx, func() {
			g.mu.Lock()
			defer g.mu.Unlock()
			f.sent = time.Now()
		})
		g.mu.Lock()
		defer g.mu.Unlock()
		g.forget(key, f)
	}()
	return f
}

func (g *Flights[K, V]) forget(key K, f *flight[V]) {
	if g.open[key] == f {
		delete(g.open, key)
	}
}

package consul

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"
)

// HungAfter is how long a request may hold a slot that a start is waiting for.
const HungAfter = 3 * time.Second

var errPreempted = errors.New("request to Consul cancelled after 3s so that a task could start")

// Pool bounds the requests in flight. Urgent ones go first, have slots kept for
// them, and preempt a request that seems hung. The oldest half of the urgent
// requests is never preempted, so a Consul that is merely slow gets work done.
type Pool struct {
	size, reserved int

	mu      sync.Mutex
	running []*ticket // oldest first
	waiting []*ticket // in order of arrival
	timer   *time.Timer
}

type ticket struct {
	urgent    bool
	granted   chan struct{}
	since     time.Time
	cancel    context.CancelCauseFunc
	preempted bool
}

func newPool(size, reserved int) *Pool { return &Pool{size: size, reserved: reserved} }

// Do runs work once there is a slot for it.
func (p *Pool) Do(ctx context.Context, urgent bool, work func(context.Context) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	t := &ticket{urgent: urgent, granted: make(chan struct{}), cancel: cancel}
	p.update(func() { p.waiting = append(p.waiting, t) })
	defer p.update(func() {
		isT := func(other *ticket) bool { return other == t }
		p.waiting, p.running = slices.DeleteFunc(p.waiting, isT), slices.DeleteFunc(p.running, isT)
	})

	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-t.granted:
	}
	err := work(ctx)
	if err != nil && errors.Is(context.Cause(ctx), errPreempted) {
		return errPreempted
	}
	return err
}

func (p *Pool) update(change func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	change()
	p.grant()
	p.preemptHung()
}

func isUrgent(t *ticket) bool { return t.urgent }

func (p *Pool) grant() {
	for len(p.running) < p.size && len(p.waiting) > 0 {
		next := slices.IndexFunc(p.waiting, isUrgent)
		if next < 0 {
			if len(p.running) >= p.size-p.reserved {
				return
			}
			next = 0
		}
		t := p.waiting[next]
		p.waiting, p.running = slices.Delete(p.waiting, next, next+1), append(p.running, t)
		t.since = time.Now()
		close(t.granted)
	}
}

// preemptHung cancels one hung request for the urgent ones that wait, or comes back
// when one may have become hung.
func (p *Pool) preemptHung() {
	if p.timer != nil {
		p.timer.Stop()
	}
	if !slices.ContainsFunc(p.waiting, isUrgent) || slices.ContainsFunc(p.running, func(t *ticket) bool { return t.preempted }) {
		return
	}
	for i, t := range p.running {
		if t.urgent && i < p.size/2 {
			continue
		}
		if left := HungAfter - time.Since(t.since); left > 0 {
			p.timer = time.AfterFunc(left, func() { p.update(func() {}) })
		} else {
			t.preempted = true
			t.cancel(errPreempted)
		}
		return
	}
}

package shim

import (
	"context"
	"errors"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/protocol"
)

// restarts tracks the restarts in place. Nomad does not see those, so it sends
// a signal whenever it likes, and fails the task if that goes wrong.
type restarts struct {
	mu       sync.Mutex
	underWay int       // guarded by mu
	lastAt   time.Time // guarded by mu
}

// begin returns the function to call once the new process has started.
func (r *restarts) begin() (end func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.underWay++
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.underWay--
		r.lastAt = time.Now()
	}
}

// delays reports whether a signal would be lost on the old process, or kill
// the new one before it has its handlers.
func (r *restarts) delays(sig syscall.Signal) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.underWay > 0 || sig != unix.SIGKILL && time.Since(r.lastAt) < protocol.SettleTime
}

// Signal signals the task's main process. During a restart in place it waits
// until the new process is SettleTime old, and signals that.
func (p *Process) Signal(ctx context.Context, sig syscall.Signal) error {
	for {
		for p.restarts.delays(sig) {
			if err := p.pause(ctx); err != nil {
				return err
			}
		}
		err := p.command(ctx, protocol.Request{Operation: protocol.OpSignal, Signal: sig}, 0)
		if !errors.Is(err, ErrNotRunning) {
			return err
		}
		// An earlier plugin may have asked for a restart, or a reload have caused one.
		end := p.restarts.begin()
		err = p.untilRunning(ctx, func() error { return p.ping(ctx) })
		end()
		if err != nil {
			return err
		}
	}
}

// untilRunning repeats a request that finds no main process. A shim that says
// so is about to end, or to start another.
func (p *Process) untilRunning(ctx context.Context, request func() error) error {
	for {
		if err := request(); !errors.Is(err, ErrNotRunning) || p.ref.Dead() {
			return err
		}
		if err := p.pause(ctx); err != nil {
			return err
		}
	}
}

// pause waits a moment, and returns the reason if no request can succeed any more.
func (p *Process) pause(ctx context.Context) error {
	select {
	case <-ctx.Done():
	case <-p.ended:
	case <-time.After(20 * time.Millisecond):
	}
	return p.whyUnusable(ctx)
}

package rotate

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/time/rate"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const (
	// The files are checked often just after a start, when Nomad is still
	// preparing siblings' directories, and then once a minute.
	firstAudit   = time.Second
	longestAudit = time.Minute

	// However Consul behaves, a program is reloaded at most reloadBurst times
	// at once and then once in each reloadInterval.
	reloadInterval = 5 * time.Second
	reloadBurst    = 3

	// leafPatience is how long past the rotation window a reload for new roots
	// waits for the new leaf, so that one reload serves for both.
	leafPatience = 5 * time.Minute

	firstNotNow   = 100 * time.Millisecond
	longestNotNow = 5 * time.Second
)

// What Reload may return that is no failure.
var (
	// ErrNotNow means that the program cannot be told yet.
	ErrNotNow = errors.New("the program cannot be reloaded yet")
	// ErrNotNeeded means that the program has loaded the files on disk, or will
	// load them when it starts.
	ErrNotNeeded = errors.New("the program needs no reload")
)

// Reader is a program that reads a copy of the set: the task itself or a sibling.
type Reader struct {
	// Name is the task's name.
	Name string
	// Publish makes the directory hold the set, and reports whether it had to write.
	Publish func(*identity.Bundle) (written bool, err error)
	// Reload tells the program. It is nil for one that needs no telling.
	Reload func(context.Context) error
	// Splay returns the longest random delay before the next reload.
	Splay func() time.Duration
	// MayBeRunning is set for a program that may have started before Prepare. It is
	// owed a reload unless the record says which set it has.
	MayBeRunning bool
}

// reader carries the current set to one Reader. Writing and reloading take
// turns, so the files hold still while a script or a restart reads them.
type reader struct {
	Reader

	rotator *Rotator
	wake    wait.Signal
	limiter *rate.Limiter

	// onDisk and writing are written by run alone, under the rotator's lock.
	onDisk  *identity.Bundle
	writing trouble
	// repaired is the last set whose damaged files the user was told about.
	repaired *identity.Bundle

	// reloadAt is when the reload that is owed for the set planned is due.
	planned   *identity.Bundle
	reloadAt  time.Time
	deferrals int
	reloading trouble
}

func newReader(r *Rotator, spec Reader) *reader {
	return &reader{Reader: spec, rotator: r, wake: wait.NewSignal(), limiter: rate.NewLimiter(rate.Every(reloadInterval), reloadBurst)}
}

func (r *reader) run(ctx context.Context) {
	audit := firstAudit
	timer := time.NewTimer(0)
	defer timer.Stop()
	if bundle := r.rotator.current(); r.onDisk == bundle && r.notified() == bundle {
		timer.Reset(audit) // Prepare has just written it
	}
	for {
		select {
		case <-ctx.Done():
			return
		case <-r.wake:
		case <-timer.C:
			audit = min(2*audit, longestAudit)
		}
		// On a beat that all readers share, so that an idle node wakes once for them.
		delay := r.rotator.node.ticker.Next(audit)
		if bundle := r.rotator.current(); bundle != nil && r.write(bundle) {
			delay = min(delay, r.reloadIfDue(ctx, bundle))
		} else if bundle != nil {
			delay = wait.Backoff(r.writing.failures, firstRetry, longestNotNow)
		}
		timer.Reset(delay)
	}
}

// write reports whether the directory now holds the set.
func (r *reader) write(bundle *identity.Bundle) bool {
	written, err := r.Publish(bundle)
	if err != nil {
		if r.rotator.fail(&r.writing, err, 0, nil) {
			r.rotator.warn(fmt.Sprintf("Cannot write the certificate files of task %q, and will keep trying: %v", r.Name, err))
		}
		return false
	}
	switch {
	case r.rotator.resolve(&r.writing):
		r.rotator.inform(fmt.Sprintf("The certificate files of task %q are up to date again", r.Name))
	case written && r.onDisk == bundle && r.repaired != bundle:
		r.repaired = bundle
		r.rotator.warn(fmt.Sprintf("The certificate files of task %q were changed, removed or mounted over; wrote them again", r.Name))
	}
	if r.onDisk != bundle {
		r.rotator.note(func(rec *state.Record) {
			r.onDisk = bundle
			if r.Reload == nil {
				rec.Notified[r.Name] = bundle
			}
		})
	}
	return true
}

func (r *reader) notified() *identity.Bundle {
	r.rotator.mu.Lock()
	defer r.rotator.mu.Unlock()
	return r.rotator.task.Record.Notified[r.Name]
}

// reloadIfDue tells the program of the set on disk if that is owed and due. It
// returns how long until there is more to do.
func (r *reader) reloadIfDue(ctx context.Context, bundle *identity.Bundle) time.Duration {
	notified := r.notified()
	if r.Reload == nil || notified != nil && notified.Fingerprint() == bundle.Fingerprint() {
		r.settle()
		return never
	}
	r.plan(notified, bundle)
	if delay := time.Until(r.reloadAt); delay > 0 {
		return delay
	}
	if missing := 1 - r.limiter.Tokens(); missing > 0 {
		return time.Duration(missing*float64(reloadInterval)) + time.Millisecond
	}

	err := r.Reload(ctx)
	if errors.Is(err, ErrNotNow) {
		r.deferrals++
		return wait.Backoff(r.deferrals, firstNotNow, longestNotNow)
	}
	if errors.Is(err, ErrNotNeeded) {
		r.rotator.note(func(rec *state.Record) { rec.Notified[r.Name] = bundle })
		r.settle()
		return never
	}
	r.limiter.Allow()
	switch {
	case err == nil:
		r.rotator.note(func(rec *state.Record) {
			rec.Notified[r.Name] = bundle
			rec.Status.LastReload = r.rotator.node.now()
			rec.Status.Reloads.OK++
		})
		r.rotator.task.Logger.Info("reloaded", "program", r.Name, "serial", bundle.Serial())
		r.settle()
	case ctx.Err() == nil:
		if r.rotator.fail(&r.reloading, err, 0, func(s *state.Status) { s.Reloads.Failed++ }) {
			r.rotator.warn(fmt.Sprintf("Cannot reload task %q for its new certificate, and will keep trying: %v", r.Name, err))
		}
		r.reloadAt = time.Now().Add(wait.Backoff(r.reloading.failures, 2*firstRetry, longestRetry))
		return time.Until(r.reloadAt)
	}
	return never
}

// settle notes that no reload is owed.
func (r *reader) settle() {
	r.planned, r.reloadAt, r.deferrals = nil, time.Time{}, 0
	if r.rotator.resolve(&r.reloading) {
		r.rotator.inform(fmt.Sprintf("Task %q has its current certificate again", r.Name))
	}
}

// plan sets reloadAt. It only ever brings it forward, so that a run of changes
// cannot starve a reload.
func (r *reader) plan(notified, bundle *identity.Bundle) {
	now := r.rotator.node.now()
	if r.planned != bundle {
		r.planned = bundle
		if at := time.Now().Add(r.delay(notified, bundle, now)); r.reloadAt.IsZero() || at.Before(r.reloadAt) {
			r.reloadAt = at
		}
	}
	// Checked at every pass, since the wall clock may have jumped.
	if notified != nil && r.reloading.failures == 0 {
		if limit := notified.NotAfter().Sub(now) / 2; time.Until(r.reloadAt) > limit {
			r.reloadAt = time.Now().Add(wait.RandomDelay(limit))
		}
	}
}

// delay returns how long a program that has loaded told may wait for set.
func (r *reader) delay(notified, bundle *identity.Bundle, now time.Time) time.Duration {
	window, splay := r.rotator.node.window, r.Splay()
	switch {
	case notified == nil:
		return wait.RandomDelay(splay)
	case !notified.TrustedBy(bundle.Roots(), now):
		return 0
	case !bundle.Roots().BridgedFrom(notified.Roots(), now.Add(splay)):
		return wait.RandomDelay(min(splay, window))
	case !bundle.FromActiveKey():
		return window + leafPatience
	default:
		return wait.RandomDelay(splay)
	}
}

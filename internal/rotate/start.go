package rotate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/deliver"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const (
	minStartRetry = 100 * time.Millisecond
	maxStartRetry = 2 * time.Second
	// catchUpTimeout is short, since the start can go on with the stored bundle.
	catchUpTimeout = 3 * time.Second

	// quietWait is how long a start may wait before the user is told.
	quietWait = time.Second
	// maxWaitEvents leaves room among the ten events that Nomad keeps.
	maxWaitEvents = 3
)

// Obtain returns the bundle for a start. That is the stored one if it is valid and
// matches the job, so a restart does not depend on the issuer. Otherwise Obtain
// retries until the timeout or a refusal, and explains the wait in events.
func (r *Rotator) Obtain(ctx context.Context, timeout time.Duration) (*identity.Bundle, error) {
	if stored := r.Record.Current(); stored != nil && r.isReusable(stored) {
		r.catchUp(ctx, stored)
		return r.Record.Current(), nil
	}
	name, service := r.issuer.Name(), r.Record.Status().Service
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, fmt.Errorf("no answer; check that %s is up and has a leader", name))
	defer cancel()
	notice := &waitNotice{cause: name + " has not answered yet", emit: func(cause string) {
		r.Event(fmt.Sprintf("Waiting up to %s for a certificate for service %q: %s", timeout, service, cause))
	}}
	timer := time.AfterFunc(quietWait, notice.begin)
	bundle, err := r.fetchFirst(ctx, notice.onAttemptFailed)
	timer.Stop()
	notice.end()

	if err == nil {
		r.warnOfMissingNames(nil, bundle)
	} else if !issuer.IsRefused(err) {
		err = fmt.Errorf("no certificate for service %q within start_timeout (%s): %w", service, timeout, err)
	}
	return bundle, err
}

// Publish stores the bundle for a start, and then gives it to every subscriber.
func (r *Rotator) Publish(bundle *identity.Bundle) error {
	var subscribers []deliver.Subscriber
	for _, s := range r.subscriptions {
		subscribers, s.published = append(subscribers, s.Subscriber), bundle
	}
	err := r.Record.Begin(bundle, r.renewAt(bundle), subscribers)
	for _, s := range subscribers {
		if err == nil {
			_, err = s.Publish(bundle)
		}
	}
	return err
}

func (r *Rotator) isReusable(stored *identity.Bundle) bool {
	spec, err := r.Grant.Spec(stored.ID().Datacenter, stored.Roots().TrustDomain())
	return err == nil && stored.Matches(spec) == nil && stored.ValidAt(r.manager.now()) == nil
}

// catchUp makes one attempt to replace a stored bundle that is out of date. A
// program that keeps exiting may never run long enough for Run to do so.
func (r *Rotator) catchUp(ctx context.Context, stored *identity.Bundle) {
	if !r.isOutOfDate(stored) {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, catchUpTimeout)
	defer cancel()
	bundle, err := r.fetch(ctx, stored, true)
	if err == nil {
		err = r.replace(bundle)
	}
	if err != nil && !errors.Is(err, issuer.ErrNothingNewer) {
		r.Logger.Warn("starting with the stored certificate, which is due for renewal", "error", err)
	}
}

func (r *Rotator) isOutOfDate(stored *identity.Bundle) bool {
	roots, age := r.manager.reportedRoots()
	if due := !r.manager.now().Before(r.renewAt(stored)); due || roots == nil {
		return due
	}
	updated, err := identity.Assemble(stored.Leaf(), roots)
	if err != nil || updated.ValidAt(r.manager.now()) != nil {
		return true
	}
	// A leaf that still verifies waits its turn, so that peers can load the new root.
	return age >= 2*r.manager.window && (!roots.Equal(stored.Roots()) || !updated.FromActiveKey())
}

// fetchFirst retries until ctx ends or the issuer refuses, and then returns the
// latest cause.
func (r *Rotator) fetchFirst(ctx context.Context, onAttemptFailed func(error)) (*identity.Bundle, error) {
	began := time.Now()
	var cause error
	for failures := 1; ; failures++ {
		bundle, err := r.fetch(ctx, nil, true)
		if refused, ok := errors.AsType[*issuer.RefusedError](err); err == nil || ok && time.Since(began) >= refused.GracePeriod {
			return bundle, err
		}
		// An attempt that our own timeout cut short says less than the one before.
		if cause = cmp.Or(cause, err); ctx.Err() == nil {
			cause = err
			onAttemptFailed(err)
		}
		if !wait.Sleep(ctx, wait.Backoff(failures, minStartRetry, maxStartRetry)) {
			return nil, cause
		}
	}
}

// waitNotice tells the user why a start is waiting, and again when the reason changes.
type waitNotice struct {
	emit func(cause string)

	mu    sync.Mutex
	cause string
	sent  int
	ended bool
}

func (n *waitNotice) begin() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.send()
}

func (n *waitNotice) onAttemptFailed(err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	// A refusal is about to fail the start, and that event will say why.
	n.ended = n.ended || issuer.IsRefused(err)
	changed := err.Error() != n.cause
	if n.cause = err.Error(); changed && n.sent > 0 {
		n.send()
	}
}

func (n *waitNotice) end() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.ended = true
}

func (n *waitNotice) send() {
	if !n.ended && n.sent < maxWaitEvents {
		n.sent++
		n.emit(n.cause)
	}
}

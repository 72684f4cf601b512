package rotate

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/deliver"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const (
	// However the issuer behaves, a program is reloaded at most reloadBurst times
	// at once, and then once in each reloadInterval.
	reloadInterval = 5 * time.Second
	reloadBurst    = 3

	// leafTimeout is how long past the rotation window a reload for new roots waits
	// for the new leaf, so that one reload serves for both.
	leafTimeout = 5 * time.Minute

	minReloadRetry = 100 * time.Millisecond
	maxReloadRetry = 5 * time.Second
)

// reloadIfDue tells the program of the published bundle if that is needed and due.
// It returns the time until there is more to do.
func (s *subscription) reloadIfDue(ctx context.Context, bundle *identity.Bundle) time.Duration {
	r := s.rotator
	notified := r.Record.Notified(s.Name)
	if s.Reload == nil || notified != nil && notified.Fingerprint() == bundle.Fingerprint() {
		return s.clearPending()
	}
	method := s.Method(deliver.ChangeBetween(notified, bundle))
	if method.Mode == config.ChangeNoop {
		r.Record.SetNotified(s.Name, bundle, time.Time{})
		return s.clearPending()
	}
	if delay := s.plan(notified, bundle, method); delay > 0 {
		return delay
	}
	if missing := 1 - s.limiter.Tokens(); missing > 0 {
		return time.Duration(missing*float64(reloadInterval)) + time.Millisecond
	}

	switch err := s.Reload(ctx, method.Mode); {
	case errors.Is(err, wait.ErrNotReady):
		s.deferrals++
		return wait.Backoff(s.deferrals, minReloadRetry, maxReloadRetry)
	case errors.Is(err, deliver.ErrNotNeeded):
		r.Record.SetNotified(s.Name, bundle, time.Time{})
	case err == nil:
		s.reloaded(bundle)
	case ctx.Err() != nil:
		return never
	default:
		s.limiter.Allow()
		if r.addFailure(&s.reloading, state.Reloading, err, 0) {
			r.warn(fmt.Sprintf("Cannot reload task %q for its new certificate, and will keep trying: %v", s.Name, err))
		}
		s.reloadAt = time.Now().Add(wait.Backoff(s.reloading.failures, 2*minRetry, maxRetry))
		return s.plan(notified, bundle, method)
	}
	return s.clearPending()
}

func (s *subscription) reloaded(bundle *identity.Bundle) {
	r := s.rotator
	s.limiter.Allow()
	r.Record.SetNotified(s.Name, bundle, r.manager.now())
	r.Logger.Info("reloaded", "program", s.Name, "serial", bundle.Serial())
}

// clearPending notes that no reload is needed, and returns never.
func (s *subscription) clearPending() time.Duration {
	s.planned, s.reloadAt, s.deferrals = nil, time.Time{}, 0
	s.program.ReloadMode, s.program.ReloadDue = "", time.Time{}
	if s.rotator.endStreak(&s.reloading) {
		s.rotator.inform(fmt.Sprintf("Task %q has its current certificate again", s.Name))
	}
	return never
}

// plan returns the time until the reload is due. It never postpones one of the same
// mode, so that a run of changes cannot starve it.
func (s *subscription) plan(notified, bundle *identity.Bundle, method deliver.Method) time.Duration {
	now := s.rotator.manager.now()
	if s.program.ReloadMode != method.Mode {
		s.planned, s.reloadAt = nil, time.Time{}
	}
	if s.planned != bundle {
		s.planned, s.reloadAt = bundle, earliest(s.reloadAt, time.Now().Add(s.delay(notified, bundle, method, now)))
	}
	// This is checked at every pass, since the wall clock may have jumped.
	if notified != nil && s.reloading.failures == 0 {
		if limit := notified.NotAfter().Sub(now) / 2; time.Until(s.reloadAt) > limit {
			s.reloadAt = time.Now().Add(wait.RandomDelay(limit))
		}
	}
	due := now.Add(time.Until(s.reloadAt))
	if turn := method.Turn(now.Add(max(due.Sub(now), 0))); method.Stagger > 0 && canWait(notified, bundle, now, turn) {
		due = turn
	}
	s.program.ReloadMode, s.program.ReloadDue = method.Mode, due.Round(time.Second)
	return due.Sub(now)
}

// canWait is false for a program that has no valid certificate, or would have none by then.
func canWait(notified, bundle *identity.Bundle, now, until time.Time) bool {
	return notified == nil || until.Before(notified.NotAfter()) && notified.TrustedBy(bundle.Roots(), now)
}

// delay returns how long a program that has loaded notified may wait for bundle, apart
// from the wait for its slot.
func (s *subscription) delay(notified, bundle *identity.Bundle, method deliver.Method, now time.Time) time.Duration {
	window, spread := s.rotator.manager.window, method.Splay
	if method.Stagger > 0 {
		spread = 0
	}
	switch {
	case notified == nil:
		return wait.RandomDelay(spread)
	case !notified.TrustedBy(bundle.Roots(), now):
		return 0
	case !bundle.Roots().BridgedFrom(notified.Roots(), now.Add(method.Splay)):
		return wait.RandomDelay(min(spread, window))
	case !bundle.FromActiveKey():
		return window + leafTimeout
	default:
		return wait.RandomDelay(spread)
	}
}

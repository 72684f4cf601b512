package rotate

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/deliver"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const (
	// The files are checked often just after a start, when Nomad is still preparing
	// siblings' directories, and then once a minute.
	minCheckInterval = time.Second
	maxCheckInterval = time.Minute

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

// subscription brings the current bundle to one subscriber. Publishing and
// reloading take turns, so the files do not change while a script reads them.
type subscription struct {
	deliver.Subscriber

	rotator *Rotator
	wake    wait.Signal
	limiter *rate.Limiter

	// Only run changes these three, and it holds mu to do so.
	mu         sync.Mutex
	published  *identity.Bundle
	publishErr error
	attempted  chan struct{} // closed and replaced after each attempt to publish

	publishing, reloading failureStreak
	// repaired is the last bundle whose damaged files the user was told about.
	repaired *identity.Bundle
	// reloadAt is when the pending reload is due, and planned is its bundle.
	planned   *identity.Bundle
	reloadAt  time.Time
	deferrals int
}

func newSubscription(r *Rotator, subscriber deliver.Subscriber) *subscription {
	return &subscription{
		Subscriber: subscriber, rotator: r, wake: wait.NewSignal(), attempted: make(chan struct{}),
		limiter: rate.NewLimiter(rate.Every(reloadInterval), reloadBurst),
	}
}

func (s *subscription) run(ctx context.Context) {
	record, interval := s.rotator.Record, minCheckInterval
	timer := time.NewTimer(0)
	defer timer.Stop()
	if bundle := record.Current(); s.published == bundle && record.Notified(s.Name) == bundle {
		timer.Reset(interval) // the start has just published it
	}
	for {
		select {
		case <-ctx.Done():
			return
		case <-s.wake:
		case <-timer.C:
			interval = min(2*interval, maxCheckInterval)
		}
		// All subscriptions share a ticker, so that an idle node wakes once for them.
		delay := s.rotator.manager.ticker.Next(interval)
		if bundle := record.Current(); bundle != nil && s.publish(bundle) {
			delay = min(delay, s.reloadIfDue(ctx, bundle))
		} else if bundle != nil {
			delay = wait.Backoff(s.publishing.failures, minRetry, maxReloadRetry)
		}
		timer.Reset(delay)
	}
}

// publish reports whether the subscriber now has the bundle.
func (s *subscription) publish(bundle *identity.Bundle) bool {
	r := s.rotator
	changed, err := s.Publish(bundle)
	switch {
	case err != nil:
		if r.addFailure(&s.publishing, state.Publishing, err, 0) {
			r.warn(fmt.Sprintf("%s, and will keep trying: %v", s.Wording().Failing, err))
		}
	case r.endStreak(&s.publishing):
		r.inform(s.Wording().Mended)
	case changed && s.published == bundle && s.repaired != bundle:
		s.repaired = bundle
		r.warn(s.Wording().Repaired)
	}
	if err == nil && s.published != bundle {
		if r.Record.SetPublished(s.Name, bundle); s.Reload == nil {
			r.Record.SetNotified(s.Name, bundle, time.Time{})
		}
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	if s.publishErr = err; err == nil {
		s.published = bundle
	}
	close(s.attempted)
	s.attempted = make(chan struct{})
	return err == nil
}

// awaitPublished returns once the current bundle is published, or that is failing.
func (s *subscription) awaitPublished(ctx context.Context) error {
	for {
		s.mu.Lock()
		published, err, attempted := s.published, s.publishErr, s.attempted
		s.mu.Unlock()
		if published == s.rotator.Record.Current() {
			return nil
		} else if err != nil {
			return err
		}
		select {
		case <-attempted:
		case <-s.rotator.done:
			return errStopped
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// reloadIfDue tells the program of the published bundle if that is needed and due.
// It returns the time until there is more to do.
func (s *subscription) reloadIfDue(ctx context.Context, bundle *identity.Bundle) time.Duration {
	r := s.rotator
	notified := r.Record.Notified(s.Name)
	if s.Reload == nil || notified != nil && notified.Fingerprint() == bundle.Fingerprint() {
		return s.clearPending()
	}
	s.plan(notified, bundle)
	if delay := time.Until(s.reloadAt); delay > 0 {
		return delay
	}
	if missing := 1 - s.limiter.Tokens(); missing > 0 {
		return time.Duration(missing*float64(reloadInterval)) + time.Millisecond
	}

	switch err := s.Reload(ctx); {
	case errors.Is(err, wait.ErrNotReady):
		s.deferrals++
		return wait.Backoff(s.deferrals, minReloadRetry, maxReloadRetry)
	case errors.Is(err, deliver.ErrNotNeeded):
		r.Record.SetNotified(s.Name, bundle, time.Time{})
	case err == nil:
		s.limiter.Allow()
		r.Record.SetNotified(s.Name, bundle, r.manager.now())
		r.Logger.Info("reloaded", "program", s.Name, "serial", bundle.Serial())
	case ctx.Err() != nil:
		return never
	default:
		s.limiter.Allow()
		if r.addFailure(&s.reloading, state.Reloading, err, 0) {
			r.warn(fmt.Sprintf("Cannot reload task %q for its new certificate, and will keep trying: %v", s.Name, err))
		}
		s.reloadAt = time.Now().Add(wait.Backoff(s.reloading.failures, 2*minRetry, maxRetry))
		return time.Until(s.reloadAt)
	}
	return s.clearPending()
}

// clearPending notes that no reload is needed, and returns never.
func (s *subscription) clearPending() time.Duration {
	s.planned, s.reloadAt, s.deferrals = nil, time.Time{}, 0
	if s.rotator.endStreak(&s.reloading) {
		s.rotator.inform(fmt.Sprintf("Task %q has its current certificate again", s.Name))
	}
	return never
}

// plan sets reloadAt. It never postpones it, so that a run of changes cannot
// starve a reload.
func (s *subscription) plan(notified, bundle *identity.Bundle) {
	now := s.rotator.manager.now()
	if s.planned != bundle {
		s.planned, s.reloadAt = bundle, earliest(s.reloadAt, time.Now().Add(s.delay(notified, bundle, now)))
	}
	// This is checked at every pass, since the wall clock may have jumped.
	if notified != nil && s.reloading.failures == 0 {
		if limit := notified.NotAfter().Sub(now) / 2; time.Until(s.reloadAt) > limit {
			s.reloadAt = time.Now().Add(wait.RandomDelay(limit))
		}
	}
}

// delay returns how long a program that has loaded notified may wait for bundle.
func (s *subscription) delay(notified, bundle *identity.Bundle, now time.Time) time.Duration {
	window, splay := s.rotator.manager.window, s.Splay()
	switch {
	case notified == nil:
		return wait.RandomDelay(splay)
	case !notified.TrustedBy(bundle.Roots(), now):
		return 0
	case !bundle.Roots().BridgedFrom(notified.Roots(), now.Add(splay)):
		return wait.RandomDelay(min(splay, window))
	case !bundle.FromActiveKey():
		return window + leafTimeout
	default:
		return wait.RandomDelay(splay)
	}
}

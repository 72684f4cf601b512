package rotate

import (
	"context"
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
	check     checkState
	// program is what operators are to see, and saved what the record has of it.
	program, saved state.Program
}

func newSubscription(r *Rotator, subscriber deliver.Subscriber) *subscription {
	return &subscription{
		Subscriber: subscriber, rotator: r, wake: wait.NewSignal(), attempted: make(chan struct{}),
		limiter: rate.NewLimiter(rate.Every(reloadInterval), reloadBurst),
		program: state.Program{Task: subscriber.Name}, saved: state.Program{Task: subscriber.Name},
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
			delay = min(delay, s.reloadIfDue(ctx, bundle), s.checkIfDue(ctx, bundle))
		} else if bundle != nil {
			delay = wait.Backoff(s.publishing.failures, minRetry, maxReloadRetry)
		}
		if s.program != s.saved {
			s.saved = s.program
			record.SetProgram(s.program)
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

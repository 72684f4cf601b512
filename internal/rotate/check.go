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
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const (
	// A program that is not serving its files is asked often at first, and then at
	// maxServedPoll. One that is gets a handshake in each servedInterval.
	minServedPoll  = 250 * time.Millisecond
	maxServedPoll  = 10 * time.Second
	servedInterval = time.Minute
	// maxRepeatInterval is the longest time between two reloads of a program that is behind.
	maxRepeatInterval = 10 * time.Minute
)

// checkState is the progress of a subscriber's reload_check.
type checkState struct {
	// bundle is the one that the program is expected to serve.
	bundle *identity.Bundle
	// deadline is zero while the program serves that.
	nextAt, deadline time.Time
	misses, repeats  int
	streak           failureStreak
}

// checkIfDue compares what the program serves with the published bundle, unless it has
// yet to be told of that. It returns the time until there is more to do.
func (s *subscription) checkIfDue(ctx context.Context, bundle *identity.Bundle) time.Duration {
	c := &s.check
	if s.Check == nil {
		return never
	}
	if c.bundle != bundle {
		if *c = (checkState{bundle: bundle, streak: c.streak}); !s.program.Check.Failed() {
			s.program.Check = state.CheckWaiting
		}
	}
	if s.planned != nil {
		return never
	}
	if !time.Now().Before(c.nextAt) {
		delay := s.checkNow(ctx, bundle)
		c.nextAt = time.Now().Add(delay)
	}
	return time.Until(c.nextAt)
}

func (s *subscription) checkNow(ctx context.Context, bundle *identity.Bundle) (next time.Duration) {
	c, began := &s.check, time.Now()
	served, err := s.Check.Served(ctx, bundle)
	if ctx.Err() != nil {
		return never
	}
	if s.program.ServedSerial, s.program.ServedNotAfter = "", (time.Time{}); err == nil {
		s.program.ServedSerial, s.program.ServedNotAfter = identity.Serial(served), served.NotAfter
	}
	if err == nil && served.Equal(bundle.Certificate()) {
		s.passCheck(state.CheckOK, "serves its current certificate again")
		return servedInterval
	}

	if c.misses++; c.deadline.IsZero() {
		c.deadline = began.Add(s.Check.Timeout)
	}
	poll := wait.Doubled(c.misses, minServedPoll, maxServedPoll)
	if began.Before(c.deadline) {
		return min(poll, time.Until(c.deadline))
	}
	if s.Check.StartedAt != nil {
		switch started := s.Check.StartedAt(ctx); {
		case started.IsZero() && err != nil:
			s.passCheck(state.CheckWaiting, "is not running, so its reload_check waits")
			return maxServedPoll
		case time.Since(started) < s.Check.Timeout:
			c.deadline = started.Add(s.Check.Timeout)
			return min(poll, time.Until(c.deadline))
		}
	}
	s.failCheck(ctx, bundle, err)
	return minServedPoll
}

func (s *subscription) passCheck(result state.CheckResult, news string) {
	c := &s.check
	s.program.Check, c.deadline, c.misses, c.repeats = result, time.Time{}, 0, 0
	if s.rotator.endStreak(&c.streak) {
		s.rotator.inform(fmt.Sprintf("Task %q %s", s.Name, news))
	}
}

// failCheck takes nil for a program that has answered with another certificate.
func (s *subscription) failCheck(ctx context.Context, bundle *identity.Bundle, unanswered error) {
	c, r := &s.check, s.rotator
	mode := config.ChangeNoop
	if s.Reload != nil {
		mode = s.Method(deliver.Change{Leaf: true}).Mode
	}
	result, err := state.CheckBehind, errfix.With(fmt.Errorf("it serves serial %s, which expires at %s, and its files hold serial %s",
		s.program.ServedSerial, timestamp(s.program.ServedNotAfter), bundle.Serial()), fixForBehind(mode))
	if unanswered != nil {
		result, err = state.CheckUnanswered, errfix.With(unanswered, "check reload_check.address, or raise its timeout")
	}
	if r.addFailure(&c.streak, state.Checking, fmt.Errorf("reload_check of task %q: %w", s.Name, err), 0) {
		r.warn(fmt.Sprintf("Task %q fails its reload_check: %v", s.Name, err))
	}
	s.program.Check = result
	if unanswered != nil {
		c.deadline = time.Now().Add(s.Check.Timeout)
		return
	}

	// A restart is never repeated. It would not help a program that reads other files.
	if mode == config.ChangeSignal || mode == config.ChangeScript {
		switch err := s.Reload(ctx, mode); {
		case err == nil:
			s.reloaded(bundle)
		case ctx.Err() == nil && !errors.Is(err, wait.ErrNotReady) && !errors.Is(err, deliver.ErrNotNeeded):
			r.addFailure(&c.streak, state.Reloading, err, 0)
		}
	}
	c.repeats++
	c.deadline = time.Now().Add(wait.Doubled(c.repeats, max(s.Check.Timeout, reloadInterval), maxRepeatInterval))
}

func fixForBehind(mode config.ChangeMode) string {
	switch mode {
	case config.ChangeRestart:
		return "have the program read the files in secrets/tls, and not a copy"
	case config.ChangeNoop:
		return "restart the task, and set a change_mode, since the program does not reread its files"
	default:
		return fmt.Sprintf(`restart the task, and make the program reload on its %s or set change_mode = "restart"`, mode)
	}
}

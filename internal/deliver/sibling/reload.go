package sibling

import (
	"context"
	"errors"
	"syscall"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/deliver"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const (
	// handlerGracePeriod is how long a new process gets to install its signal
	// handler. Without one, SIGHUP would kill it.
	handlerGracePeriod = 5 * time.Second
	// serverLag is how long Nomad's servers may take to hear of a start.
	serverLag = 5 * time.Second
	// startMargin is how long a process may have run before Nomad records its start.
	startMargin = 2 * time.Second
	// maxHold limits how long a process that only claims to be the task can
	// delay a reload.
	maxHold = time.Minute
	// notRunningTimeout ends the retries for a task that has processes, but that Nomad's
	// client says is not running.
	notRunningTimeout = 5 * time.Minute
)

// observation is what is known of a sibling when a reload is due.
type observation struct {
	now time.Time
	// written is when the current files were in place, and firstWritten when a new
	// task's first ones were, or zero.
	written, firstWritten time.Time
	processes             processes
	// state is from Nomad's servers. It is nil without them, or without read-job.
	state *api.TaskState
}

// hasOldProcess reports whether the task was seen to be running before its files changed.
func (o observation) hasOldProcess() bool {
	return o.processes.found() && !o.processes.started.After(o.written)
}

func (o observation) within(limit time.Duration, of time.Time) bool {
	return o.now.Sub(of).Abs() < limit
}

// decide returns nil if the task is to be reloaded now, ErrNotReady if it has only
// just started or that is still unknown, and ErrNotNeeded if it is not running or
// started with the new files.
func (o observation) decide(mode config.ChangeMode) error {
	mayHold := o.processes.certain || o.within(maxHold, o.written)
	if !o.hasOldProcess() {
		margin := startMargin
		if o.processes.found() {
			margin = 0
		}
		switch {
		case o.processes.certain, o.state != nil && lastStart(o.state).After(o.written.Add(margin)):
			return deliver.ErrNotNeeded
		case o.state != nil && o.state.State != taskRunning && o.within(serverLag, o.written):
			return wait.ErrNotReady
		case o.state != nil && o.state.State != taskRunning:
			return deliver.ErrNotNeeded
		case o.within(serverLag, o.processes.started) && mayHold:
			return wait.ErrNotReady // until the servers confirm this start
		}
	}
	switch {
	case mode != config.ChangeSignal:
		return nil
	case o.within(handlerGracePeriod, o.processes.started) && mayHold,
		o.state != nil && o.within(handlerGracePeriod, lastStart(o.state)),
		o.state == nil && !o.processes.found() && o.within(handlerGracePeriod, o.firstWritten):
		return wait.ErrNotReady
	}
	return nil
}

// lastStart looks at the events, since some releases keep the first start in StartedAt.
func lastStart(state *api.TaskState) time.Time {
	last := state.StartedAt
	for _, event := range state.Events {
		if at := time.Unix(0, event.Time); event.Type == api.TaskStarted && at.After(last) {
			last = at
		}
	}
	return last
}

// Reload makes one attempt to signal or restart the task. Calls must not overlap.
func (s *Sibling) Reload(ctx context.Context, mode config.ChangeMode) error {
	s.mu.Lock()
	stopped := s.closed || s.withheld
	seen := observation{written: s.written, firstWritten: s.firstWritten}
	s.mu.Unlock()
	switch {
	case stopped:
		return deliver.ErrNotNeeded
	case s.lackedFiles.Load():
		return s.restartIfStartedEarly(ctx, seen)
	}
	seen.state = s.group.agent.taskState(ctx, s.Name())
	// The processes come last, so that no restart fits between them and the signal.
	seen.processes, seen.now = s.findProcesses(ctx), time.Now()
	if err := seen.decide(mode); err != nil {
		return err
	}
	return s.send(ctx, mode, seen)
}

// restartIfStartedEarly handles a task that may have started with no files at
// all, which no signal can be relied on to put right.
func (s *Sibling) restartIfStartedEarly(ctx context.Context, seen observation) error {
	err := deliver.ErrNotNeeded
	if seen.processes = s.findProcesses(ctx); seen.hasOldProcess() {
		err = s.send(ctx, config.ChangeRestart, seen)
	}
	if err == nil {
		s.group.warn("Restarted task %q, which Nomad had started before its certificate was in place", s.Name())
	}
	if err == nil || errors.Is(err, deliver.ErrNotNeeded) {
		s.lackedFiles.Store(false)
	}
	return err
}

func (s *Sibling) send(ctx context.Context, mode config.ChangeMode, seen observation) error {
	err := s.group.agent.reload(ctx, s.block, mode)
	restoring := s.group.recovered || s.lackedFiles.Load()
	if errors.Is(err, syscall.ECONNREFUSED) && restoring && time.Since(s.group.opened) < recoveryGracePeriod {
		return wait.ErrNotReady // the agent opens its API after it has restored its tasks
	}
	switch {
	case errors.Is(err, errNotRunning) && seen.hasOldProcess() && time.Since(seen.written) < notRunningTimeout:
		return wait.ErrNotReady // its driver has yet to report the start
	case errors.Is(err, errNotRunning):
		return deliver.ErrNotNeeded
	case errors.Is(err, errNoSuchTask):
		s.stopUnknownTask()
		return deliver.ErrNotNeeded
	}
	return err
}

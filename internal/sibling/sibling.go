package sibling

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"syscall"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/certdir"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
)

// ErrPending means that the sibling is not running yet, or has only just
// started. The reload is still owed, and nothing is wrong.
var ErrPending = errors.New("the task is not ready for a reload")

const (
	// handlerGrace is how long a new process gets to install its signal
	// handler. Without one, SIGHUP would kill it.
	handlerGrace = 5 * time.Second

	// idleLimit ends the retries for a task that is not running, when the token
	// may not ask whether it ever will. If it does, it reads the current files.
	idleLimit = 5 * time.Minute
)

// Sibling is one task that a supplier delivers to.
type Sibling struct {
	group   *Group
	deliver config.Deliver
	home    home
	files   *certdir.Dir
	// startedFirst is set where Nomad did not hold the task for its supplier.
	startedFirst bool

	// idleSince is when Reload first found the task not running.
	idleSince time.Time

	// report tells the user, once, that no task has the name.
	report sync.Once

	mu sync.Mutex
	// firstWritten is when Publish first had to write, or zero.
	firstWritten time.Time
	// inJob is set once Nomad has confirmed that the group has such a task.
	inJob  bool
	closed bool
}

// Name returns the task's name.
func (s *Sibling) Name() string { return s.deliver.Task }

// Mode returns how the task is told of a change.
func (s *Sibling) Mode() config.ChangeMode { return s.deliver.ChangeMode }

// Publish makes the task's secrets/tls hold set, and reports whether it had to
// write. It writes to whichever mount the task sees, and never to the disk.
func (s *Sibling) Publish(set *identity.Set) (written bool, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return false, nil
	}
	secrets, err := s.home.openSecrets()
	if err != nil {
		return false, fmt.Errorf("deliver to task %q: %w", s.Name(), err)
	}
	defer secrets.Close()
	written, err = s.files.PublishIn(secrets, set)
	if written && s.firstWritten.IsZero() {
		s.firstWritten = time.Now()
	}
	return written, err
}

// Reload makes one attempt to signal or restart the task. A task that has
// finished needs neither. Calls must not overlap.
func (s *Sibling) Reload(ctx context.Context) error {
	s.mu.Lock()
	closed, firstWritten := s.closed, s.firstWritten
	s.mu.Unlock()
	if closed || s.Mode() == config.ChangeNoop {
		return nil
	}

	// The state comes from Nomad's servers and needs read-job, so a reload must
	// also work without it.
	state := s.group.agent.taskState(ctx, s.Name())
	switch {
	case state == nil && !s.group.supplier.Recovered && s.tooYoung(firstWritten):
		return ErrPending
	case state == nil:
	case state.State == taskDead:
		return nil
	case state.State != taskRunning || s.tooYoung(lastStart(state)):
		return ErrPending
	}

	err := s.group.agent.reload(ctx, s.deliver)
	if errors.Is(err, syscall.ECONNREFUSED) && s.group.supplier.Recovered && time.Since(s.group.opened) < recoveryPatience {
		return ErrPending // the agent is still restoring its tasks
	}
	if errors.Is(err, errNotRunning) {
		if s.idleSince.IsZero() {
			s.idleSince = time.Now()
		}
		if state != nil || time.Since(s.idleSince) < idleLimit {
			return ErrPending
		}
		err = nil
	}
	s.idleSince = time.Time{}
	if errors.Is(err, errNoSuchTask) {
		s.disown()
		return nil
	}
	return err
}

func (s *Sibling) tooYoung(started time.Time) bool {
	return s.Mode() == config.ChangeSignal && time.Since(started).Abs() < handlerGrace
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

// unclaimed reports whether nothing so far shows that the name is a task's.
func (s *Sibling) unclaimed() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return !s.closed && !s.inJob && !s.home.builtByNomad()
}

func (s *Sibling) reportUnclaimed() {
	s.report.Do(func() {
		s.group.warn("No task %q has started to use the files delivered to it; check that deliver.task names a task of this group", s.Name())
	})
}

// disown ends delivery to a name that Nomad says is no task's.
func (s *Sibling) disown() {
	s.report.Do(func() {
		s.group.warn("This group has no task %q, so nothing is delivered to it; correct deliver.task", s.Name())
	})
	s.close(false)
}

func (s *Sibling) close(inJob bool) {
	unclaimed := !inJob && s.unclaimed()
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	if !unclaimed {
		return
	}
	if s.group.started.Load() {
		s.reportUnclaimed()
	}
	if err := ignoreMissing(s.home.remove()); err != nil {
		s.group.warn("Cannot remove the files that were meant for task %q: %v", s.Name(), err)
	}
}

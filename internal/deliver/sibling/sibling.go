package sibling

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/deliver"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/deliver/certdir"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
)

// Sibling is one task that a supplier delivers to.
type Sibling struct {
	group         *Group
	block         config.Deliver
	taskDir       taskDir
	findProcesses func(context.Context) processes

	// These describe the supplier's start. firstDelivery is set if no start before
	// it has named this task, and built if Nomad had made the task's directory.
	firstDelivery, built bool
	// lackedFiles is set from a start that found that directory with no files in
	// it, as after a reboot, until the task is known to have them.
	lackedFiles atomic.Bool

	// report tells the user, once, that no task has the name.
	report sync.Once

	mu sync.Mutex
	// files is nil until open has succeeded.
	files *certdir.Dir
	owner taskfs.Owner
	// latest is the bundle that Publish was last given, and written is when it was in
	// place. firstWritten is when a new supplier first had to write, or zero.
	latest                *identity.Bundle
	written, firstWritten time.Time
	// inJob is set once Nomad has confirmed that the group has such a task.
	inJob bool
	// withheld is set while the files are kept from a name that may not be a task in the group.
	withheld bool
	closed   bool
}

func (g *Group) newSibling(block config.Deliver) *Sibling {
	s := &Sibling{group: g, block: block, taskDir: taskDir{allocDir: g.supplier.AllocDir, task: block.Task}}
	s.findProcesses = func(ctx context.Context) processes { return findProcesses(ctx, g.supplier.AllocID, block.Task) }
	return s
}

// open claims the task and looks up the owner of its files.
func (s *Sibling) open() (firstDelivery bool, err error) {
	supplier := s.group.supplier
	owner, err := lookUpOwner(s.block.Owner)
	if err != nil {
		return false, err
	}
	if firstDelivery, err = claim(supplier.AllocDir, s.Name(), supplier.Name); err != nil {
		return false, err
	}
	s.owner, s.files = owner, certdir.New(supplier.AllocDir, s.Name(), certdir.Options{Owner: owner, KeyPerms: supplier.Config.KeyPerms, PKCS12: supplier.Config.PKCS12})
	return firstDelivery, nil
}

// Name returns the task's name.
func (s *Sibling) Name() string { return s.block.Task }

// atStart allows for a task that started under an earlier start of the supplier.
func (s *Sibling) atStart() deliver.ProgramState {
	switch {
	case s.lackedFiles.Load():
		return deliver.MayLackBundle
	case s.built && !s.firstDelivery:
		return deliver.MayBeRunning
	}
	return deliver.NotStarted
}

// method has no delay for a task that may be running with no files at all.
func (s *Sibling) method(change deliver.Change) deliver.Method {
	if s.lackedFiles.Load() {
		return deliver.Method{Mode: config.ChangeRestart}
	}
	return deliver.MethodFor(s.group.supplier.Config, change.Mode(s.block.Modes()))
}

// check returns nil without a reload_check.
func (s *Sibling) check() *deliver.Check {
	check := deliver.NewCheck(s.block.ReloadCheck, s.group.supplier.NetworkNamespace)
	if check != nil {
		check.StartedAt = func(ctx context.Context) time.Time { return s.findProcesses(ctx).started }
	}
	return check
}

// Publish makes the task's secrets/tls hold bundle, and reports whether it had to
// write. It writes to whichever mount the task sees, and never to the disk.
func (s *Sibling) Publish(bundle *identity.Bundle) (written bool, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if written, err = s.publishLocked(bundle); err != nil {
		return written, fmt.Errorf("deliver to task %q: %w", s.Name(), err)
	}
	return written, nil
}

func (s *Sibling) publishLocked(bundle *identity.Bundle) (written bool, err error) {
	if s.latest != bundle {
		s.latest, s.written = bundle, time.Time{}
	}
	secrets, err := s.openSecrets()
	if secrets == nil {
		return false, err
	}
	defer secrets.Close()
	if written, err = s.files.PublishIn(secrets, bundle); err != nil {
		return written, err
	}
	if written || s.written.IsZero() {
		s.written = time.Now()
	}
	if written && s.firstWritten.IsZero() && !s.group.recovered {
		s.firstWritten = s.written
	}
	return written, nil
}

// openSecrets needs mu. It returns nil and no error while the task is to get nothing.
func (s *Sibling) openSecrets() (*taskfs.Dir, error) {
	if s.closed || s.withheld {
		return nil, nil
	}
	if s.files == nil {
		if _, err := s.open(); err != nil {
			return nil, err
		}
	}
	return s.taskDir.openSecrets()
}

// InSecrets calls use with the task's secrets/ and the owner of its files, unless the
// task is to get nothing for now.
func (s *Sibling) InSecrets(use func(*taskfs.Dir, taskfs.Owner) error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	secrets, err := s.openSecrets()
	if secrets == nil {
		return err
	}
	defer secrets.Close()
	return use(secrets, s.owner)
}

// WantsWorkloadAPI reports whether the task's block asks for that socket.
func (s *Sibling) WantsWorkloadAPI() bool { return s.block.WorkloadAPI }

// notSeenInJob reports whether nothing so far shows that the name is a task's.
func (s *Sibling) notSeenInJob() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return !s.closed && !s.inJob && !s.taskDir.builtByNomad()
}

// withhold removes the files until release is called. Nomad keeps "alloc fs" out
// of secrets/ only for the group's real tasks.
func (s *Sibling) withhold() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.withheld || s.files == nil {
		return nil
	}
	if err := taskfs.IgnoreMissing(s.files.Remove()); err != nil {
		return err
	}
	s.withheld = true
	return nil
}

// release writes the files again if they were withheld.
func (s *Sibling) release() {
	s.mu.Lock()
	defer s.mu.Unlock()
	wasWithheld := s.withheld
	if s.withheld = false; wasWithheld && s.latest != nil {
		_, _ = s.publishLocked(s.latest) // the next Publish tries again, and reports the error
	}
}

func (s *Sibling) reportUnseen() {
	s.report.Do(func() {
		s.group.warnIfNew("No task %q has started to use the files delivered to it, so they were removed; check that deliver.task names a task of this group", s.Name())
	})
}

// stopUnknownTask ends delivery to a task that is not in the group.
func (s *Sibling) stopUnknownTask() {
	s.report.Do(func() {
		s.group.warnIfNew(notInGroup, s.Name())
	})
	s.close()
}

func (s *Sibling) close() {
	notSeenInJob := s.notSeenInJob()
	if !notSeenInJob {
		s.release()
	}
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	if !notSeenInJob {
		return
	}
	if s.group.started.Load() {
		s.reportUnseen()
	}
	if err := taskfs.IgnoreMissing(s.taskDir.remove()); err != nil {
		s.group.warn("Cannot remove the files that were meant for task %q: %v", s.Name(), err)
	}
}

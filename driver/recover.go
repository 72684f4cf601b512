package driver

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/deliver/sibling"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/policy"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/proc"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/syserr"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const shortageTimeout = 30 * time.Second

// Recover takes back a task that an earlier plugin started, whether or not it
// has ended since. It does not wait for Consul. An error means that nothing of
// the task is running, and Nomad then starts it again.
func (d *Driver) Recover(handle Handle) error {
	d.startNode()
	stored, err := decodeHandle(handle)
	if err != nil {
		return errors.Join(err, d.killUnrecoverable(handle.TaskID))
	}
	bootID, err := retryShortage(d.ctx, proc.ReadBootID)
	if err != nil {
		return err
	}
	d.adoptFiles(stored)
	if stored.BootID != bootID {
		return startAfresh(stored, "the host has rebooted since the task started")
	}
	t := d.newTask(handle.TaskID, stored)
	t.events.buffering = true
	unlock, err := d.node.Store.Lock(d.ctx, t.slot)
	if err != nil {
		return errClosed
	}
	defer unlock()
	if known := d.tasks.in(t.slot); known != nil {
		if known.id != t.id {
			return fmt.Errorf("task %s has been started again as %s", t.id, known.id)
		}
		return nil
	}

	t.recoverRecord(d.ctx)
	switch {
	case t.Shim != nil:
		process, err := shim.Attach(t.origin.RunDir(t.id), *t.Shim)
		if err != nil {
			return fmt.Errorf("recover the task's process: %w", err)
		}
		t.attach(process)
		t.inheritUsers()
	case t.record.Current() == nil && !t.mayHaveFiles():
		// Nomad holds the siblings back only for a supplier that has to start again.
		return startAfresh(stored, "the task's record and files are both gone, as after a reboot")
	case t.record.Status().Stopped:
		_ = t.program.Destroy() // it has no process, so this cannot fail
	}

	// The rules in force now decide about renewal, but they stop nothing.
	grant, forbidden := policy.Authorize(d.config, d.node.Issuer.Capabilities(), t.Task, certificateOnly(t.Config))
	d.assemble(t, grant, forbidden)
	if holder := d.tasks.claimUser(t); holder != nil {
		t.logger.Warn("another task is running as this task's dynamic user", "uid", t.UID, "holder", holder.id)
	}
	t.siblings.Resume()
	if err = d.register(t); err != nil {
		t.program.Detach()
	}
	return err
}

// startAfresh returns the error that has Nomad start a task again. Nomad first
// writes the task's templates and tokens, so secrets/ goes back in memory now.
func startAfresh(stored handleState, reason string) error {
	return errors.Join(errors.New(reason), sibling.Remount(stored.AllocDir, stored.Name, stored.Config.Deliver))
}

// killUnrecoverable ends a task whose handle we cannot read, since Nomad will not. Its ID
// has the form <allocation>/<task>/<start>.
func (d *Driver) killUnrecoverable(id string) error {
	parts := strings.Split(id, "/")
	if len(parts) != 3 || state.CheckDir(d.config.StateDir, os.Geteuid()) != nil {
		return nil
	}
	slot := d.node.Store.Slot(parts[0], parts[1])
	unlock, err := d.node.Store.Lock(d.ctx, slot)
	if err != nil {
		return errClosed
	}
	defer unlock()
	return shim.Reap(slot.RunDir(id))
}

// mayHaveFiles is false only if the files are known to be gone.
func (t *task) mayHaveFiles() bool {
	dir, err := taskfs.OpenDir(t.AllocDir, t.Name, "secrets", "tls")
	if err == nil {
		dir.Close()
	}
	return err == nil || syserr.IsShortage(err)
}

// recoverRecord waits out a shortage of descriptors or memory, since the record
// has the only copy of the task's tokens, and an error would end the task.
func (t *task) recoverRecord(ctx context.Context) {
	var err error
	if t.record, err = retryShortage(ctx, func() (*state.Record, error) { return state.Open(t.slot, t.origin, t.logger) }); err != nil {
		t.logger.Warn("replacing a record that cannot be read", "error", err)
		t.record = state.NewRecord(state.Contents{}, t.logger, t.slot)
	}
	if t.record.Current() == nil {
		t.record.SetTokens(state.Tokens{Consul: t.sidecarToken()})
		t.event("The driver's record of this task is gone, so the task will get a new certificate; restart it if it has a Consul or Nomad token of its own")
	}
}

// certificateOnly leaves out the keys that concern the process, which is
// running already whatever the node would now say of it.
func certificateOnly(task config.Task) config.Task {
	task.Command, task.Unveil = "", nil
	return task
}

// retryShortage repeats read while it fails for lack of descriptors or memory.
func retryShortage[T any](ctx context.Context, read func() (T, error)) (T, error) {
	ctx, cancel := context.WithTimeout(ctx, shortageTimeout)
	defer cancel()
	for failures := 1; ; failures++ {
		value, err := read()
		if !syserr.IsShortage(err) || !wait.Sleep(ctx, wait.Backoff(failures, 10*time.Millisecond, time.Second)) {
			return value, err
		}
	}
}

package driver

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/deliver/sibling"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/policy"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
)

// Recover takes back a task that an earlier plugin started, whether or not it
// has ended since. It does not wait for Consul. An error means that nothing of
// the task is running, and Nomad then starts it afresh.
func (d *Driver) Recover(handle Handle) error {
	d.serve()
	stored, err := decodeHandle(handle)
	if err != nil {
		return errors.Join(err, d.giveUp(handle.TaskID))
	}
	bootID, err := outlastShortage(d.ctx, shim.ReadBootID)
	if err != nil {
		return err
	}
	if stored.BootID != bootID {
		return startAfresh(stored, "the host has rebooted since the task started")
	}
	t := d.newTask(handle.TaskID, stored)
	t.audience.away = true
	unlock, err := d.tasks.lock(d.ctx, t.slot)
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

	// state_dir may have changed since the start. The shim stays where it was.
	origin := state.SlotFor(t.StateDir, t.AllocID, t.Name)
	if t.Shim != nil {
		if t.process, err = shim.Attach(origin.RunDir(t.id), *t.Shim); err != nil {
			return fmt.Errorf("recover the task's process: %w", err)
		}
	}
	rec := t.recoverRecord(d.ctx, origin)
	if t.Shim == nil && rec.Current == nil && !t.mayHaveFiles() {
		// Nomad holds the siblings only for a supplier that has to start again.
		return startAfresh(stored, "the task's record and files are both gone, as after a reboot")
	}
	if rec.Status.Stopped {
		t.stopSupply()
	}
	if holder := d.tasks.claimUser(t); holder != nil {
		t.logger.Warn("another task is running as this task's dynamic user", "uid", t.UID, "holder", holder.id)
	}
	t.siblings = sibling.Resume(d.supplier(t, rec))

	// The rules in force now decide about renewal, but they stop nothing.
	grant, forbidden := policy.Authorize(d.config, t.job(), certificateOnly(t.Config))
	t.rotator = d.newRotator(t, rec, d.newIssuer(grant, rec.ConsulToken), forbidden)
	if t.origin != nil {
		t.rotator.SaveAgain()
	}
	if err := d.admit(t); err != nil {
		if t.process != nil {
			t.process.Detach()
		}
		return err
	}
	return nil
}

// startAfresh returns the error that has Nomad start a task again. Nomad first
// writes the task's templates and tokens, so secrets/ goes back in memory now.
func startAfresh(state handleState, reason string) error {
	return errors.Join(errors.New(reason), sibling.Remount(state.AllocDir, state.Name, state.Config.Deliver))
}

// giveUp ends a task whose handle we cannot read, since Nomad will not. Its ID
// has the form <allocation>/<task>/<start>.
func (d *Driver) giveUp(id string) error {
	parts := strings.Split(id, "/")
	if len(parts) != 3 || state.CheckDir(d.config.StateDir, os.Geteuid()) != nil {
		return nil
	}
	slot := state.SlotFor(d.config.StateDir, parts[0], parts[1])
	unlock, err := d.tasks.lock(d.ctx, slot)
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
	return err == nil || isShortage(err)
}

// findRecord finds a task's record. If state_dir has changed since the start,
// the record is kept in both places: the handle leads only to the first, however
// often the setting changes, and the commands read only the second.
func (t *task) findRecord(origin state.Slot) (*state.Record, error) {
	if origin != t.slot {
		switch rec, err := origin.Load(); {
		case err == nil:
			t.origin = &origin
			return rec, nil
		case isShortage(err):
			return nil, err
		}
	}
	return t.loadRecord()
}

// recoverRecord waits out a shortage of descriptors or memory, since the record
// has the only copy of the task's tokens, and an error would end the task.
func (t *task) recoverRecord(ctx context.Context, origin state.Slot) *state.Record {
	rec, err := outlastShortage(ctx, func() (*state.Record, error) { return t.findRecord(origin) })
	if err != nil {
		t.logger.Warn("replacing a record that cannot be read", "error", err)
		rec = emptyRecord()
	}
	if rec.Current == nil {
		t.event("The driver's record of this task is gone, so the task will get a new certificate; restart it if it has a Consul or Nomad token of its own")
	}
	return rec
}

// certificateOnly leaves out the keys that concern the process, which is
// running already whatever the node would now say of it.
func certificateOnly(task config.Task) config.Task {
	task.Command, task.Unveil = "", nil
	return task
}

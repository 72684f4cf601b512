package driver

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/policy"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/record"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
)

// Recover takes back a task that an earlier plugin started, whether or not it
// has ended since. It does not wait for Consul. An error means that nothing of
// the task is running, and Nomad then starts it afresh.
func (d *Driver) Recover(handle Handle) error {
	d.serve()
	state, err := decodeHandle(handle)
	if err != nil {
		return errors.Join(err, d.giveUp(handle.TaskID))
	}
	if state.BootID != shim.BootID() {
		return errors.New("the host has rebooted since the task started")
	}
	t := d.newTask(handle.TaskID, state)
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
	origin := record.SlotFor(t.StateDir, t.AllocID, t.Name)
	if t.Shim != nil {
		if t.process, err = shim.Attach(origin.RunDir(t.id), *t.Shim); err != nil {
			return fmt.Errorf("recover the task's process: %w", err)
		}
	}
	rec := t.recoverRecord(origin)
	if t.Shim == nil && rec.Current == nil && !t.hasFiles() {
		// Nomad holds the siblings only for a supplier that has to start again.
		return errors.New("the task's record and files are both gone, as after a reboot")
	}
	if rec.Status.Stopped {
		t.stopSupply()
	}
	if t.DynamicUser && !d.tasks.claimUser(t.UID, t.slot) {
		t.logger.Warn("another task is running as this task's dynamic user", "uid", t.UID)
	}
	if err := d.openSiblings(t, rec.NomadToken, true); err != nil {
		t.logger.Error("cannot resume delivery", "error", err)
		t.event(fmt.Sprintf("Delivery to sibling tasks has stopped; restart this task once the cause is mended: %v", err))
	}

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

// giveUp ends a task whose handle we cannot read, since Nomad will not. Its ID
// has the form <allocation>/<task>/<start>.
func (d *Driver) giveUp(id string) error {
	parts := strings.Split(id, "/")
	if len(parts) != 3 || record.CheckDir(d.config.StateDir, os.Geteuid()) != nil {
		return nil
	}
	slot := record.SlotFor(d.config.StateDir, parts[0], parts[1])
	unlock, err := d.tasks.lock(d.ctx, slot)
	if err != nil {
		return errClosed
	}
	defer unlock()
	return shim.Reap(slot.RunDir(id))
}

func (t *task) hasFiles() bool {
	dir, err := taskfs.OpenDir(t.AllocDir, t.Name, "secrets", "tls")
	if err == nil {
		dir.Close()
	}
	return err == nil
}

// recoverRecord finds a task's record. If state_dir has changed since the start,
// the record is kept in both places: the handle leads only to the first, however
// often the setting changes, and the commands read only the second.
func (t *task) recoverRecord(origin record.Slot) *record.Record {
	if origin != t.slot {
		if rec, err := origin.Load(); err == nil {
			t.origin = &origin
			return rec
		}
	}
	rec := t.loadRecord()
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

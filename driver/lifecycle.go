package driver

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
)

// defaultStopSignal is raw_exec's.
const defaultStopSignal = syscall.SIGINT

// Wait returns how a task ended, once it has. Any number of callers may wait,
// and their giving up does not touch the task.
func (d *Driver) Wait(ctx context.Context, id string) (Exit, error) {
	t, err := d.tasks.get(id)
	if err != nil {
		return Exit{}, err
	}
	t.awaited.Store(true)
	d.shareAgain(t)
	defer d.beginWait(t)()
	// Close does not end this wait: Nomad would take the error for the task's failure.
	select {
	case <-t.done:
		return t.exit, nil
	case <-ctx.Done():
		return Exit{}, ctx.Err()
	}
}

// Stop sends the signal, kills what is left after the timeout, and returns when
// the task has ended. It succeeds for a task that is unknown or has ended,
// because Nomad would keep trying.
func (d *Driver) Stop(ctx context.Context, id string, timeout time.Duration, signal string) error {
	t, err := d.tasks.get(id)
	if err != nil {
		return nil
	}
	if err := t.program.Stop(ctx, t.stopSignal(signal), timeout); err != nil {
		return fmt.Errorf("stop the task: %w", err)
	}
	return d.awaitDone(ctx, t)
}

// stopSignal falls back on the default, since a task must stop even if its
// kill_signal is misspelt.
func (t *task) stopSignal(name string) syscall.Signal {
	if name == "" {
		return defaultStopSignal
	}
	signal, err := config.ParseSignal(name)
	if err != nil {
		t.event(fmt.Sprintf("Stopping with SIGINT, because of kill_signal: %v", err))
		return defaultStopSignal
	}
	return signal
}

func (d *Driver) awaitDone(ctx context.Context, t *task) error {
	select {
	case <-t.done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-d.ctx.Done():
		return errClosed
	}
}

// Signal sends a signal, named as the user typed it, to the task's process.
func (d *Driver) Signal(id, signal string) error {
	t, err := d.tasks.get(id)
	if err != nil {
		return err
	}
	number, err := config.ParseSignal(signal)
	if err != nil {
		return err
	}
	return t.program.Signal(d.ctx, number)
}

// Exec runs a command as the task's user, in its sandbox, cgroup and network.
// The end of ctx kills the command.
func (d *Driver) Exec(ctx context.Context, id string, session Session) (Exit, error) {
	t, err := d.tasks.get(id)
	if err != nil {
		return Exit{}, err
	}
	if len(session.Command) == 0 {
		return Exit{}, errors.New("no command to run")
	}
	exit, err := t.program.Exec(ctx, session)
	if errors.Is(err, errNoProcess) || errors.Is(err, errOnlyProxy) {
		err = fmt.Errorf("task %q %w", t.Name, err)
	}
	return exitOf(exit), err
}

// Renew gets a task a new certificate now, and describes it.
func (d *Driver) Renew(ctx context.Context, allocID, taskName string) (string, error) {
	t, err := d.taskNamed(allocID, taskName)
	if err != nil {
		return "", err
	}
	if err := t.rotator.Renew(ctx); err != nil {
		return "", err
	}
	status := t.record.Status()
	return fmt.Sprintf("renewed: serial %s, valid until %s", status.Serial, status.NotAfter.UTC().Format(time.RFC3339)), nil
}

func (d *Driver) taskNamed(allocID, name string) (*task, error) {
	if t := d.tasks.in(state.SlotFor(d.config.StateDir, allocID, name)); t != nil {
		return t, nil
	}
	return nil, fmt.Errorf("task %q of allocation %s is not running on this node", name, allocID)
}

// Inspect describes a task.
func (d *Driver) Inspect(id string) (TaskStatus, error) {
	t, err := d.tasks.get(id)
	if err != nil {
		return TaskStatus{}, err
	}
	status := TaskStatus{ID: id, Name: t.Name, StartedAt: t.StartedAt}
	if t.ended() {
		status.Exit, status.CompletedAt = new(t.exit), t.endedAt
	}
	return status, nil
}

// Destroy forgets a task, killing it first if force is set. Its files and its
// record stay for a restart, until Nomad collects the allocation.
func (d *Driver) Destroy(id string, force bool) error {
	t, err := d.tasks.get(id)
	if err != nil {
		return nil // Nomad destroys tasks twice, and after a failed recovery
	}
	if !force && !t.ended() {
		return errors.New("the task is still running")
	}
	unlock, err := d.node.Store.Lock(d.ctx, t.slot)
	if err != nil {
		return errClosed
	}
	defer unlock()
	if d.tasks.in(t.slot) != t {
		return nil
	}
	return d.destroy(t)
}

// destroy needs the lock on the task's slot.
func (d *Driver) destroy(t *task) error {
	if err := t.program.Stop(d.ctx, syscall.SIGKILL, 0); err != nil {
		t.logger.Warn("the shim did not stop the task", "error", err)
	}
	if err := t.program.Destroy(); err != nil {
		return fmt.Errorf("destroy the task: %w", err)
	}
	if err := d.awaitDone(d.ctx, t); err != nil {
		return err
	}
	t.siblings.Close()
	if t.origin != t.slot {
		if err := t.origin.Remove(); err != nil {
			t.logger.Warn("cannot clean up the former state_dir", "error", err)
		}
	}
	d.tasks.remove(t)
	d.node.Store.Untrack(t.slot)
	return nil
}

// evict ends a slot's task, and any process that a start left there without
// Nomad's knowledge. It needs the lock on the slot.
func (d *Driver) evict(slot state.Slot) error {
	if t := d.tasks.in(slot); t != nil {
		if err := d.destroy(t); err != nil {
			return err
		}
	}
	return killShims(slot)
}

func killShims(slot state.Slot) error {
	dirs, err := slot.RunDirs()
	for _, dir := range dirs {
		err = errors.Join(err, shim.Reap(dir))
	}
	if err != nil {
		return fmt.Errorf("end what an earlier start left: %w", err)
	}
	return nil
}

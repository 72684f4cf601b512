package driver

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/control"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// recoveryWait is how long Nomad is given to hand its tasks to a new plugin.
const recoveryWait = 15 * time.Second

// Renew gets a task a new certificate now, and describes it.
func (d *Driver) Renew(ctx context.Context, allocID, taskName string) (string, error) {
	t := d.tasks.in(state.SlotFor(d.config.StateDir, allocID, taskName))
	if t == nil {
		return "", fmt.Errorf("task %q of allocation %s is not running on this node", taskName, allocID)
	}
	if err := t.rotator.Renew(ctx); err != nil {
		return "", err
	}
	status := t.rotator.Status()
	return fmt.Sprintf("renewed: serial %s, valid until %s", status.Serial, status.NotAfter.UTC().Format(time.RFC3339)), nil
}

// Report describes the plugin to the commands.
func (d *Driver) Report() control.Report {
	state, _ := d.health.get()
	return control.Report{Health: state.verdict(), Settings: d.config.Summary(), Unclaimed: d.unclaimed(), Tasks: d.statuses()}
}

func (d *Driver) statuses() []state.Status {
	tasks := d.tasks.withUnsavedEnds()
	statuses := make([]state.Status, len(tasks))
	for i, t := range tasks {
		statuses[i] = t.rotator.Status()
	}
	return statuses
}

// unclaimed finds the tasks that Nomad gave up while no plugin was there to be
// told. Their records and processes are left alone, in case it is only slow.
func (d *Driver) unclaimed() (tasks []state.TaskID) {
	if time.Since(d.servingSince) < recoveryWait {
		return nil
	}
	statuses, _ := state.List(d.config.StateDir) // the command names the records that cannot be read
	for _, status := range statuses {
		if !status.Stopped && !d.tasks.claimed(state.SlotFor(d.config.StateDir, status.AllocID, status.Task)) {
			tasks = append(tasks, status.ID())
		}
	}
	return tasks
}

// serveControl answers the command line whenever state_dir is fit to hold its
// socket, and listens anew if the socket is removed.
func (d *Driver) serveControl(ctx context.Context) {
	for reported := false; ctx.Err() == nil; {
		err := state.MakeDir(d.config.StateDir)
		if err == nil {
			err = d.serveWhileReachable(ctx)
		}
		if err != nil {
			if !reported {
				d.logger.Warn("the status, renew and doctor commands cannot reach this plugin", "error", err)
			}
			wait.Sleep(ctx, sweepInterval)
		}
		reported = err != nil
	}
}

// serveWhileReachable leaves alone a socket that a later plugin answers on.
func (d *Driver) serveWhileReachable(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	var watch sync.WaitGroup
	defer watch.Wait()
	defer cancel()
	watch.Go(func() {
		defer cancel()
		for wait.Sleep(ctx, d.ticker.Next(sweepInterval)) {
			if control.Vacant(ctx, d.config.StateDir) {
				return
			}
		}
	})
	return control.Serve(ctx, d.config.StateDir, d)
}

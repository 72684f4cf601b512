package driver

import (
	"context"
	"fmt"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/control"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/record"
)

// Renew gets a task a new certificate now, and describes it.
func (d *Driver) Renew(ctx context.Context, allocID, taskName string) (string, error) {
	t := d.tasks.in(record.SlotFor(d.config.StateDir, allocID, taskName))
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
	problem := state.problem()
	return control.Report{
		Health:   control.Health{Ready: problem == "", Reason: problem},
		Settings: d.config.Summary(),
		Tasks:    d.statuses(),
	}
}

func (d *Driver) statuses() []record.Status {
	tasks := d.tasks.all()
	statuses := make([]record.Status, len(tasks))
	for i, t := range tasks {
		statuses[i] = t.rotator.Status()
	}
	return statuses
}

package driver

import (
	"context"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// watchStateDir keeps the node's health in step with state_dir, and the records
// there in step with the tasks.
func (d *Driver) watchStateDir(ctx context.Context) {
	var intact map[*task]time.Time
	for failedBefore := false; wait.Sleep(ctx, d.ticker.Next(sweepInterval)); {
		err := state.Probe(d.config.StateDir)
		// One failure is not enough: Nomad may stop a system job's task on an
		// unhealthy node, and a blip is not worth that.
		if err == nil || failedBefore {
			d.setStateDirHealth(err)
		}
		if failedBefore = err != nil; err == nil {
			intact = d.mendRecords(intact)
		}
	}
}

func (d *Driver) setStateDirHealth(err error) {
	var before, problem, fix string
	if err != nil {
		problem = err.Error()
		_, fix = errfix.Split(err)
	}
	d.health.update(func(s *healthState) {
		before, s.stateDirProblem, s.stateDirFix = s.stateDirProblem, problem, fix
	})
	switch {
	case problem == before:
	case err != nil:
		d.logger.Warn("no task can start or renew", "error", err)
	default:
		d.logger.Info("state_dir works again")
		d.rotation.Wake()
	}
}

// mendRecords saves each record that is missing, damaged or behind, since it has
// the only copy of a task's tokens that outlives the plugin. It takes and returns
// the time of each file that was found intact, so as not to read it at every pass.
func (d *Driver) mendRecords(known map[*task]time.Time) map[*task]time.Time {
	intact := map[*task]time.Time{}
	for _, t := range d.tasks.withUnsavedEnds() {
		changedAt := t.slot.ChangedAt()
		if !t.unsaved.Load() && !changedAt.IsZero() && (changedAt.Equal(known[t]) || readable(t.slot)) {
			intact[t] = changedAt
		} else {
			d.saveAgain(t)
		}
	}
	return intact
}

func readable(slot state.Slot) bool {
	_, err := slot.Load()
	return err == nil
}

// saveAgain leaves the slot alone if another start of the task has taken it.
func (d *Driver) saveAgain(t *task) {
	unlock, _ := d.tasks.tryLock(t.slot)
	if unlock == nil {
		return
	}
	defer unlock()
	if d.tasks.in(t.slot) != t && !d.tasks.hasUnsavedEnd(t) {
		return
	}
	if t.rotator.SaveAgain(); !t.unsaved.Load() {
		d.tasks.forgetEnd(t.slot)
	}
}

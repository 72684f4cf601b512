package cli

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/control"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/version"
)

const statusHelp = `Shows each certificate on this node, soonest expiry first, or all that is known
of one allocation's, and of its proxies. ALLOC is an allocation's ID, or the
start of it.

Asks the running plugin, and reads its records if it is down. Exits 1 if tasks
cannot start or renew here, if the plugin does not answer, or if a running task's
certificate is expired, failing, overdue for renewal or orphaned.`

// renewalGrace covers a running plugin's queue of renewals.
const renewalGrace = 5 * time.Minute

// A certState sums up one certificate.
type certState string

const (
	stateOK       certState = "ok"
	stateStarting certState = "starting"
	stateStopped  certState = "stopped"
	stateExpired  certState = "expired"
	stateFailing  certState = "failing"
	stateOverdue  certState = "overdue"
	stateOrphaned certState = "orphaned"
)

func (s certState) needsAttention() bool {
	return s == stateExpired || s == stateFailing || s == stateOverdue || s == stateOrphaned
}

// certificate is a task's status, and what it adds up to.
type certificate struct {
	state.Status

	State certState
	// Proxy is set for a task that has one, and only in the view of one allocation.
	Proxy *mesh.Status
}

func runStatus(ctx context.Context, c *console, args []string) error {
	f := c.newFlags("status", "[-json] [-running] [-job ID] [-namespace NS] [-state-dir D] [ALLOC]", statusHelp)
	asJSON := f.Bool("json", false, "Print JSON")
	running := f.Bool("running", false, "Leave out the tasks that have stopped")
	stateDir, selectedJob := f.stateDir(), f.selectJob()
	operands, err := f.parse(args, 0, 1)
	if err != nil {
		return err
	}
	chosen := selectedJob()
	if len(operands) == 1 {
		if chosen.allocPrefix, err = f.allocPrefix(operands[0]); err != nil {
			return err
		}
	}

	node, err := observe(ctx, c, *stateDir)
	if err == nil {
		node.tasks, err = chosen.apply(node.tasks)
	}
	if err != nil {
		return err
	}
	if *running {
		node.tasks = slices.DeleteFunc(node.tasks, isStopped)
	}
	inFull := chosen.allocPrefix != "" && len(node.tasks) > 0
	nodeFailed := warnOfNode(c, node, *stateDir)
	now := time.Now()
	certs := node.certificates(now)
	if inFull {
		addProxies(ctx, certs, *stateDir, node.pluginErr == nil)
	}
	switch {
	case *asJSON:
		err = c.printJSON(newStatusJSON(node, certs))
	case inFull:
		err = printDetails(c.stdout, certs, now)
	default:
		err = printTable(c.stdout, certs, now)
	}
	failed := slices.ContainsFunc(certs, func(cert certificate) bool { return cert.State.needsAttention() })
	if err == nil && (failed || nodeFailed || !node.complete) {
		return errReported
	}
	return err
}

// warnOfNode says what is wrong beyond any one task, and reports whether that
// fails the check. A plugin that is down does not, since its client may only be
// restarting. Its tasks become overdue if it stays away.
func warnOfNode(c *console, node nodeView, stateDir string) (failed bool) {
	switch err := node.pluginErr; {
	case errors.Is(err, control.ErrNotRunning):
		c.warnf("the plugin is not running, so nothing renews until the Nomad client starts; this is what it last recorded")
	case err != nil:
		c.warnf("%v; this is what it last recorded", err)
		failed = true
	case node.plugin.Build != version.String():
		c.warnf("the running plugin is %s and this command is %s: restart the Nomad client to finish an upgrade", node.plugin.Build, version.String())
	}
	switch report := node.plugin.Report; {
	case report == nil:
		// A plugin may be running that could not make its socket there.
		err := state.CheckRoom(stateDir)
		if err == nil {
			return failed
		}
		c.warnf("%v", err)
	case !report.Health.Ready:
		c.warnf("the driver is unhealthy: %s", report.Health.Reason)
	case report.Health.Impaired != "":
		c.warnf("some tasks cannot start or renew: %s", report.Health.Impaired)
	default:
		return failed
	}
	return true
}

// certificates puts the soonest expiry first, and stopped tasks last.
func (node nodeView) certificates(now time.Time) []certificate {
	certs := make([]certificate, len(node.tasks))
	for i, task := range node.tasks {
		certs[i] = certificate{Status: task, State: stateOf(task, node.pluginErr == nil, now)}
		if node.orphans[task.ID()] {
			certs[i].State = stateOrphaned
		}
	}
	slices.SortFunc(certs, func(a, b certificate) int {
		if a.Stopped != b.Stopped {
			if a.Stopped {
				return 1
			}
			return -1
		}
		return cmp.Or(soonestExpiry(a.Status).Compare(soonestExpiry(b.Status)), cmp.Compare(a.AllocID, b.AllocID), cmp.Compare(a.Task, b.Task))
	})
	return certs
}

func stateOf(task state.Status, pluginRunning bool, now time.Time) certState {
	due := task.NextRenewal
	if pluginRunning {
		due = due.Add(renewalGrace)
	}
	switch {
	case task.Stopped:
		return stateStopped
	case !task.NotAfter.IsZero() && !now.Before(soonestExpiry(task)):
		return stateExpired
	case task.Failing:
		return stateFailing
	case task.NotAfter.IsZero():
		return stateStarting
	case !task.NextRenewal.IsZero() && now.After(due):
		return stateOverdue
	}
	return stateOK
}

// soonestExpiry counts what the task has loaded as well as what is on disk.
func soonestExpiry(task state.Status) time.Time {
	if !task.NotifiedNotAfter.IsZero() && task.NotifiedNotAfter.Before(task.NotAfter) {
		return task.NotifiedNotAfter
	}
	return task.NotAfter
}

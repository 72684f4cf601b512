package cli

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/control"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/record"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/version"
)

const statusHelp = `Shows each certificate on this node, soonest expiry first, or all that is known
of one allocation's. ALLOC is an allocation's ID, or the start of it.

Reads the plugin's records, so it also works while the plugin is down. Exits 1
if a running task's certificate is expired, failing or overdue for renewal.`

const (
	pingTimeout = 5 * time.Second
	// renewalGrace covers a running plugin's queue of renewals.
	renewalGrace = 5 * time.Minute
)

// A state sums up one certificate.
type state string

const (
	stateOK       state = "ok"
	stateStarting state = "starting"
	stateStopped  state = "stopped"
	stateExpired  state = "expired"
	stateFailing  state = "failing"
	stateOverdue  state = "overdue"
)

func (s state) needsAttention() bool {
	return s == stateExpired || s == stateFailing || s == stateOverdue
}

type certificate struct {
	State state `json:"state"`
	record.Status
}

// statusReport is what -json prints.
type statusReport struct {
	PluginRunning bool          `json:"plugin_running"`
	Certificates  []certificate `json:"certificates"`
}

func runStatus(ctx context.Context, c *console, args []string) error {
	f := c.newFlags("status", "[-json] [-state-dir D] [ALLOC]", statusHelp)
	asJSON := f.Bool("json", false, "Print JSON")
	stateDir := f.stateDir()
	operands, err := f.parse(args, 0, 1)
	if err != nil {
		return err
	}
	var prefix string
	if len(operands) == 1 {
		if prefix, err = f.allocPrefix(operands[0]); err != nil {
			return err
		}
	}

	tasks, complete, err := readRecords(c, *stateDir)
	if err == nil && prefix != "" {
		tasks, err = ofAllocation(tasks, prefix)
	}
	if err != nil {
		return err
	}
	running := pluginRunning(ctx, c, *stateDir)
	now := time.Now()
	report := newStatusReport(tasks, running, now)
	switch {
	case *asJSON:
		err = c.printJSON(report)
	case prefix != "":
		err = printDetails(c.stdout, report.Certificates, now)
	default:
		err = printTable(c.stdout, report.Certificates, now)
	}
	troubled := slices.ContainsFunc(report.Certificates, func(cert certificate) bool { return cert.State.needsAttention() })
	if err == nil && (troubled || !complete) {
		return errReported
	}
	return err
}

func pluginRunning(ctx context.Context, c *console, stateDir string) bool {
	ctx, cancel := context.WithTimeout(ctx, pingTimeout)
	defer cancel()
	build, err := control.Ping(ctx, stateDir)
	switch {
	case errors.Is(err, control.ErrNotRunning):
		c.warnf("the plugin is not running, so nothing renews until the Nomad client starts; this is what it last recorded")
	case err != nil:
		c.warnf("%v; this is what it last recorded", err)
	case build != version.String():
		c.warnf("the running plugin is %s and this command is %s: restart the Nomad client to finish an upgrade", build, version.String())
	}
	return err == nil
}

func newStatusReport(tasks []record.Status, pluginRunning bool, now time.Time) statusReport {
	report := statusReport{PluginRunning: pluginRunning, Certificates: make([]certificate, len(tasks))}
	for i, task := range tasks {
		report.Certificates[i] = certificate{stateOf(task, pluginRunning, now), task}
	}
	slices.SortFunc(report.Certificates, func(a, b certificate) int {
		if a.Stopped != b.Stopped {
			if a.Stopped {
				return 1
			}
			return -1
		}
		return cmp.Or(soonestExpiry(a.Status).Compare(soonestExpiry(b.Status)), cmp.Compare(a.AllocID, b.AllocID), cmp.Compare(a.Task, b.Task))
	})
	return report
}

func stateOf(task record.Status, pluginRunning bool, now time.Time) state {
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
func soonestExpiry(task record.Status) time.Time {
	if !task.ToldNotAfter.IsZero() && task.ToldNotAfter.Before(task.NotAfter) {
		return task.ToldNotAfter
	}
	return task.NotAfter
}

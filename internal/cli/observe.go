package cli

import (
	"context"
	"slices"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/control"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/proc"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
)

const inspectTimeout = 5 * time.Second

// A nodeView is what the running plugin and the records say together.
type nodeView struct {
	plugin    control.Plugin
	pluginErr error

	tasks []state.Status
	// orphans are the tasks whose process runs though the plugin does not have it.
	orphans map[state.TaskID]bool
	// complete is false if some record could not be read.
	complete bool
}

// observe prefers the running plugin's report to a record, which is behind whenever
// state_dir cannot be written or a task has ended with no plugin to see it.
func observe(ctx context.Context, c *console, stateDir string) (nodeView, error) {
	records, complete, err := readRecords(c, stateDir)
	if err != nil {
		return nodeView{}, err
	}
	ctx, cancel := context.WithTimeout(ctx, inspectTimeout)
	defer cancel()
	node := nodeView{complete: complete, orphans: map[state.TaskID]bool{}}
	node.plugin, node.pluginErr = control.Inspect(ctx, stateDir)

	var report control.Report
	if node.plugin.Report != nil {
		report = *node.plugin.Report
	}
	node.tasks = report.Tasks
	held := map[state.TaskID]bool{}
	for _, task := range report.Tasks {
		held[task.ID()] = true
	}
	for _, summary := range records {
		task := summary.Status
		if held[task.ID()] {
			continue
		}
		unclaimed := slices.Contains(report.Unclaimed, task.ID())
		if !task.Stopped {
			hasProcess, ended := processOf(state.SlotFor(stateDir, task.AllocID, task.Task))
			if ended || fromEarlierBoot(summary) || unclaimed && !hasProcess {
				task.Stopped, task.Failing, task.NextRenewal, task.Programs = true, false, time.Time{}, nil
			}
		}
		node.orphans[task.ID()] = unclaimed && !task.Stopped
		node.tasks = append(node.tasks, task)
	}
	return node, nil
}

// processOf reports whether the task has a shim, which one that only supplies
// files does not, and whether its process is proved to have ended.
func processOf(slot state.Slot) (hasProcess, ended bool) {
	dirs, _ := slot.RunDirs() // an error proves nothing
	if len(dirs) == 0 {
		return false, false
	}
	return true, !slices.ContainsFunc(dirs, func(dir string) bool { return !shim.Ended(dir) })
}

func fromEarlierBoot(summary state.Summary) bool {
	now, err := proc.ReadBootID()
	return err == nil && summary.BootID != "" && summary.BootID != now
}

package cli

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/printable"
)

func (f *flags) stateDir() *string {
	return f.String("state-dir", config.DefaultStateDir(), "The `directory` that the plugin block names as state_dir")
}

// readRecords returns what stateDir says of each task. complete is false, and
// a warning has said why, if some record could not be read.
func readRecords(c *console, stateDir string) (tasks []state.Summary, complete bool, err error) {
	_, err = os.ReadDir(stateDir)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, false, fmt.Errorf("%s does not exist, so no plugin has used it: "+
			"run this on a Nomad client, as root or as the client's user, and pass -state-dir if the plugin block sets state_dir", stateDir)
	case errors.Is(err, fs.ErrPermission):
		return nil, false, fmt.Errorf("%s is private: run this as root or as the Nomad client's user", stateDir)
	case err != nil:
		return nil, false, fmt.Errorf("read -state-dir: %w", err)
	}
	tasks, err = state.List(stateDir)
	if err != nil {
		for problem := range strings.SplitSeq(err.Error(), "\n") {
			c.warnf("%s", problem)
		}
	}
	return tasks, err == nil, nil
}

// allocPrefix reads an ALLOC argument. An empty one, as an unset shell variable
// gives, must not match everything.
func (f *flags) allocPrefix(argument string) (string, error) {
	prefix := strings.ToLower(strings.TrimSpace(argument))
	if prefix == "" {
		return "", f.usagef("the allocation ID is empty")
	}
	return prefix, nil
}

// ofAllocation returns the tasks of the one allocation whose ID has the prefix.
func ofAllocation(tasks []state.Status, prefix string) ([]state.Status, error) {
	var found []state.Status
	var allocations []string
	for _, task := range tasks {
		if strings.HasPrefix(task.AllocID, prefix) {
			found = append(found, task)
			allocations = append(allocations, printable.Line(fmt.Sprintf("%s (job %s)", task.AllocID, task.JobID)))
		}
	}
	slices.Sort(allocations)
	switch allocations = slices.Compact(allocations); len(allocations) {
	case 0:
		return nil, fmt.Errorf("no allocation with a leaf task on this node has an ID that begins with %q: %q lists them", prefix, commandLine("status"))
	case 1:
		slices.SortFunc(found, func(a, b state.Status) int { return strings.Compare(a.Task, b.Task) })
		return found, nil
	default:
		return nil, fmt.Errorf("prefix %q matches several allocations:\n  %s", prefix, strings.Join(allocations, "\n  "))
	}
}

// shortID abbreviates an allocation's ID as Nomad does.
func shortID(allocID string) string { return allocID[:min(len(allocID), 8)] }

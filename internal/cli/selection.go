package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/policy"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/printable"
)

// A selection is the tasks that a command is about. The zero value is all of them.
type selection struct {
	allocPrefix, task string
	job, namespace    string
}

// selectJob adds the options that choose a job. Call the result after parse.
func (f *flags) selectJob() func() selection {
	job := f.name("job", "Only the tasks of the job with this `ID`, and of its periodic and dispatched launches")
	namespace := f.name("namespace", "Only the tasks in this `namespace`")
	return func() selection { return selection{job: *job, namespace: *namespace} }
}

// apply fails if something that was named matches nothing, since that is likely a typo.
func (s selection) apply(tasks []state.Status) (_ []state.Status, err error) {
	if s.job != "" || s.namespace != "" {
		if tasks = slices.DeleteFunc(slices.Clone(tasks), s.excludes); len(tasks) == 0 {
			return nil, fmt.Errorf("no leaf task on this node is %s: %q lists them", s.describeJob(), commandLine("status"))
		}
	}
	if s.allocPrefix != "" {
		if tasks, err = ofAllocation(tasks, s.allocPrefix); err != nil {
			return nil, err
		}
	}
	if s.task == "" {
		return tasks, nil
	}
	if i := slices.IndexFunc(tasks, func(task state.Status) bool { return task.Task == s.task }); i >= 0 {
		return tasks[i : i+1], nil
	}
	return nil, fmt.Errorf("allocation %s has no leaf task %q; it has %s", shortID(tasks[0].AllocID), s.task, taskNames(tasks))
}

func (s selection) excludes(task state.Status) bool {
	otherJob := s.job != "" && s.job != task.JobID && s.job != policy.SubmittedID(nomad.Task{JobID: task.JobID})
	return otherJob || s.namespace != "" && s.namespace != task.Namespace
}

func (s selection) describeJob() string {
	var parts []string
	if s.job != "" {
		parts = append(parts, fmt.Sprintf("of job %q", s.job))
	}
	if s.namespace != "" {
		parts = append(parts, fmt.Sprintf("in namespace %q", s.namespace))
	}
	return strings.Join(parts, " ")
}

func isStopped(task state.Status) bool { return task.Stopped }

// runningTasks fails if all that were chosen have stopped.
func runningTasks(ctx context.Context, c *console, stateDir string, chosen selection) ([]state.Status, error) {
	node, err := observe(ctx, c, stateDir)
	if err != nil {
		return nil, err
	}
	tasks, err := chosen.apply(node.tasks)
	if tasks = slices.DeleteFunc(tasks, isStopped); err == nil && len(tasks) == 0 && chosen != (selection{}) {
		err = errors.New("the task has stopped")
	}
	return tasks, err
}

func taskNames(tasks []state.Status) string {
	var names []string
	for _, task := range tasks {
		names = append(names, task.Task)
	}
	return printable.Quoted(names)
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

package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/control"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/printable"
)

const renewHelp = `Renews the certificate of each running leaf task in an allocation, or of TASK
alone. ALLOC is an allocation's ID, or the start of it. With -job or -all, it
renews those of a job, or of every job, on this node.

Under the servers issuer the task gets a new key and certificate. Under the agent
issuer it gets a new one only if Consul's agent has one. A task is reloaded as its
change_mode, splay and stagger say, which may restart its process.`

// The deadline is renewTimeout, and renewTimeoutPerTask more for each task after the first.
const (
	renewTimeout        = 2 * time.Minute
	renewTimeoutPerTask = time.Second
)

func runRenew(ctx context.Context, c *console, args []string) error {
	f := c.newFlags("renew", "[-state-dir D] [-namespace NS] { ALLOC [TASK] | -job ID | -all }", renewHelp)
	stateDir, selectedJob := f.stateDir(), f.selectJob()
	all := f.Bool("all", false, "Renew every running task")
	operands, err := f.parse(args, 0, 2)
	if err != nil {
		return err
	}
	chosen := selectedJob()
	switch byJob := chosen.job != ""; {
	case len(operands) == 0 && !byJob && !*all:
		return f.usagef("too few arguments; usage: %s", f.usageLine())
	case byJob && *all, len(operands) > 0 && (byJob || *all):
		return f.usagef("ALLOC, -job and -all exclude each other")
	case len(operands) == 2 && operands[1] == "":
		return f.usagef("the task's name is empty")
	case len(operands) == 2:
		chosen.task = operands[1]
	}
	if len(operands) > 0 {
		if chosen.allocPrefix, err = f.allocPrefix(operands[0]); err != nil {
			return err
		}
	}
	tasks, err := runningTasks(ctx, c, *stateDir, chosen)
	if err != nil {
		return err
	}
	if len(tasks) == 0 {
		_, err := fmt.Fprintln(c.stdout, "No leaf task is running on this node.")
		return err
	}
	if i := slices.IndexFunc(tasks, func(task state.Status) bool { return task.Namespace != tasks[0].Namespace }); i >= 0 && chosen.job != "" {
		return fmt.Errorf("the namespaces %q and %q each have a job %q here; pass -namespace", tasks[0].Namespace, tasks[i].Namespace, chosen.job)
	}
	slices.SortFunc(tasks, func(a, b state.Status) int {
		return cmp.Or(cmp.Compare(a.AllocID, b.AllocID), cmp.Compare(a.Task, b.Task))
	})
	return renewEach(ctx, c, *stateDir, tasks)
}

// renewEach goes on after one task's failure, and fails at the end.
func renewEach(ctx context.Context, c *console, stateDir string, tasks []state.Status) error {
	ctx, cancel := context.WithTimeout(ctx, renewTimeout+time.Duration(len(tasks)-1)*renewTimeoutPerTask)
	defer cancel()
	var result error
	for i, task := range tasks {
		message, err := control.Renew(ctx, stateDir, task.AllocID, task.Task)
		subject := shortID(task.AllocID) + " " + task.Task
		switch {
		case errors.Is(err, control.ErrNotRunning):
			return fmt.Errorf("%w: start the Nomad client, which then renews whatever is due", err)
		case err != nil && ctx.Err() != nil && i+1 < len(tasks):
			return fmt.Errorf("%s: %w; %d more were not tried", subject, err, len(tasks)-i-1)
		case err != nil:
			fmt.Fprintln(c.stderr, printable.Line(fmt.Sprintf("Error: %s: %v", subject, err)))
			result = errReported
		default:
			fmt.Fprintln(c.stdout, printable.Line(subject+": "+message))
		}
	}
	return result
}

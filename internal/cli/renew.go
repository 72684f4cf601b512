package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/control"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/printable"
)

const renewHelp = `Renews the certificate of each running leaf task in an allocation, or of TASK
alone. ALLOC is an allocation's ID, or the start of it.

Under the servers issuer the task gets a new key and certificate. Under the agent
issuer it gets a new one only if Consul's agent has one. A task is reloaded as its change_mode says, which may restart its process.`

const renewTimeout = 2 * time.Minute

func runRenew(ctx context.Context, c *console, args []string) error {
	f := c.newFlags("renew", "[-state-dir D] ALLOC [TASK]", renewHelp)
	stateDir := f.stateDir()
	operands, err := f.parse(args, 1, 2)
	if err != nil {
		return err
	}
	prefix, err := f.allocPrefix(operands[0])
	if err != nil {
		return err
	}
	node, err := observe(ctx, c, *stateDir)
	if err != nil {
		return err
	}
	tasks, err := ofAllocation(node.tasks, prefix)
	if err != nil {
		return err
	}
	if len(operands) == 2 {
		if tasks, err = onlyTask(tasks, operands[1]); err != nil {
			return err
		}
	}
	tasks = slices.DeleteFunc(tasks, func(task state.Status) bool { return task.Stopped })
	if len(tasks) == 0 {
		return errors.New("nothing to renew: the task has stopped")
	}
	return renewEach(ctx, c, *stateDir, tasks)
}

func onlyTask(tasks []state.Status, name string) ([]state.Status, error) {
	var names []string
	for _, task := range tasks {
		if task.Task == name {
			return []state.Status{task}, nil
		}
		names = append(names, strconv.Quote(task.Task))
	}
	return nil, fmt.Errorf("allocation %s has no leaf task %q; it has %s", shortID(tasks[0].AllocID), name, strings.Join(names, ", "))
}

// renewEach goes on after one task's failure, and fails at the end.
func renewEach(ctx context.Context, c *console, stateDir string, tasks []state.Status) error {
	ctx, cancel := context.WithTimeout(ctx, renewTimeout)
	defer cancel()
	var result error
	for _, task := range tasks {
		message, err := control.Renew(ctx, stateDir, task.AllocID, task.Task)
		subject := shortID(task.AllocID) + " " + task.Task
		switch {
		case errors.Is(err, control.ErrNotRunning):
			return fmt.Errorf("%w: start the Nomad client, which then renews whatever is due", err)
		case err != nil:
			fmt.Fprintln(c.stderr, printable.Line(fmt.Sprintf("Error: %s: %v", subject, err)))
			result = errReported
		default:
			fmt.Fprintln(c.stdout, printable.Line(subject+": "+message))
		}
	}
	return result
}

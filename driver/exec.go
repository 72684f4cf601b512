package driver

import (
	"context"
	"errors"
	"fmt"
)

// Exec runs a command as the task's user, in its sandbox, cgroup and network.
// The end of ctx kills the command.
func (d *Driver) Exec(ctx context.Context, id string, session Session) (Exit, error) {
	t, err := d.tasks.get(id)
	switch {
	case err != nil:
		return Exit{}, err
	case t.process == nil:
		return Exit{}, fmt.Errorf("task %q only supplies certificate files and has no process to exec into; choose another task with -task", t.Name)
	case len(session.Command) == 0:
		return Exit{}, errors.New("no command to run")
	}
	exit, err := t.process.Exec(ctx, session)
	return exitOf(exit), err
}

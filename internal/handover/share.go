package handover

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/account"
)

// Share makes what is created in alloc/ belong to account.SharedGroup, if a dynamic user
// runs in the allocation, and reports whether it does. Nomad undoes this as it prepares
// each task, and when its client restarts, so call it after either.
func Share(ctx context.Context, t nomad.Task) (shared bool, err error) {
	started, err := readStarts(t.AllocDir)
	if err != nil || len(started) == 0 {
		return false, err
	}
	s := sharing{group: int(account.SharedGroup(t.AllocID)), users: map[int]bool{}}
	for _, start := range started {
		s.users[int(start.uid)] = start.uid != 0
	}
	for _, names := range [][]string{{"alloc"}, {"alloc", "data"}, {"alloc", "tmp"}} {
		switch err := taskfs.IgnoreMissing(s.share(ctx, t.AllocDir, names)); {
		case errors.Is(err, unix.EINVAL):
			return false, nil // the client is in a user namespace that lacks the group
		case err != nil:
			return false, fmt.Errorf("share alloc/ between the group's tasks: %w", err)
		}
	}
	return true, nil
}

type sharing struct {
	group int
	users map[int]bool
}

func (s sharing) share(ctx context.Context, allocDir string, names []string) error {
	dir, err := taskfs.OpenDir(allocDir, names...)
	if err != nil {
		return err
	}
	defer dir.Close()
	info := dir.Info()
	// Nomad's own are open to all. A task may have renamed a private one to this name.
	if info.Perm&0o007 != 0o007 || info.Owner.GID == s.group && info.Perm&unix.S_ISGID != 0 {
		return nil
	}
	if err := dir.SetAccess(taskfs.Owner{UID: info.Owner.UID, GID: s.group}, info.Perm|unix.S_ISGID); err != nil {
		return err
	}
	return new(taskfs.Chown).Walk(ctx, dir, s.repair)
}

// repair shares what a running task has made, with an ordinary mode, since Nomad undid our work.
func (s sharing) repair(e taskfs.Entry) taskfs.Change {
	const ordinary = 0o024
	if !s.users[e.Owner.UID] || e.Owner.GID != e.Owner.UID || e.Perm&ordinary != ordinary {
		return taskfs.Change{Skip: true}
	}
	return taskfs.Change{Owner: &taskfs.Owner{UID: e.Owner.UID, GID: s.group}, AddPerm: unix.S_ISGID}
}

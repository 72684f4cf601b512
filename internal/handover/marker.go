package handover

import (
	"errors"
	"io/fs"
	"strconv"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
)

// A marker says that a user may own some of a task's files. Nomad tells a driver
// nothing of the last allocation, so markers lie in local/, and move with the disk.
//
// Each is an empty file of root's, with the user's number in its name and as its
// group. A task can remove one, as it can all else in local/, but cannot make one.
const markerPrefix = ".leaf-owner-v1-"

func markerName(uid uint32) string { return markerPrefix + strconv.Itoa(int(uid)) }

// markedOwner returns the user that an entry of local/ is the marker of, or 0.
func markedOwner(local *taskfs.Dir, name string) (uint32, error) {
	_, info, err := local.Read(name, 0)
	if uid := uint32(info.Owner.GID); err == nil && info.Owner.UID == 0 && info.Size == 0 && name == markerName(uid) {
		return uid, nil
	}
	if errors.Is(err, taskfs.ErrHardLink) {
		return 0, nil
	}
	return 0, taskfs.IgnoreMissing(err)
}

// inLocal calls f with a task's local/, unless the task has removed that.
func inLocal(allocDir, task string, f func(local *taskfs.Dir) error) error {
	local, err := taskfs.OpenDir(allocDir, task, "local")
	if err != nil {
		return taskfs.IgnoreMissing(err)
	}
	defer local.Close()
	return f(local)
}

func markedOwners(allocDir, task string) (owners []uint32, err error) {
	err = inLocal(allocDir, task, func(local *taskfs.Dir) error {
		names, err := local.NamesWithPrefix(markerPrefix)
		for _, name := range names {
			uid, readErr := markedOwner(local, name)
			if err = errors.Join(err, readErr); uid != 0 {
				owners = append(owners, uid)
			}
		}
		return err
	})
	return owners, err
}

func mark(allocDir, task string, uid uint32) error {
	return inLocal(allocDir, task, func(local *taskfs.Dir) error {
		name := markerName(uid)
		if marked, err := markedOwner(local, name); marked == uid || err != nil {
			return err
		}
		if err := local.Discard(name, int(uid)); err != nil {
			return err
		}
		return local.Create(name, nil, taskfs.Owner{UID: 0, GID: int(uid)}, 0o444)
	})
}

// Mark puts a task's marker back, in case the task has removed it. Call it when the
// task has ended, before Nomad can move its disk.
func Mark(t Task) error {
	// A task that still runs can race us for the name, or remove local/.
	if err := mark(t.AllocDir, t.Name, t.UID); !errors.Is(err, fs.ErrExist) {
		return taskfs.IgnoreMissing(err)
	}
	return nil
}

func unmark(allocDir, task string, owners []uint32) error {
	return inLocal(allocDir, task, func(local *taskfs.Dir) (err error) {
		for _, uid := range owners {
			err = errors.Join(err, local.Discard(markerName(uid), 0))
		}
		return err
	})
}

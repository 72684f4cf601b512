// Package leftover finishes the removal of allocations that Nomad has collected.
//
// Nomad tries once to unmount each directory of each real task. So a mount is left if it
// was busy, if it was made twice, or if we made it for a sibling whose name was mistyped.
// It stays until the next reboot, and most such mounts keep the allocation's directory too.
package leftover

import (
	"errors"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/hostmounts"
)

const sharedDir = "alloc"

// mountPoints are the entries of a task's directory that Nomad mounts on.
var mountPoints = []string{sharedDir, "secrets", "private"}

// IsCollected reports whether Nomad is done unmounting an allocation. It deletes
// the shared directory only after that.
func IsCollected(allocDir string) bool {
	shared, err := taskfs.OpenDir(allocDir, sharedDir)
	if err == nil {
		shared.Close()
	}
	return errors.Is(err, fs.ErrNotExist)
}

// Remove takes away the mounts of allocations for which IsCollected holds, and the
// directories that those kept Nomad from deleting.
func Remove(allocDirs ...string) error {
	searches := map[string]func() ([]string, error){}
	for _, allocDir := range allocDirs {
		searches[allocDir] = hostmounts.Find(allocDir)
	}
	var problems []error
	for allocDir, await := range searches {
		points, err := await()
		for _, point := range points {
			// Nomad names them so in alloc_mounts_dir. Any other is the operator's.
			if strings.HasPrefix(filepath.Base(point), filepath.Base(allocDir)+"-") {
				err = errors.Join(err, removeTaskDir(point))
			}
		}
		// A mount in alloc_mounts_dir can hold up the removal of the real directory.
		if err == nil {
			err = removeAllocDir(allocDir)
		}
		problems = append(problems, err)
	}
	return errors.Join(problems...)
}

func removeAllocDir(allocDir string) error {
	dir, err := taskfs.OpenDir(allocDir)
	if err != nil {
		return taskfs.IgnoreMissing(err)
	}
	defer dir.Close()
	tasks, err := dir.Names()
	for _, task := range tasks {
		err = errors.Join(err, removeTaskDir(filepath.Join(allocDir, task)))
	}
	if err == nil {
		_ = syscall.Rmdir(allocDir) // what else is left in it is not ours
	}
	return err
}

// removeTaskDir acts only on a directory that Nomad has emptied. A task that runs as
// root may have deleted the shared directory, and its siblings still need their own.
func removeTaskDir(path string) error {
	parent, err := taskfs.OpenDir(filepath.Dir(path))
	if err != nil {
		return taskfs.IgnoreMissing(err)
	}
	defer parent.Close()
	name := filepath.Base(path)
	task, err := parent.Dir(name)
	if err != nil {
		return taskfs.IgnoreMissing(err)
	}
	defer task.Close()
	entries, err := task.Names()
	if err := taskfs.IgnoreMissing(err); err != nil { // a deleted directory cannot be listed
		return err
	}
	if slices.ContainsFunc(entries, func(entry string) bool { return !slices.Contains(mountPoints, entry) }) {
		return nil
	}
	for _, entry := range entries {
		if err := task.Unmount(entry); err != nil {
			return err
		}
	}
	if err := parent.Unmount(name); err != nil {
		return err
	}
	return parent.Discard(name, task.Info().Owner.UID)
}

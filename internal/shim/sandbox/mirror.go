package sandbox

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/volume"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
)

// maxMirrored bounds the mounts that one mirror takes.
const maxMirrored = 4096

// mirrorWhole covers a directory of the host with a mirror of all that it holds.
func (a *attachment) mirrorWhole(v *volume.Volume, dir taskfs.PathFD) (taskfs.PathFD, error) {
	f, err := os.Open(dir.ProcPath())
	if err != nil {
		return dir, err
	}
	defer f.Close()
	entries, err := f.ReadDir(maxMirrored + 1)
	if err != nil && !errors.Is(err, io.EOF) {
		return dir, err
	}
	if len(entries) > maxMirrored {
		return dir, v.Errorf("it does not exist, and %s has more than %d entries; create it on the host, or choose another", dir.Path, maxMirrored)
	}
	mirror, err := a.mirror(dir, entries)
	if err != nil {
		return dir, err
	}
	if err := unix.Fchownat(mirror.FD, "", int(dir.Stat.Uid), int(dir.Stat.Gid), unix.AT_EMPTY_PATH); err != nil {
		return dir, err
	}
	// Landlock does not see a rule on a directory that is covered.
	for _, r := range a.rules {
		if r.IsSame(dir) {
			a.rules = append(a.rules, rule{mirror, r.access})
		}
	}
	return mirror, unix.Chmod(mirror.ProcPath(), dir.Stat.Mode&0o777)
}

// mirror covers a directory with a tmpfs, in which the given entries of it are
// mounted again. A mount point can then be made beside them, unseen by the host.
func (a *attachment) mirror(dir taskfs.PathFD, entries []fs.DirEntry) (taskfs.PathFD, error) {
	mirror, err := a.fds.NewTmpfs(dir.Path)
	if err == nil {
		err = mountMirror(dir, mirror, entries)
	}
	if err != nil {
		return dir, fmt.Errorf("give the task its own copy of %s, for a volume's mount point: %w", dir.Path, err)
	}
	a.plan.masks = append(a.plan.masks, mask{dir.Path, mirror.Stat.Dev})
	a.mirrors = append(a.mirrors, mirror)
	return mirror, nil
}

func mountMirror(dir, mirror taskfs.PathFD, entries []fs.DirEntry) error {
	if err := mirror.MountOn(dir); err != nil {
		return err
	}
	// dir is still the directory beneath.
	for _, entry := range entries {
		if err := mirrorEntry(dir, mirror, entry); err != nil {
			return err
		}
	}
	if dir.Path != "/" {
		return nil
	}
	// A mount on the root is the one that lookups do not enter by themselves.
	return errors.Join(unix.Fchdir(mirror.FD), unix.Chroot("."))
}

// mirrorEntry does not stat the entry, which may be a mount that hangs.
func mirrorEntry(dir, mirror taskfs.PathFD, entry fs.DirEntry) error {
	name := entry.Name()
	if entry.Type() == fs.ModeSymlink {
		target, err := os.Readlink(dir.ProcPath() + "/" + name)
		if errors.Is(err, fs.ErrNotExist) {
			return nil
		} else if err != nil {
			return err
		}
		return unix.Symlinkat(target, mirror.FD, name)
	}
	const flags = unix.OPEN_TREE_CLONE | unix.OPEN_TREE_CLOEXEC | unix.AT_RECURSIVE | unix.AT_SYMLINK_NOFOLLOW | unix.AT_NO_AUTOMOUNT
	tree, err := unix.OpenTree(dir.FD, name, flags)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.EINVAL) {
		return nil // it has been removed, or the host has made it unbindable
	} else if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	defer unix.Close(tree)
	if err := makeEntry(mirror, name, entry.IsDir()); err != nil {
		return err
	}
	if err := unix.MoveMount(tree, "", mirror.FD, name, unix.MOVE_MOUNT_F_EMPTY_PATH); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%s: %w", name, err)
	}
	return nil
}

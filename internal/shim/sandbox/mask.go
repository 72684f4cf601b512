package sandbox

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
)

var errNotOnMask = errors.New("has been moved, or leads through a link into a hidden directory")

// masks are the empty file systems that we mounted to hide paths. No task can reach those
// yet, so they are the only places where we make mount points.
type masks []mask

type mask struct {
	path   string
	device uint64
}

// has reports whether p lies on one of them.
func (c *masks) has(p taskfs.PathFD) bool {
	return slices.ContainsFunc(*c, func(mounted mask) bool { return mounted.device == p.Stat.Dev })
}

func (c *masks) paths() (paths []string) {
	for _, mounted := range *c {
		paths = append(paths, mounted.path)
	}
	return withTargets(paths)
}

// add mounts an empty file system on a directory, if there is one.
func (c *masks) add(path, options string) error {
	err := unix.Mount("tmpfs", path, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, options)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	var st unix.Stat_t
	if err == nil {
		err = unix.Stat(path, &st)
	}
	if err != nil {
		return fmt.Errorf("mask %s: %w", path, err)
	}
	*c = append(*c, mask{path, st.Dev})
	return nil
}

// hide makes a directory or a file look empty.
func (c *masks) hide(path string) error {
	info, err := os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist), path == "/":
		return nil
	case err != nil:
		return err
	case info.IsDir():
		return c.add(path, "mode=0755,size=64k")
	}
	if err := unix.Mount(os.DevNull, path, "", unix.MS_BIND, ""); err != nil {
		return fmt.Errorf("mask %s: %w", path, err)
	}
	return nil
}

// restore mounts p at its path, unless it is still visible there.
func (c *masks) restore(p taskfs.PathFD, bindFlags, restrictions uintptr, fds *taskfs.PathFDs) error {
	if isInPlace(p, restrictions) {
		return nil
	}
	point, err := c.mountPoint(p.Path, p.IsDir(), fds)
	if err != nil {
		return fmt.Errorf("make a mount point for %s: %w", p.Path, err)
	}
	if err := bind(p, point.ProcPath(), bindFlags); err != nil || restrictions == 0 {
		return err
	}
	return remount(p.Path, restrictions)
}

// isInPlace reports whether p's path leads to it with no more than the given
// restrictions. A parent that was restored may be more restricted than p should be.
func isInPlace(p taskfs.PathFD, restrictions uintptr) bool {
	return p.IsAt(p.Path) && mountFlags(p.Path)&^(mountFlags(p.ProcPath())|restrictions) == 0
}

// hideWithin masks those of the paths that lie beneath p, once that has been
// restored: a bind mount comes without the masks inside it.
func (c *masks) hideWithin(p taskfs.PathFD, paths []string) (found bool, err error) {
	source, err := os.Readlink(p.ProcPath())
	if err != nil {
		return false, err
	}
	for _, path := range paths {
		if relative, ok := within(source, path); ok && relative != "." {
			if err := c.hide(filepath.Join(p.Path, relative)); err != nil {
				return false, err
			}
			found = true
		}
	}
	return found, nil
}

// mountPoint opens path, and first makes what is missing of it.
func (c *masks) mountPoint(path string, isDir bool, fds *taskfs.PathFDs) (taskfs.PathFD, error) {
	point, err := fds.Open(path, 0)
	if !errors.Is(err, fs.ErrNotExist) {
		return point, err
	}
	parent, err := c.mountPoint(filepath.Dir(path), true, fds)
	if err != nil {
		return taskfs.PathFD{}, err
	}
	if !c.has(parent) {
		return taskfs.PathFD{}, fmt.Errorf("%s %w", path, errNotOnMask)
	}
	name := filepath.Base(path)
	if err := makeEntry(parent, name, isDir); err != nil {
		return taskfs.PathFD{}, err
	}
	return fds.OpenBeneath(parent, name)
}

// makeEntry makes an empty directory or file to mount on.
func makeEntry(parent taskfs.PathFD, name string, isDir bool) (err error) {
	if isDir {
		err = unix.Mkdirat(parent.FD, name, 0o755)
	} else {
		err = unix.Mknodat(parent.FD, name, unix.S_IFREG|0o600, 0)
	}
	if err != nil {
		return &fs.PathError{Op: "create", Path: filepath.Join(parent.Path, name), Err: err}
	}
	return nil
}

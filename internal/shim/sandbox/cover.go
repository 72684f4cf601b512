package sandbox

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
)

var errNoCover = errors.New("has been moved, or leads through a link into a hidden directory")

// covers are the empty file systems that we mounted. No task can reach those
// yet, so they are the only places where we make mount points.
type covers []cover

type cover struct {
	path   string
	device uint64
}

// has reports whether a place lies on one of them.
func (c *covers) has(p place) bool {
	return slices.ContainsFunc(*c, func(mounted cover) bool { return mounted.device == p.stat.Dev })
}

func (c *covers) paths() (paths []string) {
	for _, mounted := range *c {
		paths = append(paths, mounted.path)
	}
	return withTargets(paths)
}

// add mounts an empty file system on a directory, if there is one.
func (c *covers) add(path, options string) error {
	err := unix.Mount("tmpfs", path, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, options)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	var st unix.Stat_t
	if err == nil {
		err = unix.Stat(path, &st)
	}
	if err != nil {
		return fmt.Errorf("cover %s: %w", path, err)
	}
	*c = append(*c, cover{path, st.Dev})
	return nil
}

// hide makes a directory or a file look empty.
func (c *covers) hide(path string) error {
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
		return fmt.Errorf("cover %s: %w", path, err)
	}
	return nil
}

// restore mounts a place at its path, unless it is still to be had there.
func (c *covers) restore(p place, bindFlags, restrictions uintptr, held *places) error {
	if p.isInPlace(restrictions) {
		return nil
	}
	point, err := c.mountPoint(p.path, p.isDir(), held)
	if err != nil {
		return fmt.Errorf("make a mount point for %s: %w", p.path, err)
	}
	if err := bind(p, point.handle(), bindFlags); err != nil || restrictions == 0 {
		return err
	}
	return remount(p.path, restrictions)
}

// isInPlace reports whether p's path leads to it with no more than the given
// restrictions. A parent that was restored may withhold more than p should.
func (p place) isInPlace(restrictions uintptr) bool {
	return p.isAt(p.path) && mountFlags(p.path)&^(mountFlags(p.handle())|restrictions) == 0
}

// hideWithin covers those of the paths that lie beneath p, once that has been
// restored: a bind mount comes without the covers inside it.
func (c *covers) hideWithin(p place, paths []string) (found bool, err error) {
	source, err := os.Readlink(p.handle())
	if err != nil {
		return false, err
	}
	for _, path := range paths {
		if relative, ok := within(source, path); ok && relative != "." {
			if err := c.hide(filepath.Join(p.path, relative)); err != nil {
				return false, err
			}
			found = true
		}
	}
	return found, nil
}

// mountPoint opens path, and first makes what is missing of it.
func (c *covers) mountPoint(path string, isDir bool, held *places) (place, error) {
	point, err := held.open(path, 0)
	if !errors.Is(err, fs.ErrNotExist) {
		return point, err
	}
	parent, err := c.mountPoint(filepath.Dir(path), true, held)
	if err != nil {
		return place{}, err
	}
	if !c.has(parent) {
		return place{}, fmt.Errorf("%s %w", path, errNoCover)
	}
	name := filepath.Base(path)
	if isDir {
		err = unix.Mkdirat(parent.fd, name, 0o755)
	} else {
		err = unix.Mknodat(parent.fd, name, unix.S_IFREG|0o600, 0)
	}
	if err != nil {
		return place{}, err
	}
	return held.beneath(parent, name)
}

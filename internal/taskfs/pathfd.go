package taskfs

import (
	"errors"
	"io/fs"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// ErrLink means that a path which must hold no symbolic link has one.
var ErrLink = errors.New("is a symbolic link, in a place that the task can write")

// PathFD is a file or directory held by an O_PATH descriptor. What was checked is
// what is used afterwards, whatever happens to its path meanwhile.
type PathFD struct {
	Path string
	FD   int
	Stat unix.Stat_t
}

// openPath is the one place where this package resolves a name. O_PATH has no
// effect on a device or a pipe, and needs no right to read.
func openPath(parent int, name, path string, flags int) (PathFD, error) {
	fd, err := unix.Openat(parent, name, flags|unix.O_PATH|unix.O_CLOEXEC, 0)
	return hold(fd, path, "open", err)
}

// hold wraps the result of a system call that returns a descriptor.
func hold(fd int, path, op string, err error) (PathFD, error) {
	p := PathFD{Path: path, FD: fd}
	if err == nil {
		if err = unix.Fstat(fd, &p.Stat); err != nil {
			p.close()
		}
	}
	if err != nil {
		return PathFD{}, &fs.PathError{Op: op, Path: path, Err: err}
	}
	return p, nil
}

// entry opens one entry of a directory. If that is a link, it opens the link itself.
func (p PathFD) entry(name string, flags int) (PathFD, error) {
	if err := CheckName(name); err != nil {
		return PathFD{}, err
	}
	return openPath(p.FD, name, filepath.Join(p.Path, name), flags|unix.O_NOFOLLOW)
}

func (p PathFD) close() { _ = unix.Close(p.FD) } // it has nothing to flush

// IsDir reports whether p is a directory.
func (p PathFD) IsDir() bool { return p.Stat.Mode&unix.S_IFMT == unix.S_IFDIR }

// ProcPath leads to the file itself, wherever it is now.
func (p PathFD) ProcPath() string { return "/proc/thread-self/fd/" + strconv.Itoa(p.FD) }

// IsAt reports whether path leads to the file.
func (p PathFD) IsAt(path string) bool {
	var st unix.Stat_t
	return unix.Stat(path, &st) == nil && st.Dev == p.Stat.Dev && st.Ino == p.Stat.Ino
}

// IsSame reports whether both hold the same file, by whatever path.
func (p PathFD) IsSame(other PathFD) bool {
	return p.Stat.Dev == other.Stat.Dev && p.Stat.Ino == other.Stat.Ino
}

// PathFDs opens descriptors, and closes them together.
type PathFDs []PathFD

// Open follows links, so no task may be able to change the path.
func (s *PathFDs) Open(path string, flags int) (PathFD, error) {
	return s.keep(openPath(unix.AT_FDCWD, path, path, flags))
}

// OpenBeneath opens a path within dir, and refuses a link at any step.
func (s *PathFDs) OpenBeneath(dir PathFD, relative string) (_ PathFD, err error) {
	for name := range strings.SplitSeq(relative, "/") {
		if dir, err = s.keep(dir.entry(name, 0)); err != nil {
			return PathFD{}, err
		}
		if dir.Stat.Mode&unix.S_IFMT == unix.S_IFLNK {
			return PathFD{}, &fs.PathError{Op: "open", Path: dir.Path, Err: ErrLink}
		}
	}
	return dir, nil
}

func (s *PathFDs) keep(p PathFD, err error) (PathFD, error) {
	if err == nil {
		*s = append(*s, p)
	}
	return p, err
}

// Close closes them all.
func (s *PathFDs) Close() {
	for _, p := range *s {
		p.close()
	}
}

package sandbox

import (
	"io/fs"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// place is a file or directory held by descriptor, so that what we checked is
// what we mount or grant, whatever happens to its path meanwhile.
type place struct {
	path string
	fd   int
	stat unix.Stat_t
}

func (p place) isDir() bool  { return p.stat.Mode&unix.S_IFMT == unix.S_IFDIR }
func (p place) isLink() bool { return p.stat.Mode&unix.S_IFMT == unix.S_IFLNK }

// handle is a path that leads to the place itself.
func (p place) handle() string { return "/proc/thread-self/fd/" + strconv.Itoa(p.fd) }

// isAt reports whether path leads to the place.
func (p place) isAt(path string) bool {
	var st unix.Stat_t
	return unix.Stat(path, &st) == nil && st.Dev == p.stat.Dev && st.Ino == p.stat.Ino
}

// places opens places, and closes them together.
type places []int

func (h *places) open(path string, flags int) (place, error) {
	return h.openAt(unix.AT_FDCWD, path, path, flags)
}

// beneath opens a path within dir, and refuses a link at any step.
func (h *places) beneath(dir place, relative string) (place, error) {
	for name := range strings.SplitSeq(relative, "/") {
		var err error
		if dir, err = h.openAt(dir.fd, name, filepath.Join(dir.path, name), unix.O_NOFOLLOW); err != nil {
			return place{}, err
		}
		if dir.isLink() {
			return place{}, &fs.PathError{Op: "open", Path: dir.path, Err: errLink}
		}
	}
	return dir, nil
}

func (h *places) openAt(dirFD int, name, path string, flags int) (place, error) {
	fd, err := unix.Openat(dirFD, name, unix.O_PATH|unix.O_CLOEXEC|flags, 0)
	if err != nil {
		return place{}, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	*h = append(*h, fd)
	p := place{path: path, fd: fd}
	return p, unix.Fstat(fd, &p.stat)
}

func (h *places) close() {
	for _, fd := range *h {
		_ = unix.Close(fd) // O_PATH descriptors have nothing to flush
	}
}

// within reports whether path is dir or lies beneath it, and by what relative path.
func within(dir, path string) (string, bool) {
	relative, err := filepath.Rel(dir, path)
	return relative, err == nil && filepath.IsLocal(relative)
}

package sandbox

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
)

const defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// pathInfo is what the task itself could learn about a path. Errors are built
// from nothing else, so they tell a job nothing about the rest of the host.
type pathInfo struct {
	path string
	// resolved is path without links. It is empty if the task finds nothing there.
	resolved string
	isDir    bool
	// blocker is the directory on the way, or the file itself, whose mode stops the user.
	blocker string
}

func (i pathInfo) isFile() bool { return i.resolved != "" && !i.isDir }

// inspect follows a path in the calling thread's view, as the task's user.
func (s *Sandbox) inspect(path string) (pathInfo, error) {
	info := pathInfo{path: path}
	var st unix.Stat_t
	err := s.asUser(func() error {
		// Links are followed by their text: the kernel would follow /proc/self/root
		// into the view of the shim's main thread, which is the host's.
		resolved, err := filepath.EvalSymlinks(path)
		if err == nil {
			info.resolved, err = resolved, unix.Stat(resolved, &st)
		}
		return err
	})
	failed, fromSystem := errors.AsType[*fs.PathError](err)
	_, isErrno := errors.AsType[unix.Errno](err)
	switch {
	case err == nil:
		info.isDir = st.Mode&unix.S_IFMT == unix.S_IFDIR
		if !mayExecute(s.config.User, &st) {
			info.blocker = info.resolved
		}
		return info, nil
	case fromSystem && errors.Is(err, unix.EACCES):
		if s.isUnclaimedVolume(filepath.Dir(failed.Path)) {
			return pathInfo{path: path}, nil // it is empty, and about to be opened
		}
		return pathInfo{path: path, blocker: filepath.Dir(failed.Path)}, nil
	case isBadPath(err), !isErrno: // EvalSymlinks has no errno for a loop
		return pathInfo{path: path}, nil
	default:
		return pathInfo{}, fmt.Errorf("look up %q: %w", path, err)
	}
}

// asUser calls f with the task's user's access to files. The system calls are
// the raw ones, which change the calling thread alone.
func (s *Sandbox) asUser(f func() error) error {
	if !s.privileged {
		return f()
	}
	own, err := unix.Getgroups()
	if err != nil {
		return err
	}
	user := s.config.User
	groups := make([]int, len(user.Groups))
	for i, group := range user.Groups {
		groups[i] = int(group)
	}
	if err = errors.Join(unix.Setgroups(groups), unix.Setfsgid(int(user.GID)), unix.Setfsuid(int(user.UID))); err == nil {
		err = f()
	}
	if back := errors.Join(unix.Setfsuid(os.Geteuid()), unix.Setfsgid(os.Getegid()), unix.Setgroups(own)); back != nil {
		return back
	}
	return err
}

// resolve checks a command's directory, and finds its program.
func (s *Sandbox) resolve(cmd Command) (pathInfo, error) {
	s.config.step("open work_dir %q", cmd.Dir)
	dir, err := s.inspect(cmd.Dir)
	if err != nil {
		return pathInfo{}, err
	}
	if !dir.isDir {
		return pathInfo{}, s.explainDir(dir)
	}
	s.config.step("find program %q", cmd.Argv[0])
	return s.lookUp(cmd)
}

// lookUp finds a command's program in raw_exec's order. It skips files on
// PATH that the task could not run, unless there is no other, so that the start
// can say what is wrong with it.
func (s *Sandbox) lookUp(cmd Command) (pathInfo, error) {
	name := cmd.Argv[0]
	own := []string{name}
	if !filepath.IsAbs(name) {
		own = []string{filepath.Join(s.dir, "local", name), filepath.Join(s.dir, name)}
		if strings.Contains(name, "/") {
			own = append(own, filepath.Join(cmd.Dir, name))
		}
	}
	var blocked pathInfo
	for _, path := range own {
		info, err := s.inspect(path)
		if err != nil || info.isFile() {
			return info, err
		}
		if blocked.blocker == "" && info.resolved == "" {
			blocked = info
		}
	}
	switch {
	case !strings.Contains(name, "/"):
		return s.searchPath(name, pathVariable(cmd.Env))
	case blocked.blocker != "":
		return pathInfo{}, s.blocked("program", blocked)
	default:
		return pathInfo{}, s.explainMissing(name)
	}
}

func (s *Sandbox) searchPath(name, dirs string) (pathInfo, error) {
	var blocked pathInfo
	var lookupErr error
	for _, dir := range filepath.SplitList(dirs) {
		if !filepath.IsAbs(dir) {
			continue
		}
		switch info, err := s.inspect(filepath.Join(dir, name)); {
		case err != nil:
			lookupErr = err
		case !info.isFile():
		case info.blocker == "" && !isClosed(info.resolved):
			return info, nil
		case !blocked.isFile():
			blocked = info
		}
	}
	if lookupErr == nil && !blocked.isFile() {
		lookupErr = s.explainMissing(name)
	}
	return blocked, lookupErr
}

func pathVariable(env []string) string {
	for _, variable := range env {
		if value, ok := strings.CutPrefix(variable, "PATH="); ok {
			return value
		}
	}
	return defaultPath
}

// isClosed reports whether Landlock keeps the calling thread from a regular file.
func isClosed(path string) bool {
	_, err := readStart(path)
	return errors.Is(err, unix.EACCES)
}

// readStart returns the first bytes of a regular file, and opens nothing else.
func readStart(path string) ([]byte, error) {
	var fds taskfs.PathFDs
	defer fds.Close()
	file, err := fds.Open(path, 0)
	if err != nil || file.Stat.Mode&unix.S_IFMT != unix.S_IFREG {
		return nil, err
	}
	f, err := os.Open(file.ProcPath())
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return io.ReadAll(io.LimitReader(f, 256))
}

// within reports whether path is dir or lies beneath it, and by what relative path.
func within(dir, path string) (string, bool) {
	relative, err := filepath.Rel(dir, path)
	return relative, err == nil && filepath.IsLocal(relative)
}

// withinAny is within for the first of dirs that holds path.
func withinAny(dirs []string, path string) (string, bool) {
	for _, dir := range dirs {
		if relative, ok := within(dir, path); ok {
			return relative, true
		}
	}
	return "", false
}

// isBadPath reports whether an error says that a path leads nowhere, as opposed
// to the kernel or a file system failing to follow it.
func isBadPath(err error) bool {
	return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP) || errors.Is(err, unix.ENAMETOOLONG)
}

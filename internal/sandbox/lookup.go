package sandbox

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

const defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// lookUp finds a command's program in the calling thread's view, in raw_exec's
// order. It passes over files on PATH that the task could not run, unless there
// is no other, so that the start can say what is wrong with it.
func (s *Sandbox) lookUp(cmd Command) string {
	name := cmd.Argv[0]
	own := []string{name}
	if !filepath.IsAbs(name) {
		own = []string{filepath.Join(s.dir, "local", name), filepath.Join(s.dir, name)}
		if strings.Contains(name, "/") {
			own = append(own, filepath.Join(cmd.Dir, name))
		}
	}
	for _, path := range own {
		if isFile(path) {
			return path
		}
	}
	if strings.Contains(name, "/") {
		return ""
	}
	var blocked string
	for _, dir := range filepath.SplitList(searchPath(cmd.Env)) {
		path := filepath.Join(dir, name)
		switch {
		case !filepath.IsAbs(dir) || !isFile(path):
		case s.barredAt(path) == "" && !isClosed(path):
			return path
		case blocked == "":
			blocked = path
		}
	}
	return blocked
}

func searchPath(env []string) string {
	for _, variable := range env {
		if value, ok := strings.CutPrefix(variable, "PATH="); ok {
			return value
		}
	}
	return defaultPath
}

func isFile(path string) bool {
	info, err := os.Stat(path)
	return err == nil && !info.IsDir()
}

// isClosed reports whether Landlock keeps the calling thread from a regular file.
func isClosed(path string) bool {
	_, err := readStart(path)
	return errors.Is(err, unix.EACCES)
}

// readStart returns the first bytes of a regular file, and opens nothing else.
func readStart(path string) ([]byte, error) {
	var held places
	defer held.close()
	file, err := held.open(path, 0)
	if err != nil || file.stat.Mode&unix.S_IFMT != unix.S_IFREG {
		return nil, err
	}
	f, err := os.Open(file.handle())
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return io.ReadAll(io.LimitReader(f, 256))
}

// barredAt returns the outermost part of path whose mode stops the task's user.
func (s *Sandbox) barredAt(path string) (barrier string) {
	if resolved, err := filepath.EvalSymlinks(path); err == nil {
		path = resolved
	}
	for ; path != filepath.Dir(path); path = filepath.Dir(path) {
		var st unix.Stat_t
		if unix.Stat(path, &st) == nil && !s.config.User.mayExecute(&st) {
			barrier = path
		}
	}
	return barrier
}

// explainMissing runs outside the sandbox, where a covered program can be seen.
func (s *Sandbox) explainMissing(cmd Command) error {
	name := cmd.Argv[0]
	if path := s.lookUp(cmd); path != "" {
		if barrier := s.barredAt(path); barrier != "" && !s.config.Landlock {
			return s.barred("program", path, barrier)
		}
		return closed("program", "rx", path)
	}
	if strings.Contains(name, "/") {
		return fmt.Errorf("program %q not found: correct command, or install the program on this node", name)
	}
	return fmt.Errorf("program %q not found in the task's directory or on PATH: correct command, or install the program on this node", name)
}

// explainFailure turns the bare errno of a failed start into its cause and fix.
func (s *Sandbox) explainFailure(cmd Command, path string, cause error) error {
	onHost, _ := os.Stat(cmd.Dir)
	var err error
	s.do(func() {
		if err = s.explainDir(cmd.Dir, onHost != nil && onHost.IsDir()); err == nil {
			err = s.explainProgram("program", path, cause)
		}
	})
	return err
}

func (s *Sandbox) explainDir(dir string, onHost bool) error {
	if info, err := os.Stat(dir); err != nil || !info.IsDir() {
		if onHost && s.config.Landlock {
			return closed("work_dir", "r", dir)
		}
		return fmt.Errorf("work_dir %q is not a directory: create it, or correct work_dir", dir)
	}
	if barrier := s.barredAt(dir); barrier != "" {
		return s.barred("work_dir", dir, barrier)
	}
	return nil
}

func (s *Sandbox) explainProgram(what, path string, cause error) error {
	start, _ := readStart(path)
	var interpreter string
	if script, ok := bytes.CutPrefix(start, []byte("#!")); ok && what == "program" {
		line, _, _ := strings.Cut(string(script), "\n")
		interpreter, _, _ = strings.Cut(strings.TrimLeft(line, " \t"), " ")
	}
	errno, _ := cause.(syscall.Errno) //nolint:errorlint // a wrapped one is not from exec
	switch errno {
	case unix.EACCES:
		if barrier := s.barredAt(path); barrier != "" {
			return s.barred(what, path, barrier)
		}
		if isFile(interpreter) && (isClosed(interpreter) || s.barredAt(interpreter) != "") {
			return s.explainProgram("interpreter", interpreter, cause)
		}
		if mountFlags(path)&unix.MS_NOEXEC != 0 && (!s.config.Landlock || strings.HasPrefix(path, s.dir+"/")) {
			return fmt.Errorf("%s %q is on a file system mounted noexec, as secrets/ is: put it in local/", what, path)
		}
		if s.config.Landlock {
			return closed(what, "rx", path)
		}
	case unix.ENOENT:
		if strings.HasSuffix(interpreter, "\r") {
			return fmt.Errorf("script %q has Windows line endings: save it with Unix ones", path)
		}
		// The interpreter's name stays out: the task's user may not be allowed to read the file.
		return fmt.Errorf("program %q needs an interpreter or loader that is missing: install it, or unveil it if it lies under /tmp", path)
	case unix.ENOEXEC:
		return fmt.Errorf("program %q is not built for this node, or is a script without a #! line", path)
	case unix.E2BIG:
		return fmt.Errorf("the arguments and environment of %q are too long for the kernel: pass large values in a file", path)
	case unix.EINVAL:
		return fmt.Errorf("an argument or variable of %q holds a NUL byte", path)
	}
	return fmt.Errorf("start %q: %w", path, cause)
}

func (s *Sandbox) barred(what, path, barrier string) error {
	return fmt.Errorf("user %q may not use %s %q: give %s execute permission for that user, or set the task's user to another from allow_users",
		s.config.User.Name, what, path, barrier)
}

func closed(what, rights, path string) error {
	dir := path
	if resolved, err := filepath.EvalSymlinks(path); err == nil && what != "work_dir" {
		dir = filepath.Dir(resolved)
	}
	return fmt.Errorf("the sandbox blocks %s %q: add %q to the plugin's unveil_paths, or to the task's unveil where unveil_by_task is set",
		what, path, rights+":"+dir)
}

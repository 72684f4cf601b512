package sandbox

import (
	"bytes"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

// explainMissing gives the same advice whether or not the host has the program.
func (s *Sandbox) explainMissing(name string) error {
	const fix = "correct command, or install the program on this node"
	switch {
	case !strings.Contains(name, "/"):
		return errfix.JobErrorf("program %q not found in the task's directory or on PATH: %s", name, fix)
	case s.mayBeHidden(name):
		return errfix.JobErrorf("program %q not found: %s. If it is there, the sandbox hides it: %s", name, fix, unveilFix("rx", filepath.Dir(name)))
	default:
		return errfix.JobErrorf("program %q not found: %s", name, fix)
	}
}

func (s *Sandbox) explainDir(dir pathInfo) error {
	const fix = "create it, or correct work_dir"
	switch {
	case dir.blocker != "" && !dir.isFile():
		return s.blocked("work_dir", dir)
	case !dir.isFile() && s.mayBeHidden(dir.path):
		return errfix.JobErrorf("work_dir %q is not a directory: %s. If it is there, the sandbox hides it: %s", dir.path, fix, unveilFix("r", dir.path))
	default:
		return errfix.JobErrorf("work_dir %q is not a directory: %s", dir.path, fix)
	}
}

// mayBeHidden reports whether a path, by its text alone, lies outside all that
// the task is given.
func (s *Sandbox) mayBeHidden(path string) bool {
	c := s.config
	if !c.Landlock || !filepath.IsAbs(path) {
		return false
	}
	given := slices.AppendSeq([]string{s.dir, c.AllocDir}, maps.Keys(systemPaths()))
	for _, u := range c.Unveil {
		given = append(given, u.Path)
	}
	for _, v := range c.Volumes {
		given = append(given, v.Destination)
	}
	_, isGiven := withinAny(given, path)
	return !isGiven
}

// explainFailure turns the bare errno of a failed start into its cause and fix.
func (s *Sandbox) explainFailure(cmd Command, program pathInfo, cause error) error {
	path := program.path
	errno, _ := cause.(syscall.Errno) //nolint:errorlint // a wrapped one is not from exec
	switch errno {
	case unix.EACCES:
		if dir, err := s.inspect(cmd.Dir); err == nil && dir.blocker != "" {
			return s.blocked("work_dir", dir)
		}
		if err := s.explainDenied("program", program); err != nil {
			return err
		}
		return errfix.JobErrorf("start %q: %w", path, cause)
	case unix.ENOENT, unix.ENOTDIR, unix.ELOOP:
		if strings.HasSuffix(s.interpreterOf(program), "\r") {
			return errfix.JobErrorf("script %q has Windows line endings: save it with Unix ones", path)
		}
		return errfix.JobErrorf("program %q needs an interpreter or loader that is missing: install it, or unveil it if the sandbox hides it", path)
	case unix.ENOEXEC, unix.ELIBBAD:
		return errfix.JobErrorf("program %q is not built for this node, or is a script without a #! line", path)
	case unix.E2BIG:
		return errfix.JobErrorf("the arguments and environment of %q are too long for the kernel: pass large values in a file", path)
	case unix.EAGAIN:
		return errfix.With(fmt.Errorf("start %q: %w", path, cause), "the task has reached its pids_limit, or the node has no processes left")
	default:
		return fmt.Errorf("start %q: %w", path, cause)
	}
}

// explainDenied says why the task may not run a file, or returns nil if it cannot tell.
func (s *Sandbox) explainDenied(what string, file pathInfo) error {
	if now, err := s.inspect(file.path); err == nil {
		file = now // its mode may have been changed since the lookup
	}
	if file.blocker != "" {
		return s.blocked(what, file)
	}
	if name := s.interpreterOf(file); what == "program" && filepath.IsAbs(name) {
		interpreter, err := s.inspect(name)
		if err == nil && (interpreter.blocker != "" || interpreter.isFile() && isClosed(interpreter.resolved)) {
			return s.explainDenied("interpreter", interpreter)
		}
	}
	switch {
	case mountFlags(file.resolved)&unix.MS_NOEXEC != 0 && (!s.config.Landlock || holdsAny(s.dir, []string{file.path}) || holdsAny(s.config.AllocDir, []string{file.path})):
		return errfix.JobErrorf("%s %q is on a file system mounted noexec, as secrets/ is: put it in local/", what, file.path)
	case s.config.Landlock:
		return errfix.JobErrorf("the sandbox blocks %s %q: %s", what, file.path, unveilFix("rx", filepath.Dir(file.resolved)))
	default:
		return nil
	}
}

// interpreterOf returns the program in a script's #! line, if the task can read that.
func (s *Sandbox) interpreterOf(file pathInfo) string {
	var start []byte
	_ = s.asUser(func() (err error) { // a file that it cannot read names none
		start, err = readStart(file.resolved)
		return err
	})
	script, ok := bytes.CutPrefix(start, []byte("#!"))
	if !ok {
		return ""
	}
	line, _, _ := strings.Cut(string(script), "\n")
	interpreter, _, _ := strings.Cut(strings.TrimLeft(line, " \t"), " ")
	return interpreter
}

func (s *Sandbox) blocked(what string, info pathInfo) error {
	return errfix.JobErrorf("user %q may not use %s %q: give %s execute permission for that user, or set the task's user to another from allow_users",
		s.config.User.Name, what, info.path, info.blocker)
}

func unveilFix(rights, dir string) string {
	return fmt.Sprintf("add %q to the plugin's unveil_paths, or to the unveil of an allow rule for this job", rights+":"+dir)
}

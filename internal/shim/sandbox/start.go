package sandbox

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/rlimit"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/account"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

// Command is a program to start in the sandbox.
type Command struct {
	// Argv[0] is looked up in the task's local/, in its directory, then on PATH.
	Argv []string
	Env  []string
	// Dir is absolute, or relative to the task's directory.
	Dir string
	// Files are the standard input, output and error.
	Files [3]*os.File
	// Terminal makes the standard input the controlling terminal.
	Terminal bool
	// MakeExecutable allows a program among the task's own files to lack the
	// mode for it, as artifacts and templates often do.
	MakeExecutable bool
	// LookupTimeout bounds the search for the program and Dir, either of which
	// may be on a file system that hangs. Zero means no bound.
	LookupTimeout time.Duration
}

// Start starts a command as the leader of a new session. The caller reaps it.
func (s *Sandbox) Start(cmd Command) (pid int, err error) {
	if len(cmd.Argv) == 0 || cmd.Argv[0] == "" {
		return 0, errfix.JobErrorf("no command to run")
	}
	hasNUL := func(text string) bool { return strings.ContainsRune(text, 0) }
	if slices.ContainsFunc(slices.Concat(cmd.Argv, cmd.Env, []string{cmd.Dir}), hasNUL) {
		return 0, errfix.JobErrorf("an argument or variable of %q holds a NUL byte", cmd.Argv[0])
	}
	if !filepath.IsAbs(cmd.Dir) {
		// By its real path, as under raw_exec: only there does ../alloc lead anywhere.
		cmd.Dir = filepath.Join(s.config.AllocDir, s.config.Task, cmd.Dir)
	}
	program, err := s.resolveInTime(cmd)
	if err != nil {
		return 0, err
	}
	s.do(func() {
		s.config.step("start program %q", program.path)
		if err = s.claimVolumes(); err != nil {
			return
		}
		if cmd.MakeExecutable {
			s.makeExecutable(program.path)
		}
		attr := s.attributes(cmd)
		fork := func() (int, error) { return s.entry.ForkExec(program.path, cmd.Argv, attr) }
		if pid, err = rlimit.Start(s.config.Ulimits, attr.Sys, fork); err != nil {
			err = s.explainFailure(cmd, program, err)
		}
	})
	return pid, err
}

// resolveInTime can abandon the lookup, because that changes nothing.
func (s *Sandbox) resolveInTime(cmd Command) (pathInfo, error) {
	timeout := after(cmd.LookupTimeout)
	var program pathInfo
	var err error
	done, busy := s.offer(func() {
		defer blockChildSignal()()
		program, err = s.resolve(cmd)
	}, timeout)
	if busy != nil {
		return pathInfo{}, busy
	}
	select {
	case <-done:
		return program, err
	case <-timeout:
		return pathInfo{}, errfix.With(fmt.Errorf("the lookup of program %q timed out after %s", cmd.Argv[0], cmd.LookupTimeout), hungFix)
	}
}

// blockChildSignal makes the kernel give SIGCHLD to another thread. It prefers
// the one that forked the child, even while that waits for a hung mount.
func blockChildSignal() (unblock func()) {
	var child, before unix.Sigset_t
	child.Val[0] = 1 << (unix.SIGCHLD - 1)
	_ = unix.PthreadSigmask(unix.SIG_BLOCK, &child, &before) // fails only for bad arguments
	return func() { _ = unix.PthreadSigmask(unix.SIG_SETMASK, &before, nil) }
}

const hungFix = "check the node for a hung mount"

// offer hands f to the sandbox's thread, unless an abandoned lookup still holds that.
func (s *Sandbox) offer(f func(), timeout <-chan time.Time) (<-chan struct{}, error) {
	done := make(chan struct{})
	select {
	case s.work <- func() { defer close(done); f() }:
		return done, nil
	case <-timeout:
		return nil, errfix.With(errors.New("the lookup of an earlier command has not returned"), hungFix)
	}
}

// after is time.After, with zero for never.
func after(d time.Duration) <-chan time.Time {
	if d <= 0 {
		return nil
	}
	return time.After(d)
}

func (s *Sandbox) attributes(cmd Command) *syscall.ProcAttr {
	sys := &syscall.SysProcAttr{
		Setsid:  true,
		Setctty: cmd.Terminal,
		// Without its supervisor nobody could stop the task or learn its result.
		Pdeathsig: syscall.SIGKILL,
	}
	if user := s.config.User; s.privileged {
		sys.Credential = &syscall.Credential{Uid: user.UID, Gid: user.GID, Groups: user.Groups}
	}
	if s.config.LowPorts {
		sys.AmbientCaps = []uintptr{unix.CAP_NET_BIND_SERVICE}
	}
	files := []uintptr{cmd.Files[0].Fd(), cmd.Files[1].Fd(), cmd.Files[2].Fd()}
	return &syscall.ProcAttr{Dir: cmd.Dir, Env: cmd.Env, Files: files, Sys: sys}
}

// makeExecutable changes only a regular file that has no name outside the
// task's directories, and is not on a volume. If it changes nothing, the start reports why.
func (s *Sandbox) makeExecutable(path string) {
	var fds taskfs.PathFDs
	defer fds.Close()
	for _, own := range []string{s.dir, filepath.Join(s.config.AllocDir, s.config.Task), filepath.Join(s.config.AllocDir, "alloc")} {
		relative, ok := within(own, path)
		if !ok {
			continue
		}
		dir, err := fds.Open(own, unix.O_NOFOLLOW|unix.O_DIRECTORY)
		if err != nil {
			return
		}
		file, err := fds.OpenBeneath(dir, relative)
		if slices.ContainsFunc(fds, s.isVolumeTop) { // fds has each step of the path
			return
		}
		if err == nil && file.Stat.Mode&unix.S_IFMT == unix.S_IFREG && file.Stat.Nlink == 1 && !mayExecute(s.config.User, &file.Stat) {
			_ = unix.Chmod(file.ProcPath(), file.Stat.Mode&0o777|0o555)
		}
		return
	}
}

// mayExecute reports whether a file's mode lets the user run it, or search it.
func mayExecute(u account.User, st *unix.Stat_t) bool { return permits(u, st, unix.X_OK) }

// permits reports whether a file's mode gives the user a right, such as unix.W_OK.
func permits(u account.User, st *unix.Stat_t, right uint32) bool {
	switch {
	case st.Uid == u.UID:
		return st.Mode&(right<<6) != 0
	case st.Gid == u.GID || slices.Contains(u.Groups, st.Gid):
		return st.Mode&(right<<3) != 0
	default:
		return st.Mode&right != 0
	}
}

// OpenTerminal returns both ends of a new terminal that belongs to the task's user.
// It waits no longer than timeout for an earlier lookup to return.
func (s *Sandbox) OpenTerminal(timeout time.Duration) (master, slave *os.File, err error) {
	if s.privileged {
		// The task's view may have terminals of its own.
		done, busy := s.offer(func() { master, slave, err = pty.Open() }, after(timeout))
		if busy != nil {
			return nil, nil, busy
		}
		<-done
	} else {
		master, slave, err = pty.Open()
	}
	if err != nil {
		return nil, nil, fmt.Errorf("open a terminal: %w", err)
	}
	if err := s.ChownToTask(slave); err != nil {
		return nil, nil, errors.Join(err, master.Close(), slave.Close())
	}
	return master, slave, nil
}

// ChownToTask makes a pipe or terminal the task's own, so that it can reopen it as
// /dev/stdin, /dev/stdout or /dev/stderr.
func (s *Sandbox) ChownToTask(f *os.File) error {
	if !s.privileged {
		return nil
	}
	return f.Chown(int(s.config.User.UID), int(s.config.User.GID))
}

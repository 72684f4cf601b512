package sandbox

import (
	"fmt"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
)

// self is this build, even after an upgrade has replaced the file.
const self = "/proc/self/exe"

// Proxy is the sandbox of a task's proxy. It shares the task's network namespace and
// cgroups, and opens no file but this binary and the system's libraries.
type Proxy struct{ thread *Sandbox }

// NewProxy builds the sandbox, which lasts as long as this process. It uses Landlock
// wherever the kernel has it, since the proxy needs nothing that a job could unveil.
func NewProxy(c Config) (*Proxy, error) {
	s, err := newUnconfined(c)
	if err != nil {
		return nil, err
	}
	p := &Proxy{s}
	if s.do(func() { err = p.confineThread() }); err != nil {
		s.discard()
		return nil, err
	}
	return p, nil
}

// SwitchesUser reports whether the process starts as root, and must become the task's
// user itself. That user may have no right to execute this binary.
func (p *Proxy) SwitchesUser() bool { return p.thread.privileged && p.thread.config.User.UID != 0 }

func (p *Proxy) confineThread() error {
	if err := p.thread.joinNetwork(); err != nil {
		return err
	}
	var keep []uintptr
	if p.SwitchesUser() {
		keep = []uintptr{unix.CAP_SETUID, unix.CAP_SETGID}
	}
	if err := dropPrivileges(p.thread.privileged, keep...); err != nil || LandlockABI() == 0 {
		return err
	}
	var fds taskfs.PathFDs
	defer fds.Close()
	var rules []rule
	// A build with cgo needs all but the first.
	for _, path := range []string{self, "/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache"} {
		if file, err := fds.Open(path, 0); err == nil {
			rules = append(rules, rule{file, accessExecute})
		} else if path == self {
			return err
		}
	}
	if err := restrict(rules); err != nil {
		return fmt.Errorf("apply Landlock: %w", err)
	}
	return nil
}

// InNetwork runs work in the task's network namespace.
func (p *Proxy) InNetwork(work func()) { p.thread.do(work) }

// Start starts this binary as the leader of a new session. The caller reaps it.
func (p *Proxy) Start(argv, env []string, files []uintptr) (pid int, err error) {
	attr := &syscall.ProcAttr{Dir: "/", Env: env, Files: files, Sys: &syscall.SysProcAttr{Setsid: true}}
	// One transparent huge page would be an eighth of a small proxy's memory, and Go's own
	// setting comes too late for some. The child inherits this, and the task's program must not.
	if off, err := unix.PrctlRetInt(unix.PR_GET_THP_DISABLE, 0, 0, 0, 0); err == nil && off == 0 && unix.Prctl(unix.PR_SET_THP_DISABLE, 1, 0, 0, 0) == nil {
		defer unix.Prctl(unix.PR_SET_THP_DISABLE, 0, 0, 0, 0) //nolint:errcheck // it has just worked
	}
	p.thread.do(func() { pid, err = p.thread.entry.ForkExec(self, argv, attr) })
	return pid, err
}

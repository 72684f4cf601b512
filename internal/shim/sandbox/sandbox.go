// Package sandbox confines the processes of one task.
//
// Namespaces, Landlock, no_new_privs and the capability bounding set all belong
// to a thread, and a child inherits them from the thread that forks it. So a
// Sandbox is one confined thread that starts the task's process, its scripts
// and its exec sessions alike. No helper program runs in between, and the
// caller's other threads stay as they were.
package sandbox

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/cgroup"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/rlimit"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/volume"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/account"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/netns"
)

// Config says what a task may reach.
type Config struct {
	// AllocDir holds the task's directory, named Task, and the shared "alloc".
	AllocDir string
	Task     string
	// MountDir is where the task's variables say that Nomad has mounted its
	// directory. A job can forge those, so it is only a hint.
	MountDir string
	// MountPoints must have every place where the host has mounted either directory.
	MountPoints []string
	User        account.User
	// DynamicUser marks a user that only this allocation has.
	DynamicUser bool
	// AccountDir takes the files that give the user an account, if it has none.
	AccountDir string
	// LowPorts leaves the task CAP_NET_BIND_SERVICE.
	LowPorts bool

	// NetworkNamespace is a path, empty for the host's network.
	NetworkNamespace string
	// ResolvConf is a file to show as /etc/resolv.conf, if any.
	ResolvConf string

	// Landlock closes the file system, but for the task's own directories, the
	// system's and Unveil. Hide then names more files and directories to keep
	// from the task where they lie within those.
	Landlock bool
	Unveil   []Unveil
	Hide     []string

	Volumes []volume.Mount
	// MayRunAs lists the users that the job could name, for volume.Mapping.
	MayRunAs []string

	Cgroup  cgroup.Group
	Ulimits []rlimit.Limit

	// Progress, if set, is told of each step that a file system could hold up.
	Progress func(step string) `json:"-"`
}

func (c Config) step(format string, args ...any) {
	if c.Progress != nil {
		c.Progress(fmt.Sprintf(format, args...))
	}
}

// umask is the task's. A dynamic user has a group to itself, and shares another only
// in alloc/, so what it makes can be left open to its group.
func (c Config) umask() int {
	if c.DynamicUser {
		return 0o002
	}
	return 0o022
}

// Sandbox starts confined processes. They are killed if the caller dies.
type Sandbox struct {
	config Config
	// privileged callers can switch user and make namespaces.
	privileged bool
	dir        string
	entry      *cgroup.Entry
	work       chan func()
	// volumes are held until the first process starts.
	volumes []*volume.Volume
	// volumeTops outlast them, for IsSame alone.
	volumeTops []taskfs.PathFD
}

// New builds the sandbox, which lasts as long as this process. The task can
// reopen the given log pipes, as programs that log to /dev/stdout do.
func New(c Config, logs ...*os.File) (*Sandbox, error) {
	if err := rlimit.Check(c.Ulimits); err != nil {
		return nil, err
	}
	s, err := newUnconfined(c)
	if err != nil {
		return nil, err
	}
	if err = s.openVolumes(); err == nil {
		s.do(func() { err = s.confineThread(logs) })
	}
	if err != nil {
		s.discard()
		return nil, err
	}
	return s, nil
}

// newUnconfined starts a sandbox's thread, which the caller must then confine.
func newUnconfined(c Config) (*Sandbox, error) {
	s := &Sandbox{config: c, privileged: os.Geteuid() == 0, work: make(chan func())}
	err := s.checkNode()
	if err != nil {
		return nil, err
	}
	if s.entry, err = c.Cgroup.Open(); err != nil {
		return nil, err
	}
	go s.serve()
	return s, nil
}

func (s *Sandbox) discard() {
	close(s.work)
	s.closeVolumes()
	s.entry.Close()
}

// Dir is the task's directory, by the path that Nomad gives the task.
func (s *Sandbox) Dir() string { return s.dir }

func (s *Sandbox) checkNode() error {
	c := s.config
	switch {
	case c.Landlock && LandlockABI() == 0:
		return errors.New(`this kernel has no Landlock: use Linux 5.13 or later with landlock in its lsm= list, or set sandbox = "none" in the plugin's configuration`)
	case s.privileged:
		return nil
	case int(c.User.UID) != os.Geteuid():
		return errfix.JobErrorf("running a task as user %q needs a Nomad client that runs as root", c.User.Name)
	case c.NetworkNamespace != "":
		return errfix.JobErrorf("bridge networking needs a Nomad client that runs as root")
	case c.ResolvConf != "":
		return errfix.JobErrorf("a dns block needs a Nomad client that runs as root")
	case len(c.Volumes) > 0:
		return errfix.JobErrorf("volume_mount needs a Nomad client that runs as root, since no other can mount; open the path with unveil instead")
	default:
		return nil
	}
}

// serve runs work on a thread that no other goroutine will ever use.
func (s *Sandbox) serve() {
	runtime.LockOSThread()
	if unix.Gettid() == os.Getpid() {
		// The main thread stands for the whole process in /proc and in cgroups.
		// Hold it until the work has found another.
		defer runtime.UnlockOSThread()
		go s.serve()
		s.do(func() {})
		return
	}
	for f := range s.work {
		f()
	}
}

func (s *Sandbox) do(f func()) {
	done, _ := s.offer(f, nil) // it fails only by timing out
	<-done
}

func (s *Sandbox) confineThread(logs []*os.File) error {
	c := s.config
	s.dir = filepath.Join(c.AllocDir, c.Task)
	if err := s.joinNetwork(); err != nil {
		return err
	}
	if s.privileged {
		if err := unshareMounts(); err != nil {
			return fmt.Errorf("make the task's mount namespace (the client needs CAP_SYS_ADMIN): %w", err)
		}
	}
	var fds taskfs.PathFDs
	defer fds.Close()
	p, err := planAccess(c, &fds)
	if err != nil {
		return err
	}
	c.step("build the task's view of the file system")
	if s.privileged {
		if s.dir, err = s.buildView(p, &fds); err != nil {
			return fmt.Errorf("build the task's view of the file system: %w", err)
		}
		for _, log := range logs {
			if err := s.sharePipe(log); err != nil {
				return fmt.Errorf("open the log pipe to the task's user: %w", err)
			}
		}
	}
	var rules []rule
	if c.Landlock {
		rules = p.rules(s.privileged, logs, &fds)
	}
	if rules, err = s.attachVolumes(p, rules, &fds); err != nil {
		return err
	}
	unix.Umask(c.umask())
	var keep []uintptr
	if c.LowPorts {
		keep = []uintptr{unix.CAP_NET_BIND_SERVICE}
	}
	if err := dropPrivileges(s.privileged, keep...); err != nil {
		return err
	}
	if c.Landlock {
		if err := restrict(rules); err != nil {
			return fmt.Errorf("apply Landlock: %w", err)
		}
	}
	return nil
}

func (s *Sandbox) joinNetwork() error {
	if path := s.config.NetworkNamespace; path != "" {
		return netns.Join(path)
	}
	return nil
}

// sharePipe lets the task reopen a log pipe for writing. It goes by group, so
// that the task can neither read the pipe nor change its mode.
func (s *Sandbox) sharePipe(f *os.File) error {
	var st unix.Stat_t
	if err := unix.Fstat(int(f.Fd()), &st); err != nil {
		return err
	}
	if st.Mode&unix.S_IFMT != unix.S_IFIFO || st.Nlink != 1 {
		return nil
	}
	return errors.Join(f.Chown(-1, int(s.config.User.GID)), f.Chmod(0o620))
}

// Unveil opens one path in the sandbox. Task handles hold it as JSON, so the tags are a
// stored format.
type Unveil struct {
	Path    string `json:"path"`
	Read    bool   `json:"read,omitempty"`
	Write   bool   `json:"write,omitempty"`
	Execute bool   `json:"execute,omitempty"`
	Create  bool   `json:"create,omitempty"`
}

// Holds reports whether path is the entry's own, or lies beneath it.
func (u Unveil) Holds(path string) bool {
	_, ok := within(u.Path, path)
	return ok
}

// String returns the entry as a job or the plugin block writes it.
func (u Unveil) String() string {
	var modes []byte
	for i, granted := range []bool{u.Read, u.Write, u.Execute, u.Create} {
		if granted {
			modes = append(modes, "rwxc"[i])
		}
	}
	return string(modes) + ":" + u.Path
}

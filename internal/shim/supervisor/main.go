// Package supervisor is the shim's own process. It holds the log pipes, is the
// parent or subreaper of everything that the task starts, and ends with the task,
// leaving the result in its directory.
package supervisor

import (
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"math"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/proc"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/protocol"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/sandbox"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/jsonsock"
)

// lookupTimeout keeps a command on a hung mount from holding up the supervision
// of a running task. It ends before the plugin gives up.
const lookupTimeout = proc.Timeout / 2

// IsShim reports whether a process with these arguments should call Main.
func IsShim(args []string) bool { return len(args) == 3 && args[1] == protocol.Argument }

// Main is the shim. It returns when its task has ended.
func Main() int {
	c, err := jsonsock.FromFile(os.NewFile(protocol.LaunchFD, "launch"), protocol.MaxMessage)
	if err != nil {
		fmt.Fprintln(os.Stderr, "the plugin starts a shim for each task; it is not a command")
		return 2
	}
	s := newSupervisor() // while the plugin waits for Consul
	var l protocol.Launch
	if c.Receive(&l) != nil {
		return 1 // the plugin died first, so nobody wants this task
	}
	if files := c.TakeFiles(); l.Proxy != nil && len(files) == 1 {
		l.Proxy.Snapshot = files[0]
	}
	// This fails once the start is over, when nobody asks any more.
	l.Progress = func(step string) { _ = c.Send(protocol.LaunchReport{Step: step}) }
	var report protocol.LaunchReport
	err = s.prepare(l)
	if err == nil && s.hasProgram() {
		notices := s.sandbox.Notices()
		if err = s.startTask(); err == nil {
			report.Notices = notices
		}
	}
	report.Reply = protocol.ReplyFor(err)
	// If the plugin has died by now, the next one finds us by our directory.
	_ = c.Send(report)
	_ = c.Close()
	if err != nil {
		return 1
	}
	s.command.LookupTimeout = lookupTimeout
	s.run()
	return 0
}

func newSupervisor() *supervisor {
	s := &supervisor{
		token:      rand.Text(),
		childEnded: make(chan os.Signal, 1), republish: make(chan os.Signal, 1),
		calls: make(chan call), hangUps: make(chan *jsonsock.Conn), sessions: map[int]session{},
	}
	signal.Notify(s.childEnded, unix.SIGCHLD)
	signal.Notify(s.republish, protocol.SignalRepublish)
	// At shutdown these go to every process, and we should outlive the task to
	// record its result. Caught rather than ignored, or the task would ignore them too.
	signal.Notify(make(chan os.Signal, 1), unix.SIGHUP, unix.SIGINT, unix.SIGTERM, unix.SIGQUIT, unix.SIGPIPE)
	stopIgnoringSignals()
	return s
}

func (s *supervisor) prepare(l protocol.Launch) error {
	s.dir, s.ref = l.Dir, l.Ref
	if err := becomeSupervisor(); err != nil {
		return err
	}
	l.Progress("open the task's log pipes")
	if err := openLogs(l.StdoutPath, l.StderrPath); err != nil {
		return err
	}
	l.Progress("write to state_dir")
	if err := s.publish(); err != nil {
		return fmt.Errorf("prepare the shim's directory in state_dir: %w", err)
	}
	var err error
	if l.Proxy != nil {
		l.Progress("start the proxy")
		if s.proxy, err = startProxy(l); err != nil || l.Command == "" {
			return err
		}
	}
	if s.sandbox, err = sandbox.New(l.Config, os.Stdout, os.Stderr); err != nil {
		return err
	}
	l.Progress("find the user's home directory")
	s.command = sandbox.Command{
		Argv: append([]string{l.Command}, l.Args...), Env: environment(l, s.sandbox.Dir()), Dir: l.WorkDir,
		Files: [3]*os.File{os.Stdin, os.Stdout, os.Stderr}, MakeExecutable: true,
	}
	return nil
}

// stopIgnoringSignals undoes what the agent's parent ignored, which the task
// would inherit. Package signal cannot: it leaves 32 and 33 to the C library,
// whose posix_spawn ignores them.
func stopIgnoringSignals() {
	const lastSignal, maskSize, ignore = 64, 8, 1
	type action struct{ handler, flags, restorer, mask uint64 }
	for sig := uintptr(1); sig <= lastSignal; sig++ {
		var current, byDefault action
		_, _, errno := unix.RawSyscall6(unix.SYS_RT_SIGACTION, sig, 0, uintptr(unsafe.Pointer(&current)), maskSize, 0, 0)
		if errno == 0 && current.handler == ignore {
			// A signal that could be ignored can be reset.
			_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGACTION, sig, uintptr(unsafe.Pointer(&byDefault)), 0, maskSize, 0, 0)
		}
	}
}

func becomeSupervisor() error {
	_ = os.WriteFile("/proc/self/comm", []byte("leaf-shim"), 0) // ps would say "exe"
	unix.Umask(0o022)                                           // not the agent's, so that our files have the modes that we ask for
	// Nomad's usual unit exempts it from OOM kills. A task that inherited that
	// would hang at its memory limit.
	if score, _ := os.ReadFile("/proc/self/oom_score_adj"); strings.HasPrefix(string(score), "-") {
		if err := os.WriteFile("/proc/self/oom_score_adj", []byte("0"), 0); err != nil {
			return fmt.Errorf("reset the OOM score: %w", err)
		}
	}
	// Before Linux 5.11 this fails, and we rely on Nomad having leaked nothing to us.
	_ = unix.CloseRange(protocol.LaunchFD, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC)
	if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		return fmt.Errorf("become a subreaper: %w", err)
	}
	// A task may have our user, and must not trace its way out of the sandbox.
	if err := unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0); err != nil {
		return fmt.Errorf("refuse tracing: %w", err)
	}
	return nil
}

// openLogs makes the task's logs our own output, so that they stay open between
// its processes, and a crash of ours shows there.
func openLogs(paths ...string) error {
	for i, path := range paths {
		log, err := taskfs.OpenLog(path)
		if err != nil {
			return err
		}
		if err := errors.Join(unix.Dup3(int(log.Fd()), unix.Stdout+i, 0), log.Close()); err != nil {
			return fmt.Errorf("take over the task's log pipe: %w", err)
		}
	}
	return nil
}

func environment(l protocol.Launch, taskDir string) []string {
	env := userVariables(l.Config, taskDir)
	maps.Copy(env, l.Env)
	if !l.Ref.Cgroup.Enabled() {
		env[proc.MarkVariable] = l.Ref.Mark()
	}
	var list []string
	for _, name := range slices.Sorted(maps.Keys(env)) {
		list = append(list, name+"="+env[name])
	}
	return list
}

func userVariables(c sandbox.Config, taskDir string) map[string]string {
	home := c.User.Home
	if c.Landlock || !isDir(home) {
		home = taskDir
	}
	return map[string]string{"HOME": home, "USER": c.User.Name, "LOGNAME": c.User.Name, "TMPDIR": filepath.Join(taskDir, "tmp")}
}

func isDir(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}

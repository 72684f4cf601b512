package supervisor

import (
	"errors"
	"fmt"
	"net"
	"os"
	"runtime/debug"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/cgroup"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/proc"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/protocol"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/sandbox"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/jsonsock"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// graceTimeout stands in for kill_timeout when the task ends without Nomad's asking.
const graceTimeout = 5 * time.Second

// supervisor is the shim's state. Only run's goroutine changes it, and only
// that goroutine starts and reaps children, so a pid in here is never stale.
type supervisor struct {
	dir      protocol.Dir
	ref      proc.Ref
	token    string
	sandbox  *sandbox.Sandbox
	command  sandbox.Command
	listener *net.UnixListener
	proxy    proxy

	childEnded chan os.Signal
	republish  chan os.Signal
	calls      chan call
	hangUps    chan *jsonsock.Conn

	mainProcess
	// stopping is final. It overrides a restart that is under way.
	stopping   bool
	restarting []*jsonsock.Conn
	waiting    []*jsonsock.Conn
	sessions   map[int]session
	// marks counts the sessions that were given one.
	marks  int
	served int
}

// mainProcess is one run of the task's program.
type mainProcess struct {
	// pid is 0 once the process is reaped, and exit is set then.
	pid       int
	exit      protocol.Exit
	startedAt time.Time
	oomKills  uint64

	killAt    time.Time
	killTimer <-chan time.Time
	killed    bool

	notified   syscall.Signal
	notifiedAt time.Time
	blockedAt  time.Time // since when the process has blocked every signal at each look
}

func (s *supervisor) startTask() error {
	s.mainProcess = mainProcess{oomKills: s.ref.Cgroup.OOMKills()}
	var err error
	s.pid, err = s.sandbox.Start(s.command)
	s.startedAt = time.Now()
	return err
}

// hasProgram is false for a task that is only a proxy.
func (s *supervisor) hasProgram() bool { return s.sandbox != nil }

// run supervises the task until it has ended and will not be restarted.
func (s *supervisor) run() {
	for again := true; again; again = s.startAgain() {
		for s.pid != 0 || !s.hasProgram() && !s.stopping {
			s.step()
		}
		s.killLeftovers()
	}
	if s.proxy.exists() {
		s.endProxy()
	}
	// If state_dir is full, a plugin that is attached still hears the result.
	_ = s.dir.WriteJSON(protocol.ExitFile, protocol.StoredExit{Version: protocol.Version, Exit: &s.exit})
	for _, c := range s.waiting {
		answer(c, protocol.Reply{Exit: &s.exit})
	}
}

// endProxy lets the proxy finish its connections, for as long as the stop allows.
func (s *supervisor) endProxy() {
	if !s.stopping {
		s.stop(unix.SIGTERM, graceTimeout)
	}
	for s.proxy.drain(); s.proxy.pid != 0 && time.Now().Before(s.killAt); {
		s.step()
	}
	s.proxy.kill()
	s.proxy.pid = 0 // so that it is no longer spared
	s.killLeftovers()
	if s.proxy.failure != "" {
		s.exit = protocol.Failure(s.proxy.failure)
	} else if !s.hasProgram() {
		s.exit = protocol.Exit{At: time.Now()}
	}
}

// step sleeps until something happens, and deals with it.
func (s *supervisor) step() {
	select {
	case <-s.childEnded:
		s.reap()
	case c := <-s.calls:
		s.handle(c)
	case c := <-s.hangUps:
		s.hangUp(c)
		s.collectGarbage()
	case <-s.killTimer:
		_ = s.signal(unix.SIGKILL) // it is our child, and not yet reaped
	case <-s.republish:
		_ = s.publish() // the plugin asks again
	case <-s.proxy.restartTimer:
		s.proxy.restart()
	case <-s.proxy.closeTimer:
		s.proxy.closeListeners()
	case err := <-s.proxy.ready:
		s.proxy.answered(err)
	}
	if s.proxy.failure != "" && !s.stopping {
		s.stop(unix.SIGTERM, graceTimeout)
	}
}

func (s *supervisor) stop(sig syscall.Signal, timeout time.Duration) {
	s.stopping = true
	s.proxy.stopInbound()
	s.terminate(sig, timeout)
}

func (s *supervisor) signal(sig syscall.Signal) error {
	if s.pid == 0 {
		return protocol.ErrNotRunning
	}
	s.killed = s.killed || sig == unix.SIGKILL
	if err := unix.Kill(s.pid, sig); err != nil {
		return fmt.Errorf("send signal %d: %w", sig, err)
	}
	return nil
}

// terminate signals the main process, and has it killed after timeout. Of two
// such deadlines the earlier holds.
func (s *supervisor) terminate(sig syscall.Signal, timeout time.Duration) {
	if timeout <= 0 {
		sig = unix.SIGKILL
	}
	_ = s.signal(sig) // the timer covers a failure
	if at := time.Now().Add(timeout); s.killTimer == nil || at.Before(s.killAt) {
		s.killAt, s.killTimer = at, time.After(timeout)
	}
}

func (s *supervisor) beginRestart(c call) error {
	if s.stopping || s.pid == 0 && len(s.restarting) == 0 {
		return protocol.ErrNotRunning
	}
	if len(s.restarting) == 0 {
		s.terminate(c.Signal, c.Timeout)
	}
	s.restarting = append(s.restarting, c.conn)
	return nil
}

// startAgain starts the program again if a restart is what ended it.
func (s *supervisor) startAgain() bool {
	// Requests that came while leftover processes were being killed, a stop among them,
	// come first.
	for pending := true; pending; {
		select {
		case c := <-s.calls:
			s.handle(c)
		default:
			pending = false
		}
	}
	err := protocol.ErrNotRunning
	if !s.stopping && (len(s.restarting) > 0 || s.diedOfNotify()) {
		if len(s.restarting) == 0 {
			logLine("%s killed the process instead of reloading it, so it was started again", unix.SignalName(s.notified))
		}
		if err = s.startTask(); err != nil {
			s.exit = protocol.Failure("restart with the new certificate: " + err.Error())
		}
	}
	for _, c := range s.restarting {
		answer(c, protocol.ReplyFor(err))
	}
	s.restarting = nil
	return err == nil
}

// reap collects the children that have ended, and reports whether any remain.
func (s *supervisor) reap() (remain bool) {
	for {
		var status unix.WaitStatus
		pid, err := unix.Wait4(-1, &status, unix.WNOHANG|unix.WALL, nil)
		switch {
		case errors.Is(err, unix.EINTR):
			continue
		case pid <= 0:
			return err == nil
		}
		exit := protocol.Exit{Code: status.ExitStatus(), At: time.Now()}
		if status.Signaled() {
			exit.Code, exit.Signal = 128+int(status.Signal()), int(status.Signal())
		}
		if pid == s.pid {
			// A shell whose child was killed exits with the same code.
			exit.OOMKilled = exit.Code == 128+int(unix.SIGKILL) && !s.killed && s.ref.Cgroup.OOMKills() > s.oomKills
			s.pid, s.exit = 0, exit
		} else if pid == s.proxy.pid {
			s.proxy.died(describe(status))
		} else if ended, ok := s.sessions[pid]; ok {
			delete(s.sessions, pid)
			answer(ended.owner, protocol.Reply{Exit: &exit})
		}
	}
}

func describe(status unix.WaitStatus) string {
	if status.Signaled() {
		return "was killed by " + unix.SignalName(status.Signal())
	}
	return fmt.Sprintf("exited with code %d", status.ExitStatus())
}

// logLine writes to the task's log in the background, since the pipe may be full.
func logLine(format string, args ...any) {
	go fmt.Fprintf(os.Stderr, nomad.PluginName+": "+format+"\n", args...)
}

// killLeftovers ends all that the main process left, and spares the proxy. As a subreaper we have a child
// for as long as we have any descendant, however it detached itself.
func (s *supervisor) killLeftovers() {
	// What outlives SIGKILL is in uninterruptible sleep and will run no further.
	if errors.Is(s.ref.Cgroup.Kill(s.proxy.pid), cgroup.ErrSurvivors) {
		return
	}
	wait.Poll(proc.Timeout, func() bool {
		if !s.reap() {
			return true
		}
		killed, err := proc.KillDescendants(s.ref.PID, s.proxy.pid)
		// Only reap can prove that none is left, but not while the proxy is.
		return !s.reap() || s.proxy.pid != 0 && killed == 0 && err == nil
	})
}

// collectGarbage runs the collector after every few requests, or script checks
// would grow the heap to the runtime's minimum of 4 MiB. The collector's own
// tables take 1 MiB, which a shim that gets few requests never pays.
func (s *supervisor) collectGarbage() {
	const first, every = 64, 8
	if s.served++; s.served >= first && s.served%every == 0 {
		debug.FreeOSMemory()
	}
}

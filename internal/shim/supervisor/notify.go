package supervisor

import (
	"fmt"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/proc"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/protocol"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// handlerTimeout is the age by which a program has installed its signal handlers.
const handlerTimeout = time.Minute

func (s *supervisor) notify(sig syscall.Signal) error {
	switch {
	case s.stopping:
		return protocol.ErrNotRunning
	case len(s.restarting) > 0:
		return wait.ErrNotReady
	case s.pid == 0:
		return protocol.ErrNotRunning
	}
	if err := mayNotify(sig, time.Since(s.startedAt), handlesSignal(s.pid, sig)); err != nil {
		return err
	}
	s.notified, s.notifiedAt = sig, time.Now()
	return s.signal(sig)
}

func mayNotify(sig syscall.Signal, age time.Duration, prepared bool) error {
	switch {
	case age < protocol.SettleTime:
		return wait.ErrNotReady
	case prepared || isHarmless(sig) || sig == unix.SIGKILL:
		return nil
	case age < handlerTimeout:
		return wait.ErrNotReady
	case isMeantToEnd(sig):
		return nil
	default:
		return fmt.Errorf(`the process has no handler for %s, which would kill it: set change_signal to one that it handles, or change_mode = "restart"`, unix.SignalName(sig))
	}
}

// diedOfNotify reports whether a signal that was to reload the process killed it.
// Java and shells exit with 128+signal rather than being killed by it.
func (s *supervisor) diedOfNotify() bool {
	return s.notified != 0 && !isMeantToEnd(s.notified) && s.exit.Code == 128+int(s.notified) && s.exit.At.Sub(s.notifiedAt) < protocol.SignalKillWindow
}

func isHarmless(sig syscall.Signal) bool {
	return sig == unix.SIGWINCH || sig == unix.SIGURG || sig == unix.SIGCHLD || sig == unix.SIGCONT
}

func isMeantToEnd(sig syscall.Signal) bool {
	return sig == unix.SIGTERM || sig == unix.SIGINT || sig == unix.SIGQUIT || sig == unix.SIGKILL
}

// handlesSignal reports whether a process catches, ignores, blocks or awaits sig.
// Where /proc hides the process, it trusts the job's choice of signal.
func handlesSignal(pid int, sig syscall.Signal) bool {
	status, err := proc.Read(pid, "status")
	if err != nil || sig < 1 {
		return err == nil || proc.IsGoneOrHidden(err)
	}
	for line := range strings.Lines(status) {
		name, value, _ := strings.Cut(line, ":")
		if name == "SigCgt" || name == "SigIgn" || name == "SigBlk" {
			if mask, _ := strconv.ParseUint(strings.TrimSpace(value), 16, 64); mask>>(sig-1)&1 != 0 {
				return true
			}
		}
	}
	// While a process such as tini is in sigwait, its signals show as unblocked.
	inCall, _ := proc.Read(pid, "syscall")
	return strings.HasPrefix(inCall, strconv.Itoa(unix.SYS_RT_SIGTIMEDWAIT)+" ")
}

package shim

import (
	"fmt"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const (
	// SettleTime is the least age at which a process gets a reload signal. Some
	// runtimes, Go's and Java's among them, catch every signal from the first
	// instruction and still die of it until the program asks for it.
	SettleTime = 3 * time.Second
	// handlerTime is the age by which a program has the handlers that it will have.
	handlerTime = time.Minute
	// blameTime is how soon after our signal a death by that signal is our doing.
	blameTime = 5 * time.Second
)

func (s *supervisor) notify(sig syscall.Signal) error {
	switch {
	case s.stopping:
		return ErrNotRunning
	case len(s.restarting) > 0:
		return wait.ErrNotReady
	case s.pid == 0:
		return ErrNotRunning
	}
	if err := mayNotify(sig, time.Since(s.startedAt), isPrepared(s.pid, sig)); err != nil {
		return err
	}
	s.notified, s.notifiedAt = sig, time.Now()
	return s.signal(sig)
}

func mayNotify(sig syscall.Signal, age time.Duration, prepared bool) error {
	switch {
	case age < SettleTime:
		return wait.ErrNotReady
	case prepared || isHarmless(sig) || sig == unix.SIGKILL:
		return nil
	case age < handlerTime:
		return wait.ErrNotReady
	case isMeantToEnd(sig):
		return nil
	default:
		return fmt.Errorf(`the process has no handler for %s, which would kill it: set change_signal to one that it handles, or change_mode = "restart"`, unix.SignalName(sig))
	}
}

// diedOfNotify reports whether a signal that was to reload the process killed it.
// Java and shells exit with the code of such a death instead of dying it.
func (s *supervisor) diedOfNotify() bool {
	return s.notified != 0 && !isMeantToEnd(s.notified) && s.exit.Code == 128+int(s.notified) && s.exit.At.Sub(s.notifiedAt) < blameTime
}

func isHarmless(sig syscall.Signal) bool {
	return sig == unix.SIGWINCH || sig == unix.SIGURG || sig == unix.SIGCHLD || sig == unix.SIGCONT
}

func isMeantToEnd(sig syscall.Signal) bool {
	return sig == unix.SIGTERM || sig == unix.SIGINT || sig == unix.SIGQUIT || sig == unix.SIGKILL
}

// isPrepared reports whether a process catches, ignores, blocks or awaits sig.
// Where /proc hides the process, it takes the job's word for it.
func isPrepared(pid int, sig syscall.Signal) bool {
	status, err := readProc(pid, "status")
	if err != nil || sig < 1 {
		return err == nil || isOutOfSight(err)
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
	inCall, _ := readProc(pid, "syscall")
	return strings.HasPrefix(inCall, strconv.Itoa(unix.SYS_RT_SIGTIMEDWAIT)+" ")
}

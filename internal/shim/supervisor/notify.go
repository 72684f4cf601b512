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

const (
	// handlerTimeout is the age by which a program has installed its signal handlers.
	handlerTimeout = time.Minute

	// blockTimeout is how long a process must be seen to block every signal before that counts
	// as handling them. Shells and the C library do it for a moment whenever they start a command.
	blockTimeout = 15 * time.Second

	// blockable has a bit for each standard signal that a process can block.
	blockable uint64 = (1<<31 - 1) &^ (1<<(unix.SIGKILL-1) | 1<<(unix.SIGSTOP-1))
)

// disposition is what a process would do with a signal.
type disposition int

const (
	unhandled disposition = iota
	handled
	allBlocked
)

func (s *supervisor) notify(sig syscall.Signal) error {
	switch {
	case s.stopping:
		return protocol.ErrNotRunning
	case len(s.restarting) > 0:
		return wait.ErrNotReady
	case s.pid == 0:
		return protocol.ErrNotRunning
	}
	now := time.Now()
	if err := mayNotify(sig, now.Sub(s.startedAt), s.trackBlocking(dispositionOf(s.pid, sig), now)); err != nil {
		return err
	}
	s.notified, s.notifiedAt = sig, now
	return s.signal(sig)
}

// trackBlocking turns allBlocked into handled once it has lasted for blockTimeout.
func (p *mainProcess) trackBlocking(d disposition, now time.Time) disposition {
	switch {
	case d != allBlocked:
		p.blockedAt = time.Time{}
	case p.blockedAt.Before(p.startedAt):
		p.blockedAt = now
	case now.Sub(p.blockedAt) >= blockTimeout:
		return handled
	}
	return d
}

func mayNotify(sig syscall.Signal, age time.Duration, d disposition) error {
	switch {
	case age < protocol.SettleTime:
		return wait.ErrNotReady
	case d == handled || isHarmless(sig) || sig == unix.SIGKILL:
		return nil
	case age < handlerTimeout || d == allBlocked:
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

// dispositionOf returns handled if a process catches, ignores, blocks or awaits sig, but allBlocked
// if it only blocks it with all others. Where /proc hides the process, it trusts the job's choice of signal.
func dispositionOf(pid int, sig syscall.Signal) disposition {
	status, err := proc.Read(pid, "status")
	switch {
	case err != nil && !proc.IsGoneOrHidden(err):
		return unhandled
	case err != nil || sig < 1:
		return handled
	}
	d := dispositionIn(status, sig)
	if d == handled {
		return d
	}
	// While a process such as tini is in sigwait, its signals show as unblocked.
	if inCall, _ := proc.Read(pid, "syscall"); strings.HasPrefix(inCall, strconv.Itoa(unix.SYS_RT_SIGTIMEDWAIT)+" ") {
		return handled
	}
	return d
}

// dispositionIn reads the signal masks in the text of /proc/PID/status.
func dispositionIn(status string, sig syscall.Signal) disposition {
	d := unhandled
	for line := range strings.Lines(status) {
		name, value, _ := strings.Cut(line, ":")
		if name != "SigCgt" && name != "SigIgn" && name != "SigBlk" {
			continue
		}
		switch mask, _ := strconv.ParseUint(strings.TrimSpace(value), 16, 64); {
		case mask>>(sig-1)&1 == 0:
		case name == "SigBlk" && mask&blockable == blockable:
			d = allBlocked
		default:
			return handled
		}
	}
	return d
}

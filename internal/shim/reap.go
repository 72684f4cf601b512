package shim

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/pace"
)

// patience bounds each wait for a shim or for the kernel.
const patience = 10 * time.Second

// markVariable is in the environment of tasks that have no cgroup. If their
// shim is killed, it is all that tells their orphans from other processes.
const markVariable = "_LEAF_SHIM"

var errNoBootID = errors.New("cannot read /proc/sys/kernel/random/boot_id: the Nomad client needs all of /proc")

// Reap ends whatever runs from dir, as a crashed start may have left it, and
// removes dir. Each start of a task has the same cgroup, so reap one start
// before the next.
func Reap(dir string) error {
	var ref Ref
	switch err := directory(dir).readJSON(refFile, &ref); {
	case err == nil:
		if err := ref.destroy(); err != nil {
			return err
		}
	case isUnreadable(err):
		return fmt.Errorf("find what an earlier start left: %w", err)
	}
	return os.RemoveAll(dir)
}

// isUnreadable tells a file that may yet be read from one that is missing, or
// was cut short by a power failure.
func isUnreadable(err error) bool {
	_, fromSystem := errors.AsType[*fs.PathError](err)
	return fromSystem && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.ENOTDIR)
}

// check returns ErrGone if r's numbers belong to an earlier boot.
func (r Ref) check() error {
	switch boot := BootID(); {
	case boot == "":
		return errNoBootID
	case r.PID <= 1 || r.BootID == "":
		return errors.New("the reference to the task's shim is damaged")
	case r.BootID != boot:
		return ErrGone
	default:
		return nil
	}
}

func (r Ref) alive() bool { return isAlive(r.PID, r.StartTime) }

func (r Ref) mark() string { return fmt.Sprintf("%d.%d", r.PID, r.StartTime) }

func (r Ref) destroy() error {
	if err := r.check(); errors.Is(err, ErrGone) {
		return nil
	} else if err != nil {
		return err
	}
	if err := r.kill(); err != nil {
		return err
	}
	return r.Cgroup.Remove()
}

// kill ends the shim and its task without the shim's help.
func (r Ref) kill() error {
	// A stopped shim starts nothing more, and still adopts the orphans that we make.
	if signalExactly(r.PID, r.StartTime, unix.SIGSTOP) {
		_ = r.Cgroup.Kill() // tried again below
		pace.Poll(patience, func() bool { return !r.alive() || killDescendants(r.PID) == 0 })
		signalExactly(r.PID, r.StartTime, unix.SIGKILL)
	}
	if !r.awaitEnd() {
		return fmt.Errorf("shim %d outlives SIGKILL", r.PID)
	}
	if r.Cgroup.Enabled() {
		return r.Cgroup.Kill()
	}
	if !pace.Poll(patience, func() bool { return r.killMarked() == 0 }) {
		return errors.New("some of the task's processes outlive SIGKILL")
	}
	return nil
}

// awaitEnd waits for a shim that is ending, and reaps it if it is our child.
func (r Ref) awaitEnd() bool {
	if !pace.Poll(patience, func() bool { return !r.alive() }) {
		return false
	}
	if stat, err := readStat(r.PID); err == nil && stat.startTime == r.StartTime && stat.parent == os.Getpid() {
		_, _ = unix.Wait4(r.PID, nil, unix.WNOHANG, nil) // or another caller did
	}
	return true
}

// killDescendants sends SIGKILL to all that run beneath a shim, and counts them.
func killDescendants(shim int) (killed int) {
	for _, p := range descendants(shim) {
		// A signal to a group also reaches a child that is just being forked. All
		// groups but the shim's lie in sessions that only the task can be in.
		if p.group > 1 && p.group != shim && !p.zombie {
			_ = unix.Kill(-p.group, unix.SIGKILL)
		}
		if signalExactly(p.pid, p.startTime, unix.SIGKILL) || !p.zombie {
			killed++
		}
	}
	return killed
}

func (r Ref) killMarked() (killed int) {
	mark := "\x00" + markVariable + "=" + r.mark() + "\x00"
	for _, p := range readStats(allPIDs()) {
		if p.startTime < r.StartTime {
			continue
		}
		environment, _ := readProc(p.pid, "environ") // unreadable: not ours
		if strings.Contains("\x00"+environment, mark) && signalExactly(p.pid, p.startTime, syscall.SIGKILL) {
			killed++
		}
	}
	return killed
}

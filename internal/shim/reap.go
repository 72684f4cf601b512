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

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// patience bounds each wait for a shim or for the kernel.
const patience = 10 * time.Second

// markVariable is in the environment of tasks that have no cgroup. If their
// shim is killed, it is all that tells their orphans from other processes.
const markVariable = "_LEAF_SHIM"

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
	switch boot, err := ReadBootID(); {
	case err != nil:
		return err
	case r.PID <= 1 || r.BootID == "":
		return errors.New("the reference to the task's shim is damaged")
	case r.BootID != boot:
		return ErrGone
	default:
		return nil
	}
}

// dead reports whether the shim is proved to have ended.
func (r Ref) dead() bool {
	state := stateOf(r.PID, r.StartTime)
	return state == stateZombie || state == stateGone
}

// processes lists the task's processes.
func (r Ref) processes() ([]procStat, error) {
	if !r.Cgroup.Enabled() {
		return descendants(r.PID)
	}
	pids, err := r.Cgroup.PIDs()
	if err != nil {
		return nil, err
	}
	return readStats(pids)
}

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
		wait.Poll(patience, func() bool {
			killed, err := killDescendants(r.PID)
			return r.dead() || err == nil && killed == 0
		})
		signalExactly(r.PID, r.StartTime, unix.SIGKILL)
	}
	if !r.awaitEnd() {
		if _, err := readStat(r.PID); err != nil {
			return fmt.Errorf("cannot tell whether shim %d has ended: %w", r.PID, err)
		}
		return fmt.Errorf("shim %d outlives SIGKILL, as when it waits for a hung mount", r.PID)
	}
	if r.Cgroup.Enabled() {
		return r.Cgroup.Kill()
	}
	return killUntilNone(r.killMarked)
}

// killUntilNone repeats a round of kills until it finds nothing to kill.
func killUntilNone(round func() (killed int, err error)) (err error) {
	ended := wait.Poll(patience, func() bool {
		var killed int
		killed, err = round()
		return err == nil && killed == 0
	})
	switch {
	case ended:
		return nil
	case err != nil:
		return fmt.Errorf("find the task's processes: %w", err)
	default:
		return errors.New("some of the task's processes outlive SIGKILL")
	}
}

// awaitEnd waits for a shim that is ending, and reaps it if it is our child.
func (r Ref) awaitEnd() bool {
	if !wait.Poll(patience, r.dead) {
		return false
	}
	if stat, err := readStat(r.PID); err == nil && stat.startTime == r.StartTime && stat.parent == os.Getpid() {
		_, _ = unix.Wait4(r.PID, nil, unix.WNOHANG, nil) // or another caller did
	}
	return true
}

// killDescendants sends SIGKILL to all that run beneath a shim, and counts them.
func killDescendants(shim int) (killed int, err error) {
	found, err := descendants(shim)
	for _, p := range found {
		if killWithGroup(p, shim) {
			killed++
		}
	}
	return killed, err
}

// killWithGroup kills a descendant of a shim, and reports whether it was running.
func killWithGroup(p procStat, shim int) bool {
	// A signal to a group also reaches a child that is just being forked. All
	// groups but the shim's lie in sessions that only the task can be in.
	if p.group > 1 && p.group != shim && !p.zombie {
		_ = unix.Kill(-p.group, unix.SIGKILL)
	}
	return signalExactly(p.pid, p.startTime, unix.SIGKILL) || !p.zombie
}

func (r Ref) killMarked() (killed int, err error) {
	mark := "\x00" + markVariable + "=" + r.mark() + "\x00"
	all, err := allProcesses()
	for _, p := range all {
		if p.startTime < r.StartTime {
			continue
		}
		environment, err := readProc(p.pid, "environ")
		if err != nil && !isOutOfSight(err) {
			return killed, err
		}
		if strings.Contains("\x00"+environment, mark) {
			signalExactly(p.pid, p.startTime, syscall.SIGKILL) // the next round finds a survivor
			killed++
		}
	}
	return killed, err
}

package proc

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/cgroup"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// Timeout bounds each wait for a shim or for the kernel.
const Timeout = 10 * time.Second

// MarkVariable is in the environment of tasks that have no cgroup. If their
// shim is killed, it is all that tells their orphans from other processes.
const MarkVariable = "_LEAF_SHIM"

// ErrGone means that the machine has rebooted since the task started.
var ErrGone = errors.New("the task's process ended with a reboot")

// Ref identifies a shim for as long as the machine stays up, and holds no
// secret. Its tags are a stored format.
type Ref struct {
	// Protocol is the newest version that the shim speaks.
	Protocol int    `json:"protocol"`
	BootID   string `json:"boot_id"`
	PID      int    `json:"pid"`
	// StartTime, in ticks since boot, tells the shim from a later holder of its pid.
	StartTime uint64       `json:"start_time"`
	Cgroup    cgroup.Group `json:"cgroup,omitzero"`
}

// Check returns ErrGone if r's numbers belong to an earlier boot.
func (r Ref) Check() error {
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

// Dead reports whether the shim is proved to have ended.
func (r Ref) Dead() bool {
	state := StateOf(r.PID, r.StartTime)
	return state == Zombie || state == Gone
}

// Processes lists the task's processes.
func (r Ref) Processes() ([]Stat, error) {
	if !r.Cgroup.Enabled() {
		return descendants(r.PID)
	}
	pids, err := r.Cgroup.PIDs()
	if err != nil {
		return nil, err
	}
	return readStats(pids)
}

// IsAbove reports whether a process descends from the shim, as all of a task's do.
func (r Ref) IsAbove(pid int) bool {
	const maxDepth = 1000
	for range maxDepth {
		stat, err := ReadStat(pid)
		if err != nil || stat.PID == r.PID {
			return err == nil && stat.StartTime == r.StartTime
		}
		pid = stat.Parent
	}
	return false
}

// Mark is the value of MarkVariable for this shim's task.
func (r Ref) Mark() string { return fmt.Sprintf("%d.%d", r.PID, r.StartTime) }

// Destroy is Kill, followed by the removal of the cgroups that we made.
func (r Ref) Destroy() error {
	if err := r.Check(); errors.Is(err, ErrGone) {
		return nil
	} else if err != nil {
		return err
	}
	if err := r.Kill(); err != nil {
		return err
	}
	return r.Cgroup.Remove()
}

// Kill ends the shim and its task without the shim's help.
func (r Ref) Kill() error {
	// A stopped shim starts nothing more, and still adopts the orphans that we make.
	if Signal(r.PID, r.StartTime, unix.SIGSTOP) {
		_ = r.Cgroup.Kill() // tried again below
		wait.Poll(Timeout, func() bool {
			killed, err := KillDescendants(r.PID)
			return r.Dead() || err == nil && killed == 0
		})
		Signal(r.PID, r.StartTime, unix.SIGKILL)
	}
	if !r.AwaitEnd() {
		if _, err := ReadStat(r.PID); err != nil {
			return fmt.Errorf("cannot tell whether shim %d has ended: %w", r.PID, err)
		}
		return fmt.Errorf("shim %d survived SIGKILL, as when it waits for a hung mount", r.PID)
	}
	if r.Cgroup.Enabled() {
		return r.Cgroup.Kill()
	}
	return killUntilNone(r.killMarked)
}

// killUntilNone repeats a round of kills until it finds nothing to kill.
func killUntilNone(round func() (killed int, err error)) (err error) {
	ended := wait.Poll(Timeout, func() bool {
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
		return errors.New("some of the task's processes survived SIGKILL")
	}
}

// AwaitEnd waits for a shim that is ending, and reaps it if it is our child.
func (r Ref) AwaitEnd() bool {
	if !wait.Poll(Timeout, r.Dead) {
		return false
	}
	if stat, err := ReadStat(r.PID); err == nil && stat.StartTime == r.StartTime && stat.Parent == os.Getpid() {
		_, _ = unix.Wait4(r.PID, nil, unix.WNOHANG, nil) // or another caller did
	}
	return true
}

// KillDescendants sends SIGKILL to all that run beneath a shim but those to spare, and counts them.
func KillDescendants(shim int, spare ...int) (killed int, err error) {
	found, err := descendants(shim)
	for _, p := range found {
		if !slices.Contains(spare, p.PID) && KillWithGroup(p, shim) {
			killed++
		}
	}
	return killed, err
}

// KillWithGroup kills a descendant of a shim, and reports whether it was running.
func KillWithGroup(p Stat, shim int) bool {
	// A signal to a group also reaches a child that is just being forked. All
	// groups but the shim's lie in sessions that only the task can be in.
	if p.Group > 1 && p.Group != shim && !p.Zombie {
		_ = unix.Kill(-p.Group, unix.SIGKILL)
	}
	return Signal(p.PID, p.StartTime, unix.SIGKILL) || !p.Zombie
}

func (r Ref) killMarked() (killed int, err error) {
	mark := "\x00" + MarkVariable + "=" + r.Mark() + "\x00"
	all, err := All()
	for _, p := range all {
		if p.StartTime < r.StartTime {
			continue
		}
		environment, err := Read(p.PID, "environ")
		if err != nil && !IsGoneOrHidden(err) {
			return killed, err
		}
		if strings.Contains("\x00"+environment, mark) {
			Signal(p.PID, p.StartTime, syscall.SIGKILL) // the next round finds a survivor
			killed++
		}
	}
	return killed, err
}

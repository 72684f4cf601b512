// Package proc finds, measures and kills a shim and its task's processes. It tells
// a process from a later holder of its pid by its start time, and only proof
// counts as a death.
package proc

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/kernelfile"
)

// tick is the unit of times in /proc on every architecture that we build for.
const tick = 10 * time.Millisecond

// Stat is what we use of /proc/<pid>/stat.
type Stat struct {
	PID, Parent, Group int
	StartTime          uint64
	Zombie, Stopped    bool
	User, System       time.Duration
	// ReapedUser and ReapedSystem are the times of children that it waited for.
	ReapedUser, ReapedSystem time.Duration
	RSS                      uint64
}

// Read returns one of a process's files in /proc.
func Read(pid int, file string) (string, error) {
	return kernelfile.Read("/proc/" + strconv.Itoa(pid) + "/" + file)
}

// ReadStat stands in for package procfs, which would cost every shim 100 KiB to initialise.
func ReadStat(pid int) (Stat, error) {
	data, err := Read(pid, "stat")
	if err != nil {
		return Stat{}, err
	}
	// The second field is a name that the process chose, parentheses and all.
	fields := strings.Fields(data[strings.LastIndexByte(data, ')')+1:])
	if len(fields) < 22 {
		return Stat{}, fmt.Errorf("process %d has a stat of %d fields", pid, len(fields))
	}
	field := func(n int) uint64 { // numbered as in proc_pid_stat(5)
		value, _ := strconv.ParseUint(fields[n-3], 10, 64)
		return value
	}
	return Stat{
		PID: pid, Parent: int(field(4)), Group: int(field(5)), StartTime: field(22),
		// A process whose first thread has ended shows as a zombie, yet runs.
		Zombie:  (fields[0] == "Z" || fields[0] == "X") && field(20) <= 1,
		Stopped: fields[0] == "T" || fields[0] == "t",
		User:    time.Duration(field(14)) * tick, System: time.Duration(field(15)) * tick,
		ReapedUser: time.Duration(field(16)) * tick, ReapedSystem: time.Duration(field(17)) * tick,
		RSS: field(24) * uint64(os.Getpagesize()),
	}, nil
}

// IsGoneOrHidden reports whether an error from /proc says that a process has
// ended or is hidden from us. Any other, such as EMFILE, says nothing about it.
func IsGoneOrHidden(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ESRCH) || errors.Is(err, fs.ErrPermission)
}

// readStats leaves out the processes that have ended.
func readStats(pids []int) ([]Stat, error) {
	var stats []Stat
	for _, pid := range pids {
		switch stat, err := ReadStat(pid); {
		case err == nil:
			stats = append(stats, stat)
		case !IsGoneOrHidden(err):
			return nil, err
		}
	}
	return stats, nil
}

// All lists the processes that we may see.
func All() ([]Stat, error) {
	entries, err := os.ReadDir("/proc")
	if err != nil {
		return nil, err
	}
	var pids []int
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			pids = append(pids, pid)
		}
	}
	return readStats(pids)
}

// descendants lists the processes beneath pid, parents first.
func descendants(pid int) ([]Stat, error) {
	all, err := All()
	return Beneath(pid, all), err
}

// Beneath lists the descendants of pid among all, parents first.
func Beneath(pid int, all []Stat) []Stat {
	children := map[int][]Stat{}
	for _, stat := range all {
		children[stat.Parent] = append(children[stat.Parent], stat)
	}
	found := children[pid]
	delete(children, pid)
	for i := 0; i < len(found); i++ {
		found = append(found, children[found[i].PID]...)
		delete(children, found[i].PID)
	}
	return found
}

var bootID atomic.Pointer[string]

// ReadBootID names this boot of the machine. Once it has succeeded, it cannot fail.
func ReadBootID() (string, error) {
	if known := bootID.Load(); known != nil {
		return *known, nil
	}
	text, err := kernelfile.Read("/proc/sys/kernel/random/boot_id")
	id := strings.TrimSpace(text)
	switch {
	case err != nil && !IsGoneOrHidden(err):
		return "", fmt.Errorf("read the boot ID: %w", err)
	case id == "":
		return "", errors.New("cannot read /proc/sys/kernel/random/boot_id: the Nomad client needs all of /proc")
	}
	bootID.Store(&id)
	return id, nil
}

// State is what can be proved about a process.
type State int

// The states of a process.
const (
	Unknown State = iota
	Alive
	Zombie
	Gone
)

// StateOf tells what became of the process that started at startTime.
func StateOf(pid int, startTime uint64) State {
	stat, err := ReadStat(pid)
	switch {
	case err == nil && stat.StartTime != startTime:
		return Gone
	case err == nil && stat.Zombie:
		return Zombie
	case err == nil:
		return Alive
	}
	// This needs neither /proc nor a descriptor. Where /proc hides the processes
	// of other users, EPERM shows that one of those has the number.
	if killErr := unix.Kill(pid, 0); errors.Is(killErr, unix.ESRCH) || errors.Is(killErr, unix.EPERM) && IsGoneOrHidden(err) {
		return Gone
	}
	return Unknown
}

// Signal signals a process only if it is the one that started at
// startTime, and reports whether it did.
func Signal(pid int, startTime uint64, sig syscall.Signal) bool {
	// Taken before the check, the pidfd in here cannot come to mean another process.
	process, err := os.FindProcess(pid)
	if err != nil {
		return false
	}
	defer process.Release() //nolint:errcheck // closes a pidfd
	return StateOf(pid, startTime) == Alive && process.Signal(sig) == nil
}

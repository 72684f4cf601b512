package shim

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

// procStat is what we use of /proc/<pid>/stat.
type procStat struct {
	pid, parent, group int
	startTime          uint64
	zombie, stopped    bool
	user, system       time.Duration
	// reapedUser and reapedSystem are the times of children that it waited for.
	reapedUser, reapedSystem time.Duration
	rss                      uint64
}

func readProc(pid int, file string) (string, error) {
	return kernelfile.Read("/proc/" + strconv.Itoa(pid) + "/" + file)
}

func readStat(pid int) (procStat, error) {
	data, err := readProc(pid, "stat")
	if err != nil {
		return procStat{}, err
	}
	// The second field is a name that the process chose, parentheses and all.
	fields := strings.Fields(data[strings.LastIndexByte(data, ')')+1:])
	if len(fields) < 22 {
		return procStat{}, fmt.Errorf("process %d has a stat of %d fields", pid, len(fields))
	}
	field := func(n int) uint64 { // numbered as in proc_pid_stat(5)
		value, _ := strconv.ParseUint(fields[n-3], 10, 64)
		return value
	}
	return procStat{
		pid: pid, parent: int(field(4)), group: int(field(5)), startTime: field(22),
		// A process whose first thread has ended shows as a zombie, yet runs.
		zombie:  (fields[0] == "Z" || fields[0] == "X") && field(20) <= 1,
		stopped: fields[0] == "T" || fields[0] == "t",
		user:    time.Duration(field(14)) * tick, system: time.Duration(field(15)) * tick,
		reapedUser: time.Duration(field(16)) * tick, reapedSystem: time.Duration(field(17)) * tick,
		rss: field(24) * uint64(os.Getpagesize()),
	}, nil
}

// isOutOfSight reports whether an error from /proc says that a process has
// ended or is hidden from us. Any other, such as EMFILE, says nothing about it.
func isOutOfSight(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ESRCH) || errors.Is(err, fs.ErrPermission)
}

// readStats leaves out the processes that have ended.
func readStats(pids []int) ([]procStat, error) {
	var stats []procStat
	for _, pid := range pids {
		switch stat, err := readStat(pid); {
		case err == nil:
			stats = append(stats, stat)
		case !isOutOfSight(err):
			return nil, err
		}
	}
	return stats, nil
}

func allProcesses() ([]procStat, error) {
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
func descendants(pid int) ([]procStat, error) {
	all, err := allProcesses()
	return beneath(pid, all), err
}

func beneath(pid int, all []procStat) []procStat {
	children := map[int][]procStat{}
	for _, stat := range all {
		children[stat.parent] = append(children[stat.parent], stat)
	}
	found := children[pid]
	delete(children, pid)
	for i := 0; i < len(found); i++ {
		found = append(found, children[found[i].pid]...)
		delete(children, found[i].pid)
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
	case err != nil && !isOutOfSight(err):
		return "", fmt.Errorf("read the boot ID: %w", err)
	case id == "":
		return "", errors.New("cannot read /proc/sys/kernel/random/boot_id: the Nomad client needs all of /proc")
	}
	bootID.Store(&id)
	return id, nil
}

// processState is what can be proved about a process.
type processState int

const (
	stateUnknown processState = iota
	stateAlive
	stateZombie
	stateGone
)

// stateOf tells what became of the process that started at startTime.
func stateOf(pid int, startTime uint64) processState {
	stat, err := readStat(pid)
	switch {
	case err == nil && stat.startTime != startTime:
		return stateGone
	case err == nil && stat.zombie:
		return stateZombie
	case err == nil:
		return stateAlive
	}
	// This needs neither /proc nor a descriptor. Where /proc hides the processes
	// of other users, EPERM shows that one of those has the number.
	if killErr := unix.Kill(pid, 0); errors.Is(killErr, unix.ESRCH) || errors.Is(killErr, unix.EPERM) && isOutOfSight(err) {
		return stateGone
	}
	return stateUnknown
}

// signalExactly signals a process only if it is the one that started at
// startTime, and reports whether it did.
func signalExactly(pid int, startTime uint64, sig syscall.Signal) bool {
	// Taken before the check, the pidfd in here cannot come to mean another process.
	process, err := os.FindProcess(pid)
	if err != nil {
		return false
	}
	defer process.Release() //nolint:errcheck // closes a pidfd
	return stateOf(pid, startTime) == stateAlive && process.Signal(sig) == nil
}

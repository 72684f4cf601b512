package shim

import (
	"bytes"
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/kernelfile"
)

// tick is the unit of times in /proc on every architecture that we build for.
const tick = 10 * time.Millisecond

// procStat is what we use of /proc/<pid>/stat.
type procStat struct {
	pid, parent, group int
	startTime          uint64
	zombie             bool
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
		zombie: (fields[0] == "Z" || fields[0] == "X") && field(20) <= 1,
		user:   time.Duration(field(14)) * tick, system: time.Duration(field(15)) * tick,
		reapedUser: time.Duration(field(16)) * tick, reapedSystem: time.Duration(field(17)) * tick,
		rss: field(24) * uint64(os.Getpagesize()),
	}, nil
}

// readStats leaves out the processes that have ended.
func readStats(pids []int) []procStat {
	var stats []procStat
	for _, pid := range pids {
		if stat, err := readStat(pid); err == nil {
			stats = append(stats, stat)
		}
	}
	return stats
}

func allPIDs() []int {
	entries, _ := os.ReadDir("/proc") // whatever it could list
	var pids []int
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			pids = append(pids, pid)
		}
	}
	return pids
}

// descendants lists the processes beneath pid, parents first.
func descendants(pid int) []procStat {
	children := map[int][]procStat{}
	for _, stat := range readStats(allPIDs()) {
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

// BootID names this boot of the machine. It is empty if /proc will not say.
func BootID() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return string(bytes.TrimSpace(id))
}

func isAlive(pid int, startTime uint64) bool {
	stat, err := readStat(pid)
	return err == nil && stat.startTime == startTime && !stat.zombie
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
	return isAlive(pid, startTime) && process.Signal(sig) == nil
}

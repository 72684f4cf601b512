package sibling

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/proc"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const (
	// scanTimeout is needed because reading the environment of a stuck process blocks.
	scanTimeout = 2 * time.Second
	// The task's main process is among the oldest of its cgroup, after its
	// driver's executor or init process.
	oldestToRead = 3
	clockTick    = 10 * time.Millisecond // USER_HZ is 100 on every architecture
)

// processes is what this host's processes show of a task's present run. Nomad's client
// has no endpoint for a task's state, and its servers hear of a restart late.
type processes struct {
	// started is when the task's oldest process began, or zero if none was found.
	started time.Time
	// certain is set where the processes are in a cgroup that Nomad named after the
	// task. Otherwise only their environment says so, which any task can imitate.
	certain bool
}

func (p processes) found() bool { return !p.started.IsZero() }

// findProcesses looks for a task's processes, whatever its driver.
func findProcesses(ctx context.Context, allocID, task string) processes {
	ctx, cancel := context.WithTimeout(ctx, scanTimeout)
	defer cancel()
	return wait.ResultOr(ctx, processes{}, func() processes { return scanProcesses(allocID, task) })
}

func scanProcesses(allocID, task string) processes {
	var named, claiming []proc.Stat
	for cgroups, members := range processesByCgroups() {
		switch {
		case namesTask(cgroups, allocID, task):
			named = append(named, members[0])
		case slices.ContainsFunc(members[:min(len(members), oldestToRead)], func(p proc.Stat) bool { return claimsTask(p.PID, allocID, task) }):
			claiming = append(claiming, members[0])
		}
	}
	switch {
	case len(named) > 0:
		return processes{started: startTime(slices.MinFunc(named, byAge)), certain: true}
	case len(claiming) > 0:
		return processes{started: startTime(slices.MinFunc(claiming, byAge))}
	}
	return processes{}
}

// processesByCgroups groups the live processes by the text of their
// /proc/PID/cgroup, oldest first.
func processesByCgroups() map[string][]proc.Stat {
	groups := map[string][]proc.Stat{}
	all, _ := proc.All() // with none found, Nomad's servers decide
	for _, stat := range all {
		if cgroups, err := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", stat.PID)); err == nil && !stat.Zombie {
			groups[string(cgroups)] = append(groups[string(cgroups)], stat)
		}
	}
	for _, members := range groups {
		slices.SortFunc(members, byAge)
	}
	return groups
}

func byAge(a, b proc.Stat) int { return cmp.Compare(a.StartTime, b.StartTime) }

// namesTask looks for the cgroup that Nomad makes for a task of raw_exec, exec or java.
func namesTask(cgroups, allocID, task string) bool {
	name := "/" + allocID + "." + task
	return strings.Contains(cgroups, name+"\n") || strings.Contains(cgroups, name+".scope\n")
}

func claimsTask(pid int, allocID, task string) bool {
	environ, _ := os.ReadFile(fmt.Sprintf("/proc/%d/environ", pid)) // it may have ended
	variables := strings.Split(string(environ), "\x00")
	return slices.Contains(variables, "NOMAD_ALLOC_ID="+allocID) && slices.Contains(variables, "NOMAD_TASK_NAME="+task)
}

// startTime is up to one clock tick early, and never late.
func startTime(process proc.Stat) time.Time {
	now := time.Now()
	var uptime unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &uptime) // fails only for an unknown clock
	return now.Add(time.Duration(process.StartTime)*clockTick - time.Duration(uptime.Nano()))
}

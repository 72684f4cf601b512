package cgroup

import (
	"strconv"
	"strings"
	"sync"
	"time"
)

// Usage is a task's CPU time so far and its memory now, in bytes.
type Usage struct {
	User   time.Duration
	System time.Duration

	RSS   uint64
	Cache uint64
	Swap  uint64
	Total uint64
}

var cpuCountsTime = sync.OnceValue(func() bool { return exists(root + "/cpu/cpuacct.stat") })

// ReadCPU fills in u's times, and reports whether the cgroups count them. On
// v1 that takes cpuacct mounted together with cpu, as systemd mounts them.
func (g Group) ReadCPU(u *Usage) bool {
	dir, file, user, system, unit := g.CPU, "cpuacct.stat", "user", "system", 10*time.Millisecond
	if g.Unified != "" {
		dir, file, user, system, unit = g.Unified, "cpu.stat", "user_usec", "system_usec", time.Microsecond
	}
	if dir == "" || g.Unified == "" && !cpuCountsTime() {
		return false
	}
	stat, err := read(dir, file)
	if err != nil {
		return false
	}
	u.User, u.System = time.Duration(counter(stat, user))*unit, time.Duration(counter(stat, system))*unit
	return true
}

// ReadMemory fills in u's sizes, and reports whether the cgroups count them.
func (g Group) ReadMemory(u *Usage) bool {
	dir := g.Unified + g.Memory
	if dir == "" {
		return false
	}
	stat, err := read(dir, "memory.stat")
	if err != nil {
		return false
	}
	if g.Unified != "" {
		u.RSS, u.Cache = counter(stat, "anon"), counter(stat, "file")
		u.Swap, u.Total = readNumber(dir, "memory.swap.current"), readNumber(dir, "memory.current")
	} else {
		u.RSS, u.Cache = counter(stat, "total_rss"), counter(stat, "total_cache")
		u.Swap, u.Total = counter(stat, "total_swap"), readNumber(dir, "memory.usage_in_bytes")
	}
	return true
}

// OOMKills counts the task's processes that were killed for lack of memory,
// through all of its starts.
func (g Group) OOMKills() uint64 {
	dir, file := g.Memory, "memory.oom_control"
	if g.Unified != "" {
		dir, file = g.Unified, "memory.events"
	}
	if dir == "" {
		return 0
	}
	events, _ := read(dir, file) // no memory controller, no kills
	return counter(events, "oom_kill")
}

// readNumber returns 0 for a file that this kernel lacks.
func readNumber(dir, file string) uint64 {
	text, _ := read(dir, file)
	n, _ := strconv.ParseUint(text, 10, 64)
	return n
}

// counter finds one of a file's "name number" lines, and returns 0 without it.
func counter(text, name string) uint64 {
	for line := range strings.Lines(text) {
		if key, value, _ := strings.Cut(line, " "); key == name {
			n, _ := strconv.ParseUint(strings.TrimSpace(value), 10, 64)
			return n
		}
	}
	return 0
}

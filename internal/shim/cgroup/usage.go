package cgroup

import (
	"bytes"
	"strconv"
	"sync"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/kernelfile"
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
func (g Group) ReadCPU(files *kernelfile.Reader, u *Usage) bool {
	dir, file, user, system, unit := g.CPU, "cpuacct.stat", "user", "system", 10*time.Millisecond
	if g.Unified != "" {
		dir, file, user, system, unit = g.Unified, "cpu.stat", "user_usec", "system_usec", time.Microsecond
	}
	if dir == "" || g.Unified == "" && !cpuCountsTime() {
		return false
	}
	return files.Read(dir, file, func(stat []byte) {
		u.User, u.System = time.Duration(counter(stat, user))*unit, time.Duration(counter(stat, system))*unit
	}) == nil
}

// ReadMemory fills in u's sizes, and reports whether the cgroups count them.
func (g Group) ReadMemory(files *kernelfile.Reader, u *Usage) bool {
	dir := g.Unified + g.Memory
	if dir == "" {
		return false
	}
	err := files.Read(dir, "memory.stat", func(stat []byte) {
		if g.Unified != "" {
			u.RSS, u.Cache = counter(stat, "anon"), counter(stat, "file")
		} else {
			u.RSS, u.Cache, u.Swap = counter(stat, "total_rss"), counter(stat, "total_cache"), counter(stat, "total_swap")
		}
	})
	if err != nil {
		return false
	}
	if g.Unified != "" {
		u.Swap, u.Total = readNumber(files, dir, "memory.swap.current"), readNumber(files, dir, "memory.current")
	} else {
		u.Total = readNumber(files, dir, "memory.usage_in_bytes")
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
	return counter([]byte(events), "oom_kill")
}

func readNumber(files *kernelfile.Reader, dir, file string) (n uint64) {
	_ = files.Read(dir, file, func(text []byte) { n = number(text) }) // 0 for a file that this kernel lacks
	return n
}

// counter finds one of a file's "name number" lines, and returns 0 without it.
func counter(text []byte, name string) uint64 {
	for line := range bytes.Lines(text) {
		if key, value, _ := bytes.Cut(line, []byte(" ")); string(key) == name {
			return number(value)
		}
	}
	return 0
}

func number(text []byte) uint64 {
	n, _ := strconv.ParseUint(string(bytes.TrimSpace(text)), 10, 64)
	return n
}

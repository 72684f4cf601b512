package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// The range of cpu.shares.
const (
	minShares = 2
	maxShares = 262144
)

// MaxPids is the highest limit on processes that the kernel takes.
const MaxPids = 1 << 22

// setting is a value for one control file.
type setting struct {
	dir, file, value string
	// optional files are missing from some kernels, and bound nothing.
	optional bool
}

// Prepare makes the task's cgroups where they are missing, kills what an
// earlier start left in them, and sets their limits.
func (g Group) Prepare(r Resources) error {
	for _, dir := range g.dirs() {
		if err := errors.Join(os.MkdirAll(dir, 0o755), makeReadable(dir)); err != nil {
			return fmt.Errorf("make cgroup: %w", err)
		}
	}
	if err := g.Kill(); err != nil {
		return err
	}
	var scale weightScale
	if g.Unified != "" {
		enableControllers(g.Unified)
		scale = nomadsScale()
	}
	if g.CPUSet != "" {
		if err := inheritCPUSet(g.CPUSet); err != nil {
			return fmt.Errorf("prepare cpuset: %w", err)
		}
	}
	for _, s := range g.settings(r, scale) {
		if s.dir == "" {
			continue
		}
		err := write(s.dir, s.file, s.value)
		if errors.Is(err, fs.ErrNotExist) && (s.optional || !hasController(s.file)) {
			continue
		}
		if err != nil {
			return fmt.Errorf("set %s to %s: %w", s.file, s.value, err)
		}
	}
	return nil
}

// makeReadable opens a cgroup, and those above it, to the task. Nomad makes them under
// the agent's umask, and a runtime that cannot read its limits sizes itself for the host.
func makeReadable(dir string) error {
	for ; strings.HasPrefix(dir, root+"/"); dir = filepath.Dir(dir) {
		info, err := os.Stat(dir)
		if err == nil && info.Mode()&0o055 != 0o055 {
			err = os.Chmod(dir, info.Mode()|0o055)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// hasController reports whether the kernel has the controller that a file
// belongs to. Some boards boot without the memory controller, and Nomad's own
// drivers run tasks there too.
func hasController(file string) bool {
	available, err := read(root, "cgroup.controllers")
	name, _, _ := strings.Cut(file, ".")
	return err != nil || strings.Contains(" "+available+" ", " "+name+" ")
}

func (g Group) settings(r Resources, scale weightScale) []setting {
	var all []setting
	add := func(v1Dir, v1File, v1Value, v2File, v2Value string, optional bool) {
		if g.Unified != "" {
			all = append(all, setting{g.Unified, v2File, v2Value, optional})
		} else {
			all = append(all, setting{v1Dir, v1File, v1Value, optional})
		}
	}
	hard, soft := r.MemoryMB, int64(0)
	if r.MemoryMaxMB != 0 {
		hard, soft = r.MemoryMaxMB, r.MemoryMB
	}
	if hard > 0 {
		bytes := strconv.FormatInt(hard<<20, 10)
		add(g.Memory, "memory.limit_in_bytes", bytes, "memory.max", bytes, false)
		// With swap, the limit would slow a task down rather than bound it.
		add(g.Memory, "memory.swappiness", "0", "memory.swap.max", "0", true)
	}
	if soft > 0 {
		bytes := strconv.FormatInt(soft<<20, 10)
		add(g.Memory, "memory.soft_limit_in_bytes", bytes, "memory.low", bytes, true)
	}
	if r.CPUShares > 0 {
		shares := min(max(r.CPUShares, minShares), maxShares)
		weight := scale.weight(shares)
		add(g.CPU, "cpu.shares", strconv.FormatInt(shares, 10), "cpu.weight", strconv.FormatInt(weight, 10), false)
	}
	if r.Pids > 0 {
		limit := strconv.FormatInt(r.Pids, 10)
		add(g.Pids, "pids.max", limit, "pids.max", limit, false)
	}
	if r.CPUSet != "" {
		cpuset := g.CPUSet
		if name := filepath.Base(cpuset); name == "share" || name == "shared" {
			cpuset = "" // Nomad's to manage
		}
		add(cpuset, "cpuset.cpus", r.CPUSet, "cpuset.cpus", r.CPUSet, false)
	}
	return all
}

// enableControllers hands our controllers down to a v2 cgroup, which Nomad
// before 1.7 does not do for all of them. A failure shows when a limit is set.
func enableControllers(dir string) {
	if dir == root || exists(filepath.Join(dir, "memory.max")) && exists(filepath.Join(dir, "pids.max")) &&
		exists(filepath.Join(dir, "cpu.weight")) && exists(filepath.Join(dir, "cpuset.cpus")) {
		return
	}
	parent := filepath.Dir(dir)
	enableControllers(parent)
	for _, controller := range []string{"+memory", "+cpu", "+cpuset", "+pids"} {
		_ = write(parent, "cgroup.subtree_control", controller)
	}
}

// inheritCPUSet fills in a new v1 cpuset, which admits no process while it has
// no cores or no memory nodes.
func inheritCPUSet(dir string) error {
	if mems, err := read(dir, "cpuset.mems"); err != nil || mems != "" || dir == controllerOf(dir) {
		return err
	}
	parent := filepath.Dir(dir)
	if err := inheritCPUSet(parent); err != nil {
		return err
	}
	for _, file := range []string{"cpuset.cpus", "cpuset.mems"} {
		if own, err := read(dir, file); err == nil && own != "" {
			continue
		}
		value, err := read(parent, file)
		if err != nil {
			return err
		}
		if err := write(dir, file, value); err != nil {
			return err
		}
	}
	return nil
}

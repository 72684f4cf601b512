package main

import (
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/procfs"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/footprint"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

const (
	// Go's heap grows to 4 MiB before its first collection, and each collection
	// leaves some pages with the runtime.
	memoryAllowance = 8 * footprint.MiB
	// Idle connections to Consul and Nomad are pooled.
	connectionAllowance = 10
	// leakTimeout is longer than the driver's garbage collection, a reload in progress, and the life of an idle connection.
	leakTimeout = 2 * time.Minute
)

// holding is what one of the driver's processes holds.
type holding struct {
	footprint.Process
	connections int
	files       []string
}

func (w *world) holdings(t cluster.TB) map[int]holding {
	all := map[int]holding{}
	for _, n := range w.nodes {
		for _, p := range footprint.Driver(t, w.Cluster, n.nomad) {
			if ports, files, err := p.Descriptors(); err == nil { // it may have ended
				all[p.PID] = holding{p, len(ports), files}
			}
		}
	}
	return all
}

func (w *world) checkPluginLasted(t cluster.TB, before map[int]holding) {
	plugin := w.nodes[1].nomad.PluginPID(t)
	if _, same := before[plugin]; !same {
		t.Errorf("the second node's plugin was replaced, though no fault ended it")
	}
	t.Logf("The second node's plugin went from %.1f to %.1f MiB of private memory.",
		float64(before[plugin].Private)/footprint.MiB, float64(w.holdings(t)[plugin].Private)/footprint.MiB)
}

// checkGrowth compares the processes that have lived through every fault, such as the
// second node's plugin and the residents' shims, with how they began.
func (w *world) checkGrowth(t cluster.TB, before map[int]holding) {
	w.countLasting(leakedFile, func() (leaks []string) {
		for pid, now := range w.holdings(t) {
			if then, ok := before[pid]; ok && (len(now.files) > len(then.files) || now.connections > connectionAllowance) {
				leaks = append(leaks, fmt.Sprintf("%q has %d connections and %q, and began with %q", now.Args, now.connections, now.files, then.files))
			}
		}
		return leaks
	})
	w.countLasting(leakedMemory, func() (leaks []string) {
		for pid, now := range w.holdings(t) {
			if then, ok := before[pid]; ok && now.Private > then.Private+memoryAllowance {
				leaks = append(leaks, fmt.Sprintf("%q grew from %d to %d bytes", now.Args, then.Private, now.Private))
			}
		}
		return leaks
	})
}

// checkLeftovers runs once every job has been stopped and collected.
func (w *world) checkLeftovers(t cluster.TB) {
	w.countLasting(leakedProcess, func() []string { return w.strayProcesses(t) })
	w.countLasting(leakedMount, func() (leaks []string) {
		mounts, err := procfs.GetMounts()
		testkit.Must(t, err)
		for _, mount := range mounts {
			if w.namesAnAllocation(mount.MountPoint) {
				leaks = append(leaks, mount.MountPoint)
			}
		}
		return leaks
	})
	w.countLasting(leakedCgroup, w.cgroupsOfAllocations)
	w.countLasting(leakedRecord, func() (leaks []string) {
		for _, n := range w.nodes {
			slots, err := state.Slots(n.nomad.StateDir)
			testkit.Must(t, err)
			for _, slot := range slots {
				leaks = append(leaks, fmt.Sprint(slot))
			}
		}
		return leaks
	})
}

// countLasting counts what find still reports after leakTimeout.
func (w *world) countLasting(kind breach, find func() []string) {
	leaks := find()
	for deadline := time.Now().Add(leakTimeout); len(leaks) > 0 && time.Now().Before(deadline); leaks = find() {
		time.Sleep(500 * time.Millisecond)
	}
	for _, leak := range leaks {
		w.checker.count(kind, leak, "still there after %s", leakTimeout)
	}
}

// strayProcesses lists the driver's and the tasks', but for each node's plugin.
// Nomad's own helpers are not the driver's to end.
func (w *world) strayProcesses(t cluster.TB) (strays []string) {
	var plugins []int
	for _, n := range w.nodes {
		plugins = append(plugins, n.nomad.PluginPID(t))
	}
	agents := []string{cluster.NomadBinary(t), cluster.ConsulBinary(t)}
	if w.vault != nil {
		agents = append(agents, cluster.VaultBinary(t))
	}
	for _, p := range footprint.All(t, w.Cluster) {
		if !slices.Contains(plugins, p.PID) && !slices.ContainsFunc(agents, p.Runs) {
			strays = append(strays, fmt.Sprintf("%d %q", p.PID, p.Args))
		}
	}
	return strays
}

func (w *world) namesAnAllocation(path string) bool {
	return slices.ContainsFunc(w.allocIDs, func(id string) bool { return strings.Contains(path, id) })
}

func (w *world) cgroupsOfAllocations() (paths []string) {
	_ = filepath.WalkDir("/sys/fs/cgroup", func(path string, _ fs.DirEntry, _ error) error {
		if w.namesAnAllocation(filepath.Base(path)) {
			paths = append(paths, path)
		}
		return nil // entries come and go meanwhile
	})
	return paths
}

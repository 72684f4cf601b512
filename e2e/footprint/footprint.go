// Package footprint reads what a cluster's processes hold: memory, descriptors
// and connections. The benchmark reports these, and the soak watches them for
// leaks.
package footprint

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/prometheus/procfs"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
)

// MiB is the unit in which memory is reported.
const MiB = 1 << 20

// Process is one process at one moment.
type Process struct {
	PID  int
	Args []string
	// Private is anonymous memory in bytes: what one more such process costs.
	// Resident adds the pages of files, which processes share.
	Private, Resident uint64
	CPUSeconds        float64

	executable string
	proc       procfs.Proc
}

// All returns every process of the cluster, less those that end meanwhile.
func All(t cluster.TB, c *cluster.Cluster) []Process {
	var all []Process
	for _, pid := range c.Processes(t) {
		if p, err := Read(pid); err == nil {
			all = append(all, p)
		}
	}
	return all
}

// Driver returns the processes that run a client's plugin binary: the plugin
// and its shims.
func Driver(t cluster.TB, c *cluster.Cluster, client *cluster.NomadAgent) []Process {
	return slices.DeleteFunc(All(t, c), func(p Process) bool { return !strings.HasPrefix(p.executable, client.PluginDir+"/") })
}

// Read returns one process.
func Read(pid int) (Process, error) {
	proc, err := procfs.NewProc(pid)
	if err != nil {
		return Process{}, err
	}
	p := Process{PID: pid, proc: proc}
	if p.Args, err = proc.CmdLine(); err != nil {
		return p, err
	}
	if p.executable, err = proc.Executable(); err != nil {
		return p, err
	}
	stat, err := proc.Stat()
	if err != nil {
		return p, err
	}
	status, err := proc.NewStatus()
	p.Private, p.Resident, p.CPUSeconds = status.RssAnon, status.VmRSS, stat.CPUTime()
	return p, err
}

// Runs reports whether the process runs the program at path.
func (p Process) Runs(path string) bool {
	resolved, err := filepath.EvalSymlinks(path)
	return err == nil && resolved == p.executable
}

// Descriptors returns the remote port of each TCP socket that the process has
// open, and what each of its other descriptors refers to.
func (p Process) Descriptors() (remotePorts []int, others []string, err error) {
	targets, err := p.proc.FileDescriptorTargets()
	if err != nil {
		return nil, nil, err
	}
	// Through the process, so that the tables are those of its own namespace.
	network, err := procfs.NewFS(fmt.Sprintf("/proc/%d", p.PID))
	if err != nil {
		return nil, nil, err
	}
	v4, err := network.NetTCP() //nolint:staticcheck // netlink, its successor, would have to enter that namespace
	if err != nil {
		return nil, nil, err
	}
	v6, _ := network.NetTCP6() //nolint:staticcheck // the same; absent where IPv6 is off
	ports := map[string]int{}
	for _, socket := range append(v4, v6...) {
		ports[fmt.Sprintf("socket:[%d]", socket.Inode)] = int(socket.RemPort)
	}
	for _, target := range targets {
		if port, isTCP := ports[target]; isTCP {
			remotePorts = append(remotePorts, port)
		} else {
			others = append(others, target)
		}
	}
	return remotePorts, others, nil
}

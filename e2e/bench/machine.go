package main

import (
	"fmt"
	"runtime"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/cgroup"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// machine is what a reader needs in order to judge the figures.
type machine struct {
	CPU       string  `json:"cpu"`
	Cores     int     `json:"cores"`
	MemoryGiB float64 `json:"memory_gib"`
	Kernel    string  `json:"kernel"`
	Cgroups   string  `json:"cgroups"`
	// Load is the one-minute average before the run.
	Load   float64 `json:"load"`
	Nomad  string  `json:"nomad"`
	Consul string  `json:"consul"`
	Go     string  `json:"go"`
}

func describeMachine(t cluster.TB) machine {
	var name unix.Utsname
	testkit.Must(t, unix.Uname(&name))
	var system unix.Sysinfo_t
	testkit.Must(t, unix.Sysinfo(&system))
	m := machine{
		CPU:       runtime.GOARCH,
		Cores:     runtime.NumCPU(),
		MemoryGiB: float64(system.Totalram) * float64(system.Unit) / (1 << 30),
		Kernel:    unix.ByteSliceToString(name.Release[:]),
		Cgroups:   string(cgroup.Detect()),
		Load:      float64(system.Loads[0]) / (1 << unix.SI_LOAD_SHIFT),
		Nomad:     cluster.VersionOf(t, cluster.NomadBinary(t)).String(),
		Consul:    cluster.VersionOf(t, cluster.ConsulBinary(t)).String(),
		Go:        runtime.Version(),
	}
	proc, err := procfs.NewDefaultFS()
	testkit.Must(t, err)
	if cpus, err := proc.CPUInfo(); err == nil && len(cpus) > 0 && cpus[0].ModelName != "" {
		m.CPU = cpus[0].ModelName
	}
	return m
}

func (m machine) String() string {
	return fmt.Sprintf("Nomad %s, Consul %s, %s; %d cores of %s, %.0f GiB, Linux %s, cgroups %s, load %.1f before the run",
		m.Nomad, m.Consul, m.Go, m.Cores, m.CPU, m.MemoryGiB, m.Kernel, m.Cgroups, m.Load)
}

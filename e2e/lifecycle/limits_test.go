package lifecycle_test

import (
	"fmt"
	"os"
	"strings"
	"testing"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// holding returns a command that fills so many MiB of memory and then exits.
func holding(mib int) string {
	return fmt.Sprintf("dd if=/dev/zero of=/dev/null bs=%dM count=1 2>/dev/null", mib)
}

func limitedCluster(t *testing.T) *cluster.Cluster {
	testkit.NeedRoot(t, "to use cgroups")
	t.Parallel()
	return shared.Get(t)
}

func TestCoreLimitOnMemoryIsReportedAsOOM(t *testing.T) {
	c := limitedCluster(t)
	r := newJob("leaf", holding(32)+" && echo fits && exec "+holding(128)).submit(t, c)
	r.WaitDead(t)
	equal(t, "output", r.Stdout(), "fits\n")
	equal(t, "the exit", r.ending(t), "code=137 signal=9 oom=true")
}

func TestLimitIsMemoryMaxWhereSet(t *testing.T) {
	c := limitedCluster(t)
	j := newJob("leaf", holding(96)+" && echo fits && exec "+holding(192))
	j.task.Resources.MemoryMaxMB = new(128)
	r := j.submit(t, c)
	r.WaitDead(t)
	equal(t, "output", r.Stdout(), "fits\n")
	equal(t, "the exit", r.ending(t), "code=137 signal=9 oom=true")
}

func TestCoreLimitOnProcessesAndOpenFiles(t *testing.T) {
	c := limitedCluster(t)
	// The shell ends at the first fork that fails.
	j := newJob("leaf", "ulimit -n; for i in 1 2 3 4 5 6; do sleep 1000 & echo $i; done")
	j.task.Config["pids_limit"], j.task.Config["ulimit"] = 4, map[string]any{"nofile": 100}
	r := j.submit(t, c)
	r.WaitDead(t)
	r.WaitLog(t, "fork", 1)
	equal(t, "output", r.Stdout(), "100\n1\n2\n3\n")
}

func TestLimitOnCPUIsTheSameWeightAsUnderRawExec(t *testing.T) {
	c := limitedCluster(t)
	if !c.Client.Version.AtLeast(1, 7) {
		t.Skip("raw_exec has limits from Nomad 1.7 on")
	}
	script := `grep -q "cpu[,:].*$NOMAD_ALLOC_ID" /proc/self/cgroup && cat /sys/fs/cgroup/cpu/nomad/$NOMAD_ALLOC_ID.web/cpu.shares`
	if c.Client.Node(t).Attributes["driver.leaf.cgroups"] == "v2" {
		script = `cat "/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/cpu.weight"`
	}
	weight := func(driver string, cpu int) string {
		j := newJob(driver, script)
		j.task.Resources.CPU = &cpu
		r := j.submit(t, c)
		r.WaitLog(t, "\n", 1)
		return r.Stdout()
	}
	small, large := weight("leaf", 100), weight("leaf", 2048)
	t.Logf("the weights are %q and %q", small, large)
	equal(t, "whether the weights differ", small != large, true)
	equal(t, "the weight for cpu = 100", small, weight("raw_exec", 100))
	equal(t, "the weight for cpu = 2048", large, weight("raw_exec", 2048))
}

// Not parallel, since it takes a core from every other task.
func TestLimitToReservedCores(t *testing.T) {
	testkit.NeedRoot(t, "to use cgroups")
	j := newJob("leaf", `grep Cpus_allowed_list /proc/self/status | cut -f2; echo "$NOMAD_CPU_CORES"`)
	j.task.Resources.CPU, j.task.Resources.Cores = nil, new(1)
	r := j.submit(t, shared.Get(t))
	r.WaitDead(t)
	if lines := strings.Fields(r.Stdout()); len(lines) != 2 || lines[0] != lines[1] {
		t.Errorf("the cores allowed and the cores reserved are %q, want the same", lines)
	}
}

func TestCoreStopEndsEveryProcessAndNoOther(t *testing.T) {
	t.Parallel()
	c := shared.Get(t)
	script := `trap 'exit 0' INT; ` + detached + serving
	r := newJob("leaf", script).start(t, c)
	neighbour := newJob("leaf", script).submit(t, c)
	neighbour.waitProcesses(t, "sleep", 3)
	r.waitProcesses(t, "sleep", 3)
	r.Restart(t)
	r.WaitLog(t, "ready", 2)
	membership, err := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", r.waitProcesses(t, "sleep", 3)[0]))
	testkit.Must(t, err)
	if os.Geteuid() == 0 && c.Client.Version.AtLeast(1, 7) && !strings.Contains(string(membership), r.AllocID) {
		t.Errorf("the task has no cgroup whose removal could be seen:\n%s", membership)
	}

	r.job.Stop(t)
	equal(t, "the number of processes left", len(r.processes()), 0)
	neighbour.waitProcesses(t, "sleep", 3)

	r.Collect(t)
	cluster.Until(t, "Nomad to collect the allocation, although the neighbour's namespace has copies of its mounts", func() bool {
		mounts, _ := os.ReadFile("/proc/self/mountinfo")
		_, err := os.Stat(r.AllocDir)
		return err != nil && !strings.Contains(string(mounts), r.AllocID)
	})
	for line := range strings.Lines(string(membership)) {
		if fields := strings.Split(strings.TrimSpace(line), ":"); strings.Contains(line, r.AllocID) {
			dir := "/sys/fs/cgroup/" + fields[1] + fields[2]
			cluster.Until(t, "the removal of "+dir, func() bool { _, err := os.Stat(dir); return err != nil })
		}
	}
}

func TestCoreStatistics(t *testing.T) {
	t.Parallel()
	c := shared.Get(t)
	// dd fills its buffer, and then waits for a reader that never reads.
	r := newJob("leaf", `dd if=/dev/zero bs=32M count=1 | sleep 1000 & echo ready
		while sleep 0.2; do i=0; while [ $i -lt 10000 ]; do i=$((i+1)); done; done`).start(t, c)
	cluster.Eventually(t, "statistics", func() error {
		usage, err := c.Nomad.Allocations().Stats(&nomad.Allocation{ID: r.AllocID}, nil)
		if err != nil {
			return err
		}
		memory, cpu := usage.ResourceUsage.MemoryStats, usage.ResourceUsage.CpuStats
		if memory.RSS < 32<<20 || memory.RSS > 64<<20 || cpu.Percent <= 0 || cpu.TotalTicks <= 0 {
			return fmt.Errorf("memory %+v, CPU %+v", memory, cpu)
		}
		return nil
	})
}

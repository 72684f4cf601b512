package cluster

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

const detachingJob = `
job "detach" {
  group "g" {
    network {
      port "http" {}
    }
    service {
      name = "detach"
      port = "http"
    }
    task "t" {
      driver = "raw_exec"
      config {
        command = "/bin/sh"
        args    = ["-c", "setsid sleep 600 & echo started; exec sleep 600"]
      }
    }
  }
}`

// The other suites trust the harness to clean up after them.
func TestClusterLeavesNothingBehind(t *testing.T) {
	c := Start(t, Config{ConsulClient: true, ConsulACL: true, NomadACL: true, Client: NomadConfig{NoPlugin: true}})
	task := c.Run(t, detachingJob).Task(t, "t")
	task.WaitLog(t, "started", 1)
	c.RotateCA(t)
	c.Client.Kill(t) // orphans the task, its executor and its log collector
	for _, cgroup := range cgroupsOf([]string{task.AllocID}) {
		// Under cgroup v1, a shim that is ending its task can freeze it just before being killed itself.
		if state := filepath.Join(cgroup, "freezer.state"); unix.Access(state, unix.W_OK) == nil {
			freezer := c.Spawn(t, "freezer", Host{}, "timeout", "120", "sh", "-c", `while echo FROZEN >"$0"; do echo; done`, state)
			Until(t, "the task to be frozen", func() bool { return freezer.Log() != "" })
		}
	}
	pids := c.Processes(t)
	if mounts, _ := mountsUnder(c.Dir); os.Geteuid() == 0 && len(mounts) == 0 {
		t.Error("the task has no mounts, so their removal would go untested")
	}

	testkit.Must(t, c.close())

	for _, pid := range pids {
		if syscall.Kill(pid, 0) == nil {
			t.Errorf("process %d is left", pid)
		}
	}
	if mounts, err := os.ReadFile("/proc/self/mounts"); err != nil || strings.Contains(string(mounts), c.Dir) {
		t.Errorf("mounts under %s are left (%v):\n%s", c.Dir, err, mounts)
	}
	if cgroups := cgroupsOf([]string{task.AllocID}); len(cgroups) > 0 {
		t.Errorf("cgroups are left: %v", cgroups)
	}
	if _, err := os.Stat(c.Dir); !os.IsNotExist(err) {
		t.Errorf("%s is left: %v", c.Dir, err)
	}
}

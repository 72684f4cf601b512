// Package lifecycle_test holds the driver against raw_exec, and against crashes,
// limits and hostile tasks, on real agents.
//
// The tests share one cluster. Those that disturb its client are not parallel,
// so they run first and alone.
package lifecycle_test

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	nomad "github.com/hashicorp/nomad/api"
	"github.com/prometheus/procfs"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestMain(m *testing.M) { cluster.Main(m) }

const (
	agentSecret = "the-agents-own-secret"
	// idle is the end of a script that waits, and runs its traps at once.
	idle = "while :; do sleep 1000 & wait $!; done"
	// serving is a script that says so and waits, until Nomad stops it.
	serving = "echo ready; " + idle
	// detached leaves processes in a new session, orphaned, and deaf to signals.
	detached = `setsid sleep 1000 & (sh -c 'trap "" INT TERM HUP; setsid sleep 1000 &' &); `
)

var shared = cluster.Shared{
	Config: cluster.Config{
		Proxy:     true,
		ServerHCL: "server {\n default_scheduler_config { memory_oversubscription_enabled = true }\n}",
		Client: cluster.NomadConfig{
			Plugin: pluginSettings(),
			Env:    []string{"CONSUL_HTTP_TOKEN=" + agentSecret},
			HCL: `telemetry { publish_allocation_metrics = true }
				client {
					host_volume "files" { path = "@BIN@" }
				}`,
		},
	},
	// As Nomad makes it where nobody has made it first.
	Setup: func(t cluster.TB, c *cluster.Cluster) { testkit.Must(t, os.Chmod(c.Client.DataDir, 0o700)) },
}

func pluginSettings() string {
	if os.Geteuid() != 0 {
		return "unveil_by_task = true"
	}
	return "unveil_by_task = true\nallow_users = [\"nobody\", \"root\"]"
}

var jobCount atomic.Int32

// job is a job of one task, which is neither restarted nor rescheduled.
type job struct {
	*nomad.Job
	group *nomad.TaskGroup
	task  *nomad.Task
}

func newJob(driver, script string) job {
	task := &nomad.Task{
		Name: "web", Driver: driver,
		Config:    map[string]any{"command": "/bin/sh", "args": []string{"-c", script}},
		Resources: &nomad.Resources{CPU: new(200), MemoryMB: new(64)},
		LogConfig: &nomad.LogConfig{MaxFiles: new(1), MaxFileSizeMB: new(5)},
	}
	if driver == "leaf" {
		task.Config["service"], task.Config["change_mode"] = "web", "noop"
	}
	group := &nomad.TaskGroup{
		Name: new("group"), Tasks: []*nomad.Task{task},
		RestartPolicy:    &nomad.RestartPolicy{Attempts: new(0), Mode: new("fail"), Delay: new(10 * time.Millisecond)},
		ReschedulePolicy: &nomad.ReschedulePolicy{Attempts: new(0), Unlimited: new(false)},
		EphemeralDisk:    &nomad.EphemeralDisk{SizeMB: new(10)},
	}
	id := fmt.Sprintf("%s-%d", driver, jobCount.Add(1))
	return job{&nomad.Job{ID: &id, Type: new("batch"), TaskGroups: []*nomad.TaskGroup{group}}, group, task}
}

// run is a job that has been submitted.
type run struct {
	*cluster.Task
	job *cluster.Job
	c   *cluster.Cluster
}

func (j job) submit(t testing.TB, c *cluster.Cluster) run {
	t.Helper()
	submitted := c.Submit(t, j.Job)
	if j.ParameterizedJob != nil {
		launch, _, err := c.Nomad.Jobs().Dispatch(*j.ID, nil, []byte("payload"), "", nil)
		testkit.Must(t, err)
		submitted = c.Adopt(t, submitted.Namespace, launch.DispatchedJobID)
	}
	return run{submitted.Task(t, j.task.Name), submitted, c}
}

// start submits the job and waits for its script to print "ready".
func (j job) start(t testing.TB, c *cluster.Cluster) run {
	t.Helper()
	r := j.submit(t, c)
	r.WaitRunning(t)
	r.WaitLog(t, "ready", 1)
	return r
}

func (r run) signal(t testing.TB, name string) {
	t.Helper()
	testkit.Must(t, r.c.Nomad.Allocations().Signal(&nomad.Allocation{ID: r.AllocID}, nil, r.Name, name))
}

// exec runs a script as nomad alloc exec does.
func (r run) exec(t testing.TB, script string) (output string, code int) {
	t.Helper()
	var stdout, stderr bytes.Buffer
	code, err := r.c.Nomad.Allocations().Exec(t.Context(), r.Alloc(t), r.Name, false, []string{"/bin/sh", "-c", script},
		strings.NewReader(""), &stdout, &stderr, nil, nil)
	testkit.Must(t, err)
	return strings.TrimSpace(stdout.String() + stderr.String()), code
}

// ending describes the task's last exit as nomad alloc status has it.
func (r run) ending(t testing.TB) string {
	t.Helper()
	exits := r.Events(t, nomad.TaskTerminated)
	if len(exits) == 0 {
		return "no exit"
	}
	details := exits[len(exits)-1].Details
	return fmt.Sprintf("code=%s signal=%s oom=%s", details["exit_code"], details["signal"], details["oom_killed"])
}

// processes lists the task's own processes by what they run.
func (r run) processes() map[int]string {
	found := map[int]string{}
	paths, _ := filepath.Glob("/proc/[0-9]*")
	for _, path := range paths {
		if environment, _ := os.ReadFile(path + "/environ"); bytes.Contains(environment, []byte("NOMAD_ALLOC_ID="+r.AllocID)) {
			pid, _ := strconv.Atoi(filepath.Base(path))
			name, _ := os.ReadFile(path + "/comm")
			found[pid] = strings.TrimSpace(string(name))
		}
	}
	return found
}

// waitProcesses waits until the task has n processes that run the named program.
func (r run) waitProcesses(t testing.TB, program string, n int) (pids []int) {
	t.Helper()
	cluster.Eventually(t, fmt.Sprintf("%d of %s", n, program), func() error {
		all := r.processes()
		pids = nil
		for pid, name := range all {
			if name == program {
				pids = append(pids, pid)
			}
		}
		if len(pids) != n {
			return fmt.Errorf("the task has %v", all)
		}
		return nil
	})
	return pids
}

// shim returns the parent of the task's shell.
func (r run) shim(t testing.TB) int {
	t.Helper()
	shell, err := procfs.NewProc(r.waitProcesses(t, "sh", 1)[0])
	testkit.Must(t, err)
	stat, err := shell.Stat()
	testkit.Must(t, err)
	return stat.PPID
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s is %#v, want %#v", what, got, want)
	}
}

package lifecycle_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestDifferencesFromRawExec(t *testing.T) {
	testkit.NeedRoot(t, "to run tasks as other users")
	t.Parallel()
	c := shared.Get(t)
	if !c.Client.Version.AtLeast(1, 8) {
		t.Skip("Nomad has alloc_mounts_dir and dynamic users from 1.8 on")
	}
	start := func(driver string) run {
		j := newJob(driver, serving)
		j.group.Networks = []*nomad.NetworkResource{{DNS: &nomad.DNSConfig{Searches: []string{"example.test"}}}}
		return j.start(t, c)
	}
	raw, leaf := start("raw_exec"), start("leaf")
	uid, _ := leaf.exec(t, "id -u")
	alias := filepath.Join(filepath.Dir(c.Client.DataDir), "alloc_mounts", leaf.AllocID+"-web")
	for script, want := range map[string][2]string{
		"id -u":                                 {"0", uid},
		`echo "$NOMAD_TASK_DIR"`:                {raw.Path("local"), alias + "/local"},
		"grep -c example.test /etc/resolv.conf": {"0", "1"},
		"test -d alloc/logs && echo there":      {"", "there"},
	} {
		got := [2]string{}
		got[0], _ = raw.exec(t, script)
		got[1], _ = leaf.exec(t, script)
		equal(t, script+" under raw_exec and leaf", got, want)
	}
	variables, _ := leaf.exec(t, `echo "$USER $LOGNAME $HOME $TMPDIR"`)
	equal(t, "the user's variables", variables, fmt.Sprintf("nomad-%s nomad-%[1]s %s %[2]s/tmp", uid, alias))
	name, err := os.ReadFile(fmt.Sprintf("/proc/%d/comm", leaf.shim(t)))
	testkit.Must(t, err)
	equal(t, "the shim's name", string(name), "leaf-shim\n")

	cluster.Eventually(t, "statistics, by process only under raw_exec", func() error {
		for _, r := range []run{raw, leaf} {
			usage, err := c.Nomad.Allocations().Stats(&nomad.Allocation{ID: r.AllocID}, nil)
			if err != nil {
				return err
			}
			if task := usage.Tasks["web"]; task == nil || (len(task.Pids) > 0) != (r == raw) {
				return fmt.Errorf("%s has %+v", r.job.ID, task)
			}
		}
		return nil
	})
}

func TestKeysOfRawExecThatAreNotOffered(t *testing.T) {
	t.Parallel()
	c := shared.Get(t)
	runs := map[string]run{}
	for key, value := range map[string]any{
		"cgroup_v1_override": map[string]string{"pids": "custom"}, "cgroup_v2_override": "custom.slice", "oom_score_adj": 500,
	} {
		j := newJob("leaf", serving)
		j.task.Config[key] = value
		runs[key] = j.submit(t, c)
	}
	for key, r := range runs {
		equal(t, "whether the task failed", r.WaitDead(t).Failed, true)
		r.WaitEvent(t, key)
	}
}

// Nomad names the task's mount point after the allocation and the task.
func TestTaskNameIsBoundedByItsMountPoint(t *testing.T) {
	testkit.NeedRoot(t, "for Nomad to mount")
	t.Parallel()
	c := shared.Get(t)
	if !c.Client.Version.AtLeast(1, 8) {
		t.Skip("Nomad has alloc_mounts_dir from 1.8 on")
	}
	submit := func(driver string, length int) run {
		j := newJob(driver, "echo ran")
		j.task.Name = strings.Repeat("n", length)
		return j.submit(t, c)
	}
	raw, longest, beyond := submit("raw_exec", 219), submit("leaf", 218), submit("leaf", 219)
	raw.WaitLog(t, "ran", 1)
	longest.WaitLog(t, "ran", 1)
	equal(t, "whether the task failed", beyond.WaitDead(t).Failed, true)
	beyond.WaitEvent(t, "file name too long")
}

func TestExitEndsWhatTheTaskLeftBehind(t *testing.T) {
	t.Parallel()
	r := newJob("leaf", detached+responsive).start(t, shared.Get(t))
	r.waitProcesses(t, "sleep", 3)
	r.signal(t, "SIGUSR2")
	r.WaitDead(t)
	equal(t, "the exit", r.ending(t), "code=23 signal=0 oom=false")
	equal(t, "the number of processes left", len(r.processes()), 0)
}

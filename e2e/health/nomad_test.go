package health

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// These tests pin down what Nomad does, since the manual's promises depend on it.

func TestNomadFailsTasksIfItCannotRelaunchThePlugin(t *testing.T) {
	t.Parallel()
	n := newNode(t, setup{})
	job, tasks := n.run(n.parse(nomad.JobTypeService, sleeper("running"), supplier("files")))
	process, files := tasks[0], tasks[1]

	plugin := n.PluginDir + "/nomad-driver-leaf"
	testkit.Must(t, os.Rename(plugin, n.dir+"/away"))
	n.KillPlugin(t)
	for _, task := range tasks {
		if !task.WaitDead(t).Failed {
			t.Fatalf("%s did not fail", task.Name)
		}
	}
	testkit.Must(t, os.Rename(n.dir+"/away", plugin))

	// Without a plugin, Nomad can end the process only through its cgroup.
	n.await(0, "status to tell what is left", func() error {
		if n.hasProcessOf(process) {
			return cmp.Or(n.shows("stopped", files), n.shows("orphaned", process), n.says("status", 1, ` ORPHANED `))
		}
		return cmp.Or(n.shows("stopped", files, process), n.says("status", 0, `\AAlloc `))
	})
	t.Logf("the process outlived its task: %t", n.hasProcessOf(process))

	job.Stop(t)
	n.collect(process)
	n.collect(files)
	n.wantNoSlots()
	if n.hasProcessOf(process) {
		t.Error("the process has outlived its allocation")
	}
}

func (n *node) hasProcessOf(task *cluster.Task) bool {
	return slices.ContainsFunc(n.c.Processes(n.t), func(pid int) bool {
		environment, _ := os.ReadFile(fmt.Sprintf("/proc/%d/environ", pid)) // it may have ended
		return strings.Contains(string(environment), "NOMAD_ALLOC_ID="+task.AllocID)
	})
}

func TestNomadStopsASystemJobThatIsChangedWhileTheDriverIsUnhealthy(t *testing.T) {
	t.Parallel()
	n := newNode(t, setup{proxy: true})
	spec := n.parse(nomad.JobTypeSystem, sleeper("running"))
	job, tasks := n.run(spec)
	_, untouched := n.run(n.parse(nomad.JobTypeSystem, sleeper("untouched")))
	spec.Priority = new(55)
	n.c.Submit(t, spec)
	cluster.Eventually(t, "a healthy node to take the change in place", func() error {
		if alloc := tasks[0].Alloc(t); *alloc.Job.Priority != 55 || alloc.DesiredStatus != nomad.AllocDesiredStatusRun {
			return fmt.Errorf("the allocation has priority %d, and is to %s", *alloc.Job.Priority, alloc.DesiredStatus)
		}
		return nil
	})

	n.proxy.Down()
	n.await(0, "Nomad to see the outage", func() error { return n.fingerprint(false) })
	testkit.Must(t, matches(n.c.NomadCLI(t, "node", "status", "-verbose", n.id()), `^leaf +true +false +.*from Consul at`))

	spec.Priority = new(60)
	n.c.Submit(t, spec)
	tasks[0].WaitDead(t)
	cluster.Eventually(t, "Nomad to have placed no other", func() error {
		allocs, _, err := n.c.Nomad.Jobs().Allocations(job.ID, false, nil)
		if len(allocs) != 1 {
			return errors.Join(err, fmt.Errorf("there are %d allocations", len(allocs)))
		}
		return err
	})

	n.proxy.Restore()
	next := job.Task(t, "running")
	next.WaitRunning(t)
	if next.AllocID == tasks[0].AllocID {
		t.Error("the stopped allocation runs again")
	}
	if state := untouched[0].WaitRunning(t); state.Restarts > 0 {
		t.Errorf("the job that was not changed is %s after %d restarts", state.State, state.Restarts)
	}
}

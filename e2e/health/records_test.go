package health

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func (n *node) records() []string {
	files, err := filepath.Glob(n.stateDir + "/tasks/*/record.json")
	testkit.Must(n.t, err)
	return files
}

func (n *node) collect(task *cluster.Task) {
	n.t.Helper()
	cluster.Eventually(n.t, "Nomad to collect the allocation", func() error {
		refusal := n.API.Allocations().GC(&nomad.Allocation{ID: task.AllocID}, nil) // an error even when it is done
		if _, err := os.Stat(task.AllocDir); err == nil {
			return errors.Join(errors.New("its directory is there"), refusal)
		}
		return nil
	})
}

func (n *node) wantNoSlots() {
	n.t.Helper()
	n.await(0, "state_dir to hold no task", func() error {
		if left, err := os.ReadDir(n.stateDir + "/tasks"); err != nil || len(left) > 0 {
			return cmp.Or(err, fmt.Errorf("it holds %v", left))
		}
		return nil
	})
}

func TestEmptiedStateDirIsRepaired(t *testing.T) {
	t.Parallel()
	n := newNode(t, setup{})
	_, tasks := n.run(n.parse(nomad.JobTypeService, sleeper("running"), supplier("files")))
	entries, err := filepath.Glob(n.stateDir + "/*")
	testkit.Must(t, err)
	for _, entry := range entries {
		testkit.Must(t, os.RemoveAll(entry))
	}
	// A signal has the shim make its directory again, ahead of the record.
	testkit.Must(t, n.c.Nomad.Allocations().Signal(&nomad.Allocation{ID: tasks[0].AllocID}, nil, "running", "SIGCONT"))

	n.await(20*time.Second, "the socket and the records to return", func() error {
		if files := n.records(); len(files) != len(tasks) {
			return fmt.Errorf("the records are %q", files)
		}
		return n.saidToWork()
	})
	for _, task := range tasks {
		if !n.renews(task) {
			t.Errorf("%s does not renew", task.Name)
		}
	}
}

func TestDamagedRecordIsWrittenAgainOrGoesWithItsAllocation(t *testing.T) {
	t.Parallel()
	n := newNode(t, setup{})
	job, tasks := n.run(n.parse(nomad.JobTypeService, sleeper("running")))
	damage := func() { testkit.Must(t, os.Truncate(n.records()[0], 1000)) }

	damage()
	n.await(20*time.Second, "the record to be written again", n.saidToWork)

	job.Stop(t)
	n.KillPlugin(t) // so that no plugin remembers the task
	damage()
	testkit.Must(t, n.says("status", 1, `^Warning: read record `))
	n.await(0, "doctor to name the record", func() error { return n.says("doctor", 0, `^warn  state_dir +read record `) })
	n.collect(tasks[0])
	n.wantNoSlots()
}

func TestTasksThatStopWhileStateDirIsFullAreStopped(t *testing.T) {
	t.Parallel()
	n := newNode(t, setup{tmpfs: "size=1m"})
	// A supplier comes first, since the end of a shim frees some room.
	files, suppliers := n.run(n.parse(nomad.JobTypeService, supplier("files")))
	process, sleepers := n.run(n.parse(nomad.JobTypeService, sleeper("running")))
	n.fillStateDir()
	files.Stop(t)
	process.Stop(t)
	testkit.Must(t, n.shows("stopped", suppliers[0], sleepers[0]))

	n.freeStateDir()
	n.await(20*time.Second, "the records to catch up", func() (err error) {
		for _, file := range n.records() {
			text, _ := os.ReadFile(file)
			if matches(string(text), `"stopped":true`) != nil {
				err = errors.Join(err, fmt.Errorf("%s says that its task runs", file))
			}
		}
		return err
	})
	n.Stop(t)
	testkit.Must(t, n.shows("stopped", suppliers[0], sleepers[0]))
}

// The plugin cannot make its socket there, so the commands must look for themselves.
func TestStateDirThatIsReadOnlyFromTheStart(t *testing.T) {
	t.Parallel()
	n := newNode(t, setup{tmpfs: "size=1m"})
	n.Stop(t)
	remount(syscall.MS_RDONLY)(n)
	n.Launch(t)
	const reason = `state_dir \S+ is on a read-only file system`
	n.await(30*time.Second, "Nomad to see the fault", func() error { return n.fingerprint(false, reason) })
	testkit.Must(t, errors.Join(n.says("status", 1, reason), n.says("doctor", 1, `^FAIL  state_dir +`+reason)))

	remount(0)(n)
	n.await(20*time.Second, "all to see the repair", func() error {
		return cmp.Or(n.fingerprint(true), n.says("status", 0, `\ANo certificates`))
	})
}

// It has the cluster to itself, since a power failure ends every stray process.
func TestJobThatIsStoppedWhileTheNodeIsOffIsStopped(t *testing.T) {
	testkit.NeedRoot(t, "gives a client a new boot ID")
	n := newNode(t, setup{})
	job, tasks := n.run(n.parse(nomad.JobTypeService, sleeper("running"), supplier("files")))
	testkit.Must(t, n.shows("ok", tasks...))

	n.PowerOff(t)
	_, _, err := n.c.Nomad.Jobs().Deregister(job.ID, false, nil)
	testkit.Must(t, err)
	testkit.Must(t, n.shows("stopped", tasks...))

	n.Start(t)
	job.Stop(t)
	testkit.Must(t, errors.Join(n.shows("stopped", tasks...), n.says("status", 0)))
}

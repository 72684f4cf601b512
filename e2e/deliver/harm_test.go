package deliver_test

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"testing"
	"time"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// slowReader takes two seconds to install its signal handler. It adds a line to
// local/starts at once.
func slowReader(name string) string {
	return sibling(name, "raw_exec", "", "/bin/sh", "-c", "echo >>local/starts; sleep 2; exec @BIN@/reader")
}

// wantSignalHeldAfterRestart renews just after the slowReader app has restarted,
// before Nomad's servers can know of that.
func wantSignalHeldAfterRestart(t *testing.T, c *cluster.Cluster, certs, app *cluster.Task) {
	t.Helper()
	waitLoaded(t, app, "start", certs)
	renew(t, c, certs)
	waitLoaded(t, app, "hangup", certs) // so the first start is too long ago to hold a signal

	testkit.Must(t, c.Nomad.Allocations().Restart(&nomad.Allocation{ID: app.AllocID}, app.Name, nil))
	cluster.Eventually(t, "the sibling's second start", func() error {
		if starts := app.ReadFile(t, "local/starts"); len(starts) < 2 {
			return errors.New("it has started once")
		}
		return nil
	})
	renew(t, c, certs)
	app.WaitState(t, "to get the signal", func(*nomad.TaskState) bool { return strings.Count(app.Stdout(), "hangup") == 2 })
	waitLoaded(t, app, "hangup", certs)
}

func TestCoreSignalWaitsForASiblingThatHasJustRestarted(t *testing.T) {
	c := sharedCluster(t)
	job := c.Run(t, jobOf("restarting", service, supplier("certs", sidecar, deliver("app", "signal")), slowReader("app")))
	wantSignalHeldAfterRestart(t, c, job.Task(t, "certs"), job.Task(t, "app"))
}

func TestSiblingThatStartsWithTheNewFilesIsNotReloaded(t *testing.T) {
	c := sharedCluster(t)
	job := c.Run(t, jobOf("pending", batch,
		supplier("certs", sidecar, `splay = "3s"`, deliver("restarted", "restart"), deliver("signalled", "signal")),
		gate(), reader("restarted"), reader("signalled")))
	certs, restarted, signalled := job.Task(t, "certs"), job.Task(t, "restarted"), job.Task(t, "signalled")
	certs.WaitRunning(t)

	renewToALaterExpiry(t, c, certs)
	open(t, job)
	waitLoaded(t, restarted, "start", certs)
	waitLoaded(t, signalled, "start", certs)
	if status := waitNoReloadIsOwed(t, c, certs); status.Reloads.OK > 0 {
		t.Errorf("%d reloads, want none", status.Reloads.OK)
	}
	wantLoads(t, restarted, 1)
	wantLoads(t, signalled, 1)

	renew(t, c, certs)
	waitLoaded(t, restarted, "start", certs)
	waitLoaded(t, signalled, "hangup", certs)
	wantNoDriverEvents(t, certs)
}

func TestNoReloadIsOwedToAPoststopSibling(t *testing.T) {
	c := sharedCluster(t)
	job := c.Run(t, jobOf("poststop", service,
		supplier("certs", sidecar, deliver("after", "signal")),
		sibling("app", "raw_exec", "", "/bin/sleep", "600"),
		sibling("after", "raw_exec", `lifecycle { hook = "poststop" }`, "@BIN@/reader", "-once")))
	certs := job.Task(t, "certs")
	certs.WaitRunning(t)

	renewToALaterExpiry(t, c, certs)
	waitNoReloadIsOwed(t, c, certs)
	wantNoDriverEvents(t, certs)
}

func TestPrestartSupplierThatExitsAtOnceIsAlwaysWarned(t *testing.T) {
	c := sharedCluster(t)
	const count = 5
	spec := c.Parse(t, jobOf("brief", batch,
		supplier("certs", `lifecycle { hook = "prestart" }`, `command = "/bin/true"`, `change_mode = "noop"`, deliver("app", "noop")),
		reader("app", "-once")))
	spec.TaskGroups[0].Count = new(count)
	job := c.Submit(t, spec)
	for _, app := range job.Tasks(t, "app", count) {
		app.WaitDead(t)
	}
	for _, certs := range job.Tasks(t, "certs", count) {
		if warnings := certs.Events(t, "will not be renewed once this task ends"); len(warnings) != 1 {
			t.Errorf("allocation %s has %d warnings, want 1", certs.AllocID, len(warnings))
		}
	}
}

// wantNoKeyFor reads as anyone with read-fs can, since Nomad guards only the
// secrets/ of real tasks.
func wantNoKeyFor(t *testing.T, c *cluster.Cluster, certs *cluster.Task, name string) {
	t.Helper()
	out, _ := c.NomadCommand(t, "alloc", "fs", certs.AllocID, name+"/secrets/tls/key.pem").CombinedOutput()
	if !strings.Contains(string(out), "no such file") {
		t.Errorf("alloc fs printed %d bytes for the key of %q, want no such file", len(out), name)
	}
}

func TestWithoutNomadsAPIFilesThatNoTaskTakesAreWithdrawn(t *testing.T) {
	c := sharedCluster(t)
	client := c.AddNomad(t, cluster.NomadConfig{
		HCL:    `datacenter = "no-api"`,
		Plugin: fmt.Sprintf(`nomad { address = "127.0.0.1:%d" }`, cluster.FreePort(t)),
	})
	client.WaitReady(t)
	spec := c.Parse(t, jobOf("no-api", service, supplier("certs", sidecar, deliver("typo", "noop"), deliver("late", "noop")), gate(),
		sibling("late", "raw_exec", "", "/bin/sh", "-c", "until [ -e secrets/tls/key.pem ]; do sleep 0.2; done; exec @BIN@/reader")))
	spec.Datacenters = []string{"no-api"}
	job := c.Submit(t, spec)
	certs, late := job.Task(t, "certs"), job.Task(t, "late")
	late.ReadFile(t, "secrets/tls/key.pem")

	cluster.Within(t, 45*time.Second, "the files to be withdrawn", func() error {
		for _, name := range []string{"typo", "late"} {
			if _, err := os.Lstat(certs.AllocDir + "/" + name + "/secrets/tls"); !errors.Is(err, fs.ErrNotExist) {
				return fmt.Errorf("those of %q are there", name)
			}
		}
		return nil
	})
	certs.WaitEvent(t, `No task "typo" has started`)

	// A new plugin does not put them back, and still gives them to a task that appears.
	client.KillPlugin(t)
	client.PluginPID(t)
	open(t, job)
	waitLoaded(t, late, "start", certs)
	wantNoKeyFor(t, c, certs, "typo")
}

func TestReloadIsStillOwedWhenTheSupplierRestartsWithoutItsRecord(t *testing.T) {
	c := sharedCluster(t)
	client := c.AddNomad(t, cluster.NomadConfig{HCL: `datacenter = "lost-record"`, Plugin: `issuer = "servers"`})
	client.WaitReady(t)
	spec := c.Parse(t, jobOf("lost-record", service, supplier("certs", sidecar, deliver("app", "signal")), reader("app")))
	spec.Datacenters = []string{"lost-record"}
	job := c.Submit(t, spec)
	certs, app := job.Task(t, "certs"), job.Task(t, "app")
	waitLoaded(t, app, "start", certs)
	before := certs.Certificate(t)

	client.Stop(t)
	testkit.Must(t, os.RemoveAll(client.StateDir))
	testkit.Must(t, os.RemoveAll(certs.Path("secrets/tls"))) // so that Nomad must start the supplier again
	client.Start(t)

	certs.WaitNewCertificate(t, before)
	waitLoaded(t, app, "hangup", certs)
	wantLoads(t, app, 2)
}

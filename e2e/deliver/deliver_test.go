package deliver_test

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// Delivery rests on a marker file and on the wording of errors, neither of
// which Nomad documents, so this runs on every supported release.
func TestCoreSiblingsStartWithTheirFilesAndReloadOnce(t *testing.T) {
	c := sharedCluster(t)
	job := c.Run(t, jobOf("core", service,
		supplier("certs", sidecar, `splay = "0s"`,
			deliver("signalled", "signal", `change_signal = "SIGUSR1"`), deliver("restarted", "restart")),
		reader("signalled"),
		sibling("restarted", "exec", "", "@BIN@/reader")))
	certs, signalled, restarted := job.Task(t, "certs"), job.Task(t, "signalled"), job.Task(t, "restarted")

	for _, task := range []*cluster.Task{signalled, restarted} {
		waitLoaded(t, task, "start", certs)
		wantOurMount(t, task)
		wantNothingBeneathMount(t, task)
		key, err := os.Stat(task.Path("secrets/tls/key.pem"))
		testkit.Must(t, err)
		if uid := key.Sys().(*syscall.Stat_t).Uid; uid != nobody || key.Mode() != 0o600 {
			t.Errorf("the key of task %s has uid %d and mode %v, want %d and 0600", task.Name, uid, key.Mode(), nobody)
		}
	}
	wantNoKeyOnDisk(t, signalled)
	wantKeyHiddenFromAPI(t, c, signalled)

	for range 2 {
		renew(t, c, certs)
		waitLoaded(t, signalled, syscall.SIGUSR1.String(), certs)
		waitLoaded(t, restarted, "start", certs)
	}
	wantNoDriverEvents(t, certs)
	wantLoads(t, signalled, 3)
	wantLoads(t, restarted, 3)
	collect(t, c, job, certs)
}

func TestCoreMistypedNameIsReportedAndLeavesNoMount(t *testing.T) {
	c := sharedCluster(t)
	job := c.Run(t, jobOf("typo", service,
		supplier("certs", sidecar, deliver("ap", "signal"), deliver("app", "signal")), reader("app")))
	certs := job.Task(t, "certs")

	certs.WaitEvent(t, `no task "ap"`)
	waitLoaded(t, job.Task(t, "app"), "start", certs)
	if _, err := os.Stat(certs.AllocDir + "/ap"); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("the mistyped name's directory: %v, want it gone", err)
	}
	collect(t, c, job, certs)
}

func TestTwentySiblingsSucceedFirstTimeWithConsulSlowed(t *testing.T) {
	c := ownCluster(t, cluster.Config{Proxy: true})
	const count, delay = 20, 2 * time.Second
	c.Proxy.Delay(delay)

	spec := c.Parse(t, jobOf("slow", batch, supplier("certs", sidecar, deliver("app", "noop")), reader("app", "-once")))
	spec.TaskGroups[0].Count = new(count)
	for _, app := range c.Submit(t, spec).Tasks(t, "app", count) {
		state := app.WaitDead(t)
		if state.Failed || state.Restarts > 0 {
			t.Errorf("allocation %s: failed %t after %d restarts: %s", app.AllocID, state.Failed, state.Restarts, app.Stderr())
		}
		if held := state.StartedAt.Sub(time.Unix(0, *app.Alloc(t).Job.SubmitTime)); held < delay {
			t.Errorf("allocation %s started after %v, so Consul was not slow", app.AllocID, held)
		}
		app.WaitLog(t, "start: serial", 1)
	}
}

func TestBatchJobCompletesAndItsPoststopTaskHasFiles(t *testing.T) {
	c := sharedCluster(t)
	job := c.Run(t, jobOf("batch", batch,
		supplier("certs", sidecar, deliver("app", "signal"), deliver("after", "noop")),
		reader("app", "-once"),
		sibling("after", "raw_exec", `lifecycle { hook = "poststop" }`, "@BIN@/reader", "-once")))
	certs := job.Task(t, "certs")

	waitLoaded(t, job.Task(t, "after"), "start", certs)
	cluster.Eventually(t, "the allocation to complete", func() error {
		if status := certs.Alloc(t).ClientStatus; status != nomad.AllocClientStatusComplete {
			return fmt.Errorf("it is %s", status)
		}
		return nil
	})
	wantNoDriverEvents(t, certs)
	collect(t, c, job, certs)
}

func TestSupplierHasNoProcessAndRestartsWithoutItsSibling(t *testing.T) {
	c := sharedCluster(t)
	job := c.Run(t, jobOf("supplier", service, supplier("certs", sidecar, deliver("app", "signal")), reader("app")))
	certs, app := job.Task(t, "certs"), job.Task(t, "app")
	waitLoaded(t, app, "start", certs)
	certs.WaitRunning(t)

	out, err := c.NomadCommand(t, "alloc", "exec", "-i=false", "-task", "certs", certs.AllocID, "/bin/true").CombinedOutput()
	if err == nil || !strings.Contains(string(out), "only supplies certificate files") {
		t.Errorf("alloc exec: %v: %s, want a refusal with its reason", err, out)
	}

	certs.Restart(t)
	renew(t, c, certs)
	waitLoaded(t, app, "hangup", certs)
	wantLoads(t, app, 2)
	wantOurMount(t, app)
}

// Without the marker Nomad behaves as a release that no longer knew it would.
func TestFilesAreWrittenAgainIfNomadMountsOverThem(t *testing.T) {
	c := sharedCluster(t)
	job := c.Run(t, jobOf("covered", service, supplier("certs", sidecar, deliver("app", "noop")), gate(),
		sibling("app", "raw_exec", "", "/bin/sh", "-c", "until [ -e secrets/tls/key.pem ]; do sleep 0.2; done; exec @BIN@/reader")))
	certs, app := job.Task(t, "certs"), job.Task(t, "app")
	certs.WaitRunning(t)

	testkit.Must(t, os.Remove(app.Path("secrets/.nomad-mount")))
	open(t, job)
	certs.WaitEvent(t, "mounted over")
	waitLoaded(t, app, "start", certs)
	if mounts := mountsUnder(t, app.Path("secrets")); len(mounts) != 2 {
		t.Fatalf("secrets/ has %d mounts, want Nomad's over ours", len(mounts))
	}
	collect(t, c, job, certs)
}

func TestSiblingGetsTheSpaceOfItsSecretsResource(t *testing.T) {
	c := sharedCluster(t)
	if !c.Client.Version.AtLeast(1, 9) {
		t.Skip("this Nomad has no resources.secrets")
	}
	job := c.Run(t, jobOf("roomy", service, supplier("certs", sidecar, deliver("app", "noop")),
		sibling("app", "raw_exec", "resources { secrets = 3 }", "@BIN@/reader")))
	app := job.Task(t, "app")
	app.WaitRunning(t)
	cluster.Eventually(t, "room for 2 MiB", func() error {
		return os.WriteFile(app.Path("secrets/large"), make([]byte, 2<<20), 0o600)
	})
}

func TestSupplierThatCannotWorkSaysWhy(t *testing.T) {
	c := sharedCluster(t)
	idle := func(more string) string { return sibling("app", "raw_exec", more, "/bin/sleep", "600") }
	toApp := deliver("app", "noop")
	for name, test := range map[string]struct {
		tasks []string
		event string
	}{
		"main-task":        {[]string{supplier("certs", "", toApp), idle("")}, "not a prestart task"},
		"no-sidecar":       {[]string{supplier("certs", `lifecycle { hook = "prestart" }`, toApp), idle("")}, "will never start"},
		"prestart-sibling": {[]string{supplier("certs", sidecar, toApp), idle(sidecar), supplier("main", "")}, "all prestart tasks at once"},
		"leaf-sibling":     {[]string{supplier("certs", sidecar, toApp), supplier("app", "")}, "certificate of its own"},
		"two-suppliers":    {[]string{supplier("certs", sidecar, toApp), supplier("other", sidecar, toApp), idle("")}, "delivers to it already"},
		"shared-directory": {[]string{supplier("certs", sidecar, deliver("alloc", "noop")), idle("")}, "cannot be a task's name"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			certs := c.Run(t, jobOf(name, service, test.tasks...)).Task(t, "certs")
			cluster.Eventually(t, "an event with "+test.event, func() error {
				for _, state := range certs.Alloc(t).TaskStates {
					for _, event := range state.Events {
						if strings.Contains(event.DisplayMessage, test.event) {
							return nil
						}
					}
				}
				return errors.New("no task has one")
			})
		})
	}
}

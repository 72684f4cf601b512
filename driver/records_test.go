package driver

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// startWithOwnToken starts a task that can renew only while its record is found.
func startWithOwnToken(t *testing.T) (*client, TaskSpec, Handle) {
	n := newClient(t, block{"issuer": "servers"})
	n.consul.Grant("task", "web")
	spec := n.spec(nil)
	spec.Env["CONSUL_HTTP_TOKEN"] = "task"
	return n, spec, n.start(spec)
}

func (n *client) renew(spec TaskSpec) {
	n.t.Helper()
	_, err := n.Renew(n.t.Context(), spec.AllocID, spec.Name)
	testkit.Must(n.t, err)
}

func TestRecordSurvivesAStateDirThatOthersCouldList(t *testing.T) {
	t.Parallel()
	n, spec, handle := startWithOwnToken(t)
	testkit.Must(t, os.Chmod(n.config.StateDir, 0o755))
	n.launch(block{"issuer": "servers"})
	testkit.Must(t, n.Recover(handle))
	testkit.Must(t, os.Chmod(n.config.StateDir, 0o700))
	n.renew(spec)
}

func TestRecordIsNotTakenFromAStateDirThatOthersCouldWrite(t *testing.T) {
	t.Parallel()
	n, spec, handle := startWithOwnToken(t)
	testkit.Must(t, os.Chmod(n.config.StateDir, 0o777))
	n.launch(block{"issuer": "servers"})
	testkit.Must(t, n.Recover(handle))
	go n.Wait(t.Context(), spec.ID) //nolint:errcheck // Nomad's wait is what lets events through
	n.waitEvent(spec, "restart it if it has a Consul or Nomad token of its own")
}

func TestLatestRecordIsFoundThroughEveryChangeOfStateDir(t *testing.T) {
	t.Parallel()
	n, spec, handle := startWithOwnToken(t)
	for _, name := range []string{"b", "state", "b", "c", "b", "state"} {
		serial := n.node.Store.Statuses()[0].Serial
		stateDir := filepath.Join(n.dir, name)
		n.launch(block{"issuer": "servers", "state_dir": stateDir})
		testkit.Must(t, n.Recover(handle))
		if statuses, err := state.List(stateDir); err != nil || len(statuses) != 1 || statuses[0].Status.Serial != serial {
			t.Fatalf("in %s the records are %+v (%v), want one with serial %s", name, statuses, err, serial)
		}
		n.renew(spec)
	}
}

func TestEmptiedStateDirIsFilledAgainByTheRunningPlugin(t *testing.T) {
	t.Parallel()
	n, spec, handle := startWithOwnToken(t)
	testkit.Must(t, os.RemoveAll(filepath.Join(n.config.StateDir, "tasks")))
	eventually(t, func() error {
		if statuses, _ := state.List(n.config.StateDir); len(statuses) != 1 {
			return fmt.Errorf("%d records", len(statuses))
		}
		return nil
	})
	n.launch(block{"issuer": "servers"})
	testkit.Must(t, n.Recover(handle))
	n.renew(spec)
}

func TestTaskThatNomadDoesNotHandOverIsReportedAndLeftAlone(t *testing.T) {
	t.Parallel()
	n := newClient(t, nil)
	kept, dropped := n.spec(nil), n.spec(script("exec sleep 1000", nil))
	keptHandle, droppedHandle := n.start(kept), n.start(dropped)
	n.launch(nil)
	testkit.Must(t, n.Recover(keptHandle))
	if got := n.node.Report().Unclaimed; len(got) > 0 {
		t.Errorf("%v is unclaimed before Nomad has had time to recover it", got)
	}

	want := []state.TaskID{{AllocID: dropped.AllocID, Task: dropped.Name}}
	eventually(t, func() error {
		if got := n.node.Report().Unclaimed; !slices.Equal(got, want) {
			return fmt.Errorf("%v is unclaimed, want %v", got, want)
		}
		return nil
	})
	runDir := state.SlotFor(n.config.StateDir, dropped.AllocID, dropped.Name).RunDir(dropped.ID)
	if shim.Ended(runDir) {
		t.Error("the process counts as ended")
	}

	testkit.Must(t, n.Recover(droppedHandle))
	if got := n.node.Report().Unclaimed; len(got) > 0 {
		t.Errorf("%v is unclaimed after a late recovery", got)
	}
	testkit.Must(t, n.Stop(t.Context(), dropped.ID, 0, "SIGKILL"))
	if !shim.Ended(runDir) {
		t.Error("the process does not count as ended")
	}
}

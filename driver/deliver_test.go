package driver

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// newDeliveringNode has no Nomad agent to talk to.
func newDeliveringNode(t *testing.T) *client {
	t.Helper()
	testkit.NeedRoot(t, "to mount or to change owners")
	return newClient(t, block{"nomad": []any{block{"address": "unix://" + filepath.Join(t.TempDir(), "none")}}})
}

func deliverTo(task string) block {
	return block{"deliver": []any{block{"task": task, "owner": "999", "change_mode": "noop"}}}
}

// beside moves a task into another's allocation.
func beside(t *testing.T, other TaskSpec, name string, spec TaskSpec) TaskSpec {
	t.Helper()
	spec.ID, spec.AllocID, spec.AllocDir, spec.Name = other.AllocID+"/"+name+"/1", other.AllocID, other.AllocDir, name
	testkit.Must(t, os.MkdirAll(taskPath(spec, "secrets"), 0o777))
	return spec
}

func TestDeliveryToALeafTaskIsRefusedInEitherOrder(t *testing.T) {
	n := newDeliveringNode(t)
	for _, supplierFirst := range []bool{true, false} {
		first := n.spec(deliverTo("app"))
		second := beside(t, first, "app", n.spec(nil))
		if !supplierFirst {
			first, second = second, first
		}
		n.start(first)
		if _, err := n.Start(t.Context(), second); err == nil || !strings.Contains(err.Error(), "certificate of its own") {
			t.Errorf("start of task %s: %v, want a refusal", second.Name, err)
		}
		testkit.Must(t, n.Destroy(first.ID, true))
	}
}

func TestAFailedStartLeavesNoMountForASibling(t *testing.T) {
	n := newDeliveringNode(t)
	config := script("", deliverTo("app"))
	config["command"] = "/no/such/program"
	spec := n.spec(config)
	if _, err := n.Start(t.Context(), spec); err == nil || !strings.Contains(err.Error(), "/no/such/program") {
		t.Fatalf("Start: %v, want it to fail at the command", err)
	}
	if _, err := os.Stat(filepath.Join(spec.AllocDir, "app")); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the sibling's directory: %v, want it gone", err)
	}
	if messages := strings.Join(n.messages(spec), "\n"); strings.Contains(messages, "deliver.task") {
		t.Errorf("the failure is blamed on the sibling's name: %s", messages)
	}
}

func TestRecordAndMountGoWithTheAllocationAndNoSooner(t *testing.T) {
	n := newDeliveringNode(t)
	spec := n.spec(deliverTo("typo"))
	n.start(spec)
	n.Close() // so that nothing releases the mount
	n.launch(nil)
	n.startNode()
	records := func() int {
		n.node.CollectGarbage(t.Context(), nodeTasks{n.Driver})
		slots, err := state.Slots(n.config.StateDir)
		testkit.Must(t, err)
		return len(slots)
	}
	if got := records(); got != 1 {
		t.Fatalf("%d records while the allocation is there, want 1", got)
	}

	testkit.Must(t, syscall.Unmount(taskPath(spec, "secrets"), 0)) // as Nomad does for each real task
	if err := os.RemoveAll(spec.AllocDir); err == nil {
		t.Fatal("no mount held up the allocation's removal")
	}
	if got := records(); got != 0 {
		t.Errorf("%d records after the allocation was collected", got)
	}
	if _, err := os.Stat(spec.AllocDir); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the allocation's directory: %v, want it gone", err)
	}
}

func TestDeliveryThatCannotResumeIsFailingUntilItDoes(t *testing.T) {
	n := newDeliveringNode(t)
	spec := n.spec(deliverTo("app"))
	app := beside(t, spec, "app", n.spec(nil))
	testkit.Must(t, os.Mkdir(taskPath(app, "local"), 0o777))
	handle := n.start(spec)
	n.Close()

	claim := filepath.Join(spec.AllocDir, ".leaf-suppliers/app")
	testkit.Must(t, errors.Join(os.Rename(claim, claim+".aside"), os.Symlink("v2:main", claim)))
	n.launch(block{"nomad": []any{block{"address": n.config.Nomad.Address}}})
	testkit.Must(t, n.Recover(handle))
	waitFailing := func(want bool) {
		t.Helper()
		eventually(t, func() error {
			if status := n.node.Store.Statuses()[0]; status.Failing != want {
				return fmt.Errorf("the status is %+v, want failing: %t", status, want)
			}
			return nil
		})
	}
	waitFailing(true)

	n.consul.CA.Rotate(true)
	testkit.Must(t, os.Rename(claim+".aside", claim))
	waitFailing(false)
	eventually(t, func() error {
		_, err := identity.Check(leafOnDisk(t, app), n.consul.CA.Roots(), identity.Spec{Service: "web"}, time.Now())
		if roots, _ := os.ReadFile(taskPath(app, "secrets/tls/ca.pem")); strings.Count(string(roots), "BEGIN") != 2 {
			return errors.New("the sibling lacks the new root")
		}
		return err
	})
}

func TestATaskWithNoCommandHasNoShimAndEmptyStatistics(t *testing.T) {
	n := newClient(t, nil)
	spec := n.spec(nil)
	n.start(spec)
	if dirs, err := state.SlotFor(n.config.StateDir, spec.AllocID, spec.Name).RunDirs(); err != nil || len(dirs) > 0 {
		t.Errorf("shim directories: %q, %v, want none", dirs, err)
	}
	samples, err := n.Stats(t.Context(), spec.ID, 0)
	testkit.Must(t, err)
	if usage := <-samples; usage.Time.IsZero() || usage.CPU != nil || usage.Memory != nil {
		t.Errorf("the sample is %+v, want only a time", usage)
	}
}

package driver

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/proc"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// Nomad holds handles of version 1 somewhere, so the fixture never changes.
func TestHandleOfVersion1IsReadAndWrittenAlike(t *testing.T) {
	stored, err := os.ReadFile("testdata/handle-v1.json")
	testkit.Must(t, err)
	state, err := decodeHandle(Handle{Version: 1, State: stored})
	testkit.Must(t, err)
	handle, err := encodeHandle("id", state)
	testkit.Must(t, err)
	var want, got block
	testkit.Must(t, json.Unmarshal(stored, &want))
	testkit.Must(t, json.Unmarshal(handle.State, &got))
	for key := range got {
		if _, inVersion1 := want[key]; !inVersion1 {
			delete(got, key) // a field may be added
		}
	}
	if diff := cmp.Diff(want, got); diff != "" || handle.Version != 1 {
		t.Errorf("version %d (-version 1 +now):\n%s", handle.Version, diff)
	}
}

func TestHandleHoldsNoSecret(t *testing.T) {
	t.Parallel()
	n := newClient(t, nil)
	spec := n.sleeper()
	spec.Env["CONSUL_HTTP_TOKEN"], spec.Env["NOMAD_TOKEN"] = "secret-1", "secret-2"
	spec.Config.Args = []string{"-c", `echo "$0" >>local/starts; exec sleep 1000`, "-token=secret-3"}
	spec.Config.ChangeMode, spec.Config.Splay = config.ChangeRestart, new(time.Duration(0))
	handle := n.start(spec)
	if state := string(handle.State); strings.Contains(state, "secret-") || strings.Contains(state, "PRIVATE KEY") {
		t.Errorf("the handle holds a secret: %s", state)
	}
	waitFile(t, taskPath(spec, "local/starts"), "-token=secret-3\n")

	// The shim has the arguments, for a restart that a later plugin asks for.
	n.launch(nil)
	testkit.Must(t, n.Recover(handle))
	n.consul.CA.Rotate(true)
	waitFile(t, taskPath(spec, "local/starts"), "-token=secret-3\n-token=secret-3\n")
}

func TestUnreadableHandleEndsTheTaskBeforeNomadStartsAnother(t *testing.T) {
	t.Parallel()
	n := newClient(t, nil)
	spec := n.sleeper()
	handle := n.start(spec)
	waitSleepers(t, spec, 2)
	n.launch(nil)
	handle.Version++
	if err := n.Recover(handle); err == nil || !strings.Contains(err.Error(), "version 2") {
		t.Errorf("got %v, want an error that names the version", err)
	}
	if left := sleepers(spec); len(left) > 0 {
		t.Errorf("processes %v are left", left)
	}
}

// The process that has the shim's number in this boot is in fact the shim.
func TestHandleOfAnotherBootSignalsNothing(t *testing.T) {
	t.Parallel()
	n := newClient(t, nil)
	spec := n.sleeper()
	handle := n.start(spec)
	before := waitSleepers(t, spec, 2)
	n.consul.SetFaults(consultest.Faults{Silent: true})
	n.launch(nil)
	bootID, err := proc.ReadBootID()
	testkit.Must(t, err)
	handle.State = bytes.ReplaceAll(handle.State, []byte(bootID), []byte("another"))
	if err := n.Recover(handle); err == nil || !strings.Contains(err.Error(), "rebooted") {
		t.Errorf("got %v, want an error about the reboot", err)
	}
	testkit.Must(t, n.Destroy(handle.TaskID, true))
	if diff := cmp.Diff(before, sleepers(spec)); diff != "" {
		t.Errorf("processes (-before +after):\n%s", diff)
	}
}

// Nomad repeats a start whose answer was lost, with the same ID and the same pipes.
func TestRepeatedStartLeavesOneCopyAndKeepsTheLogs(t *testing.T) {
	t.Parallel()
	n := newClient(t, nil)
	spec := n.sleeper()
	spec.Config.Args[1] = "echo started; " + spec.Config.Args[1]
	spec.StdoutPath = filepath.Join(spec.AllocDir, "alloc/logs/.main.stdout.fifo")
	testkit.Must(t, syscall.Mkfifo(spec.StdoutPath, 0o600))
	collected := make(chan string, 1)
	go func() {
		pipe, _ := os.Open(spec.StdoutPath)
		defer pipe.Close()
		text, _ := io.ReadAll(pipe)
		collected <- string(text)
	}()
	n.start(spec)
	first := waitSleepers(t, spec, 2)
	n.launch(nil)

	n.start(spec)
	if second := waitSleepers(t, spec, 2); cmp.Equal(first, second) {
		t.Errorf("processes %v of the first start are still there", first)
	}
	testkit.Must(t, n.Destroy(spec.ID, true))
	if got := <-collected; got != "started\nstarted\n" {
		t.Errorf("the log holds %q, want both starts", got)
	}
}

func TestStartWithoutAProcessLetsTheLogCollectorFinish(t *testing.T) {
	t.Parallel()
	n := newClient(t, nil)
	refused := n.sleeper()
	refused.Mounts = []string{"/data"}
	for _, spec := range []TaskSpec{n.spec(nil), refused} {
		spec.StderrPath = filepath.Join(spec.AllocDir, "alloc/logs/.main.stderr.fifo")
		testkit.Must(t, syscall.Mkfifo(spec.StderrPath, 0o600))
		go func() {
			_, _ = os.ReadFile(spec.StderrPath)
			_ = os.WriteFile(taskPath(spec, "collector"), []byte("finished"), 0o600)
		}()
		if _, err := n.Start(t.Context(), spec); (err != nil) != (spec.Mounts != nil) {
			t.Fatalf("Start returned %v", err)
		}
		waitFile(t, taskPath(spec, "collector"), "finished")
	}
}

func TestDynamicUserIsRememberedAndNeverShared(t *testing.T) {
	testkit.NeedRoot(t, "to run tasks as other users")
	t.Parallel()
	n := newClient(t, nil)
	forgotten := n.spec(script("id -u >local/uid; exec sleep 1000", nil))
	testkit.Must(t, os.Chown(taskPath(forgotten, ""), 80123, 80123))
	handle := n.start(forgotten)
	waitFile(t, taskPath(forgotten, "local/uid"), "80123\n")
	n.launch(nil)
	testkit.Must(t, n.Recover(handle))

	rival := n.sleeper()
	rival.User = "nomad-80123"
	if _, err := n.Start(t.Context(), rival); !errors.As(err, new(*RecoverableError)) || !strings.Contains(err.Error(), `task "main" of allocation `+forgotten.AllocID) {
		t.Fatalf("got %v, want a recoverable refusal that names the holder", err)
	}
	testkit.Must(t, n.Destroy(forgotten.ID, true))
	n.start(rival)
}

package driver

import (
	"io"
	"net"
	"os"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// This also runs for a client that is not root, whose tasks all have the test's own user.
func TestSocketServesOnlyItsTaskAndComesBackWithANewPlugin(t *testing.T) {
	n := newClient(t, nil)
	const ask = `python3 -c 'import os, socket; s = socket.socket(socket.AF_UNIX); s.connect(os.environ["SPIFFE_ENDPOINT_SOCKET"][7:]); print(len(s.recv(1)), end="")'`
	spec := n.spec(script(ask+" >local/first; until [ -e local/again ]; do sleep 0.1; done; "+ask+" >local/second; exec sleep 600", block{"workload_api": true}))
	spec.Env["NOMAD_SECRETS_DIR"] = taskPath(spec, "needs a link")
	testkit.Must(t, os.Symlink("secrets", spec.Env["NOMAD_SECRETS_DIR"]))
	handle := n.start(spec)
	waitFile(t, taskPath(spec, "local/first"), "1")

	n.launch(nil)
	testkit.Must(t, os.Remove(taskPath(spec, "secrets/spiffe.sock")))
	testkit.Must(t, n.Recover(handle))
	eventually(t, func() error {
		conn, err := net.Dial("unix", taskPath(spec, "secrets/spiffe.sock"))
		if err == nil {
			if got, _ := io.ReadAll(conn); len(got) > 0 || conn.Close() != nil {
				t.Error("a process outside the task was answered")
			}
		}
		return err
	})
	testkit.Must(t, os.WriteFile(taskPath(spec, "local/again"), nil, 0o644))
	waitFile(t, taskPath(spec, "local/second"), "1")
	testkit.Must(t, n.Destroy(spec.ID, true))
}

func TestTaskThatAsksForNoSocketHasNone(t *testing.T) {
	n := newClient(t, nil)
	spec := n.spec(script(`printf "[%s]" "$SPIFFE_ENDPOINT_SOCKET" >local/variable; exec sleep 600`, nil))
	n.start(spec)
	waitFile(t, taskPath(spec, "local/variable"), "[]")
	task, err := n.tasks.get(spec.ID)
	if testkit.Must(t, err); task.sockets != nil || task.SocketLink != nil {
		t.Errorf("the task has %d sockets, and the link %v", len(task.sockets), task.SocketLink)
	}
}

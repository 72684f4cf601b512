package driver

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// listener notes each start and each SIGUSR1 in local/log.
const listener = `trap 'echo signal >>local/log' USR1; echo start >>local/log; while :; do sleep 1000 & wait $!; done`

func TestEachChangeModeTellsTheProcess(t *testing.T) {
	for want, mode := range map[string]block{
		"signal": {"change_mode": "signal", "change_signal": "usr1"},
		"start":  {"change_mode": "restart", "splay": "0s"},
		"script": {"change_mode": "script", "change_script": block{"command": "/bin/sh", "args": []any{"-c", "echo script >>local/log"}}},
	} {
		t.Run(want, func(t *testing.T) {
			t.Parallel()
			n := newClient(t, nil)
			spec := n.spec(script(listener, mode))
			n.start(spec)
			waitFile(t, taskPath(spec, "local/log"), "start\n")
			n.consul.CA.Rotate(true)
			waitFile(t, taskPath(spec, "local/log"), "start\n"+want+"\n")
			if status, err := n.Inspect(spec.ID); err != nil || status.Exit != nil {
				t.Errorf("Nomad would see the task end: %+v, %v", status, err)
			}
		})
	}
}

func TestFailedScriptsOutputGoesToTheLogAndNotToAnEvent(t *testing.T) {
	t.Parallel()
	n := newClient(t, block{"issuer": "servers"})
	spec := n.spec(script(listener, block{"change_mode": "script", "change_script": block{
		"command": "/bin/sh", "args": []any{"-c", "echo password; test -e local/mended"},
	}}))
	spec.StderrPath = filepath.Join(spec.AllocDir, "alloc/logs/stderr.fifo")
	testkit.Must(t, syscall.Mkfifo(spec.StderrPath, 0o600))
	log, err := os.OpenFile(spec.StderrPath, os.O_RDWR, 0)
	testkit.Must(t, err)
	defer log.Close()
	n.start(spec)

	_, err = n.Renew(t.Context(), spec.AllocID, spec.Name)
	testkit.Must(t, err)
	n.waitEvent(spec, "exited with code 1; its output is in the task's stderr log")
	output := make([]byte, len("password"))
	if _, err := log.Read(output); string(output) != "password" {
		t.Errorf("the log has %q (%v), want the script's output", output, err)
	}
	testkit.Must(t, os.WriteFile(taskPath(spec, "local/mended"), nil, 0o644))
	n.waitEvent(spec, "has its current certificate again")
	if events := strings.Join(n.messages(spec), "\n"); strings.Contains(events, "password") {
		t.Errorf("the script's output reached an event:\n%s", events)
	}
}

func TestScriptIsKilledAtItsTimeout(t *testing.T) {
	t.Parallel()
	n := newClient(t, block{"issuer": "servers"})
	spec := n.spec(script(listener, block{"change_mode": "script", "change_script": block{"command": "sleep", "args": []any{"1000"}, "timeout": "1s"}}))
	n.start(spec)
	_, err := n.Renew(t.Context(), spec.AllocID, spec.Name)
	testkit.Must(t, err)
	n.waitEvent(spec, "did not finish within its timeout of 1s")
}

func TestScriptWaitsForAProcessThatHasJustStarted(t *testing.T) {
	t.Parallel()
	n := newClient(t, block{"issuer": "servers"})
	spec := n.spec(script("echo $$ >local/pid; sleep 1; "+listener, block{"change_mode": "script", "change_script": block{
		"command": "/bin/sh", "args": []any{"-c", "kill -USR1 $(cat local/pid)"},
	}}))
	n.start(spec)
	n.renew(spec)
	waitFile(t, taskPath(spec, "local/log"), "start\nsignal\n")
}

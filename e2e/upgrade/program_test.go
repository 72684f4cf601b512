package upgrade

import (
	"bytes"
	"crypto/tls"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// The tasks of jobTemplate.
const (
	bySignal    = "signal"
	byScript    = "script"
	flakyScript = "flaky"
	byRestart   = "restart"
	idle        = "noop"
	supplier    = "supplier"
	sibling     = "sibling"
)

// jobTemplate takes the job's ID, its datacenter and a token for the service
// "own". The service "ruled" comes from the plugin's token. It may use only keys
// that the release knows.
const jobTemplate = `
job %q {
  datacenters = [%q]
  group "group" {
    restart { attempts = 0 }

    task "signal" {
      driver = "leaf"
      config {
        service       = "ruled"
        command       = "/bin/sh"
        args          = ["@BIN@/program.sh"]
        change_mode   = "signal"
        change_signal = "SIGUSR1"
        pkcs12 { password = "changeit" }
      }
    }
    dynamic "task" {
      for_each = ["script", "flaky"]
      labels   = [task.value]
      content {
        driver = "leaf"
        env { CONSUL_HTTP_TOKEN = %[3]q }
        config {
          service     = "own"
          command     = "/bin/sh"
          args        = ["@BIN@/program.sh"]
          change_mode = "script"
          change_script {
            command = "/bin/sh"
            args    = ["@BIN@/reload.sh"]
          }
        }
      }
    }
    task "restart" {
      driver = "leaf"
      user   = "nobody"
      config {
        service     = "ruled"
        command     = "/bin/sh"
        args        = ["@BIN@/program.sh"]
        change_mode = "restart"
        splay       = "100ms"
      }
    }
    task "noop" {
      driver = "leaf"
      config {
        service     = "ruled"
        command     = "/bin/sh"
        args        = ["@BIN@/program.sh"]
        change_mode = "noop"
      }
    }
    task "supplier" {
      driver = "leaf"
      lifecycle {
        hook    = "prestart"
        sidecar = true
      }
      logs { disabled = true }
      env { CONSUL_HTTP_TOKEN = %[3]q }
      config {
        service = "own"
        deliver {
          task          = "sibling"
          owner         = "nobody"
          change_mode   = "signal"
          change_signal = "SIGUSR1"
        }
      }
    }
    task "sibling" {
      driver = "raw_exec"
      user   = "nobody"
      config {
        command = "/bin/sh"
        args    = ["@BIN@/program.sh"]
      }
    }
  }
}`

// note adds a line to the journal and to the task's log. It reads combined.pem,
// and so fails if the key is closed to the task.
const note = `
note() { echo "$1 $(openssl x509 -noout -serial -in "$NOMAD_SECRETS_DIR/tls/combined.pem")" | tee -a "$NOMAD_TASK_DIR/journal"; }
`

const programScript = note + `
trap 'note reload' USR1
trap ': >"$NOMAD_TASK_DIR/stopped"; exit 0' INT TERM
rm -f "$NOMAD_TASK_DIR/stopped"
echo $PPID >"$NOMAD_TASK_DIR/shim"
note start
sleep 100000 &
while :; do wait $!; done
`

const reloadScript = note + `
if [ -e "$NOMAD_TASK_DIR/broken" ]; then echo refused >"$NOMAD_TASK_DIR/broken"; exit 1; fi
note reload
`

// program is a task that reads a certificate, and what should have become of it.
type program struct {
	*cluster.Task
	label string

	// build is the plugin under which Nomad last started it.
	build    string
	pair     tls.Certificate
	journal  string
	restarts uint64
	// broken is set while its reloads fail, and owed once one has.
	broken, owed bool
}

func (p *program) expect(what string) {
	p.journal += fmt.Sprintf("%s serial=%X\n", what, p.pair.Leaf.SerialNumber.Bytes())
}

// expectNewCertificate waits for new files, and notes how the program must learn of them.
func (p *program) expectNewCertificate(t *testing.T) {
	t.Helper()
	p.pair = p.WaitNewCertificate(t, p.pair)
	switch {
	case p.broken:
		p.ReadFile(t, "local/broken") // written by the failed reload
		p.owed = true
	case p.Name == byRestart:
		p.expect("start")
	case p.Name != idle:
		p.expect("reload")
	}
}

func (p *program) breakScript(t *testing.T) {
	t.Helper()
	testkit.Must(t, os.WriteFile(p.Path("local/broken"), nil, 0o666))
	testkit.Must(t, os.Chmod(p.Path("local/broken"), 0o666))
	p.broken = true
}

func (p *program) repairScript(t *testing.T) {
	t.Helper()
	testkit.Must(t, os.Remove(p.Path("local/broken")))
	if p.owed {
		p.expect("reload")
	}
	p.broken, p.owed = false, false
}

// check waits for the journal to be complete, and fails at once if it holds
// anything else.
func (p *program) check(t *testing.T) {
	t.Helper()
	cluster.Eventually(t, "the journal of "+p.label, func() error {
		got := p.ReadFile(t, "local/journal")
		if got == p.journal {
			return nil
		}
		err := fmt.Errorf("it is\n%swant\n%s", got, p.journal)
		if !strings.HasPrefix(p.journal, got) {
			return cluster.GiveUp(err)
		}
		return err
	})
	if !p.Certificate(t).Leaf.Equal(p.pair.Leaf) {
		t.Fatalf("%s has another certificate for no reason", p.label)
	}
	if restarts := p.State(t).Restarts; restarts != p.restarts {
		t.Fatalf("Nomad restarted %s %d times, want %d", p.label, restarts, p.restarts)
	}
}

// waitExec waits until nomad alloc exec works, and so the task has been recovered.
func (p *program) waitExec(t *testing.T) {
	t.Helper()
	alloc := p.Alloc(t)
	command := []string{"/bin/sh", "-c", `read word; test -r "$NOMAD_SECRETS_DIR/tls/key.pem" && echo "$word $NOMAD_TASK_NAME"; exit 7`}
	cluster.Eventually(t, "exec in "+p.label, func() error {
		var out strings.Builder
		code, err := p.Client.API.Allocations().Exec(t.Context(), alloc, p.Name, false, command, strings.NewReader("in\n"), &out, io.Discard, nil, nil)
		if err == nil && (code != 7 || out.String() != "in "+p.Name+"\n") {
			return cluster.GiveUp(fmt.Errorf("it printed %q and exited with %d", out.String(), code))
		}
		return err
	})
}

// wantShim checks that the task still has the shim of the build that started it.
func (p *program) wantShim(t *testing.T) {
	t.Helper()
	running, err := os.ReadFile("/proc/" + strings.TrimSpace(p.ReadFile(t, "local/shim")) + "/exe")
	testkit.Must(t, err)
	want, err := os.ReadFile(p.build)
	testkit.Must(t, err)
	if !bytes.Equal(running, want) {
		t.Errorf("the shim of %s is not %s", p.label, p.build)
	}
}

// wantCleanEnd checks a program whose job has stopped.
func (p *program) wantCleanEnd(t *testing.T) {
	t.Helper()
	p.check(t)
	exit := p.WaitEvent(t, "Terminated")
	if _, err := os.Stat(p.Path("local/stopped")); err != nil {
		t.Errorf("%s ended with %q, and never got the signal to stop: %v", p.label, exit.DisplayMessage, err)
	}
	// The sibling's exit code comes from raw_exec, which at a stop can kill its
	// executor before it has read the code.
	if p.Name != sibling && exit.Details["exit_code"] != "0" {
		t.Errorf("%s ended with %q", p.label, exit.DisplayMessage)
	}
	// A script's output is logged only when it fails.
	if p.Name != byScript && p.Name != flakyScript && p.Stdout() != p.journal {
		t.Errorf("the log of %s is\n%swant\n%s", p.label, p.Stdout(), p.journal)
	}
}

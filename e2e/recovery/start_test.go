package recovery

import (
	"fmt"
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// waitRetriedFailure waits for a start that fails with text, and that Nomad will try again.
func waitRetriedFailure(t *testing.T, task *cluster.Task, text string) {
	t.Helper()
	task.WaitState(t, "to be restarted after a failure with "+text, func(state *nomad.TaskState) bool {
		failed := false
		for _, event := range state.Events {
			if failed && event.Type == nomad.TaskRestarting {
				return true
			}
			failed = failed || event.Type == nomad.TaskDriverFailure && strings.Contains(event.DisplayMessage, text)
		}
		return false
	})
}

// gate holds the task back, since Nomad places no job on a node that is unhealthy.
const gate = `
task "gate" {
  driver = "raw_exec"
  lifecycle { hook = "prestart" }
  config {
    command = "/bin/sh"
    args    = ["-c", "until [ -e ../open ]; do sleep 0.2; done"]
  }
}`

func TestStartOnAFullStateDirIsTriedAgain(t *testing.T) {
	testkit.NeedRoot(t, "to mount a small file system")
	t.Parallel()
	n := addNode(t, cluster.NomadConfig{})
	n.Stop(t)
	testkit.Must(t, syscall.Mount("tmpfs", n.StateDir, "tmpfs", 0, "size=1m,mode=0700"))
	n.Start(t)
	task := job{id: "full", script: "echo started; exec sleep 1000", group: gate}.submit(t, n).Task(t, "task")
	task.WaitEvent(t, "Received")

	filler := n.StateDir + "/filler"
	if err := os.WriteFile(filler, make([]byte, 2<<20), 0o600); err == nil {
		t.Fatal("the file system is not full")
	}
	testkit.Must(t, os.WriteFile(task.AllocDir+"/open", nil, 0o644))
	waitRetriedFailure(t, task, "no space left on device")

	// A page is freed after each failure, so that every write of a start fails in its turn.
	for !strings.Contains(task.Stdout(), "started") {
		info, err := os.Stat(filler)
		testkit.Must(t, err)
		testkit.Must(t, os.Truncate(filler, info.Size()-int64(os.Getpagesize())))
		before := task.State(t).Restarts
		task.WaitState(t, "to start or to be restarted", func(state *nomad.TaskState) bool {
			return state.Restarts > before || strings.Contains(task.Stdout(), "started")
		})
	}
}

func TestRestartOutlastsAJobThatNamesItsDynamicUser(t *testing.T) {
	testkit.NeedRoot(t, "for dynamic users")
	t.Parallel()
	n := firstNode(shared.Get(t))
	if !n.Version.AtLeast(1, 8) {
		t.Skipf("Nomad %s has no dynamic users", n.Version)
	}
	victim := job{id: "victim", script: "id -u >local/uid; " + untilTold, delay: "5s"}.start(t, n)
	user := "nomad-" + strings.TrimSpace(victim.ReadFile(t, "local/uid"))
	rivalJob := job{id: "rival", script: untilTold, task: fmt.Sprintf("user = %q", user)}.submit(t, n)
	rival := rivalJob.Task(t, "task")
	waitRetriedFailure(t, rival, `task "task" of allocation `+victim.AllocID)

	exitOnce(t, victim)
	rival.WaitLog(t, "started", 1)
	waitRetriedFailure(t, victim, `task "task" of allocation `+rival.AllocID)

	rivalJob.Stop(t)
	victim.WaitLog(t, "started", 2)
}

// Nomad tells a driver of a stop only once the start has returned.
func TestJobStoppedWhileItsStartWaitsIsStoppedAsSoonAsItStarts(t *testing.T) {
	t.Parallel()
	proxy := cluster.NewHTTPProxy(t, shared.Get(t).ConsulAgent.HTTPAddr)
	n := addNode(t, cluster.NomadConfig{Env: []string{"CONSUL_HTTP_ADDR=" + proxy.Addr}})
	release := make(chan struct{})
	proxy.Intercept(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if strings.Contains(r.URL.Path, "/leaf/") {
			select {
			case <-release:
			case <-r.Context().Done():
			}
		}
		next.ServeHTTP(w, r)
	})
	stopped := job{id: "stopped", script: "exec sleep 1000"}.submit(t, n)
	task := stopped.Task(t, "task")
	task.WaitEvent(t, "Waiting up to")

	_, _, err := n.cluster.Nomad.Jobs().Deregister(stopped.ID, false, nil)
	testkit.Must(t, err)
	task.WaitEvent(t, "Killing")
	close(release)

	if state := task.WaitDead(t); state.Failed || len(task.Events(t, "Started")) != 1 {
		t.Errorf("the task ended with failed=%t after %d starts, want one start and no failure", state.Failed, len(task.Events(t, "Started")))
	}
}

func TestTokenInTheClientsEnvironmentIsWarnedOfAndKeptFromATasksVariables(t *testing.T) {
	t.Parallel()
	// Unlike NOMAD_TOKEN, this variable is not on Nomad's own denylist.
	const secret = "user:8f0c7a52-password-of-the-agent-4d1e9b36"
	n := addNode(t, cluster.NomadConfig{Env: []string{"CONSUL_HTTP_AUTH=" + secret}})
	task := job{
		id: "inherits", task: `env { COPY = "x${CONSUL_HTTP_AUTH}" }`,
		script: "env >local/env; echo '${CONSUL_HTTP_AUTH}' >local/argument; " + untilTold,
	}.start(t, n)

	if env := task.ReadFile(t, "local/env"); strings.Contains(env, secret) {
		t.Errorf("the task's variables hold the secret:\n%s", env)
	}
	// This is what the warning is for. It also shows that Nomad did pass the variable on.
	if got := task.ReadFile(t, "local/argument"); got != secret+"\n" {
		t.Errorf("Nomad filled in %q, want the variable", got)
	}
	if log := n.Log(); !strings.Contains(log, "environment holds a token in CONSUL_HTTP_AUTH") || strings.Contains(log, secret) {
		t.Error("the client's log must name the variable, and not show its value")
	}
}

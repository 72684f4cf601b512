package health

import (
	"fmt"
	"os"
	"strings"
	"syscall"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// ability is what tasks can really do on a node.
type ability struct {
	// startsWeb is about a new task that a rule gives the plugin's token.
	startsWeb bool
	// startsOther is about one that no rule names, with a token of its own.
	startsOther bool
	// renews is about a running task like the first.
	renews bool
}

// A trial is two new tasks on a node. Nomad places nothing where the driver is
// unhealthy, so they are placed beforehand, behind a prestart task that waits for
// a lock.
type trial struct {
	n          *node
	gate       *os.File
	web, other *cluster.Task
}

const gatedGroup = `group %q {
	task "gate-%[1]s" {
	  driver = "raw_exec"
	  lifecycle { hook = "prestart" }
	  config {
	    command = "flock"
	    args    = ["--shared", %[2]q, "true"]
	  }
	}
	task %[1]q {
	  driver = "leaf"
	  env { CONSUL_HTTP_TOKEN = %[3]q }
	  config {
	    service     = %[1]q
	    command     = "/bin/true"
	    change_mode = "noop"
	  }
	}
}`

func (n *node) prepareTrial() trial {
	t := n.t
	t.Helper()
	gate, err := os.CreateTemp(n.dir, "gate")
	testkit.Must(t, err)
	t.Cleanup(func() { _ = gate.Close() })
	testkit.Must(t, syscall.Flock(int(gate.Fd()), syscall.LOCK_EX))
	job := n.c.Submit(t, n.parse(nomad.JobTypeBatch,
		fmt.Sprintf(gatedGroup, "web", gate.Name(), ""),
		fmt.Sprintf(gatedGroup, "other", gate.Name(), n.c.ServiceToken(t, "other").SecretID)))
	job.Task(t, "gate-web").WaitRunning(t)
	job.Task(t, "gate-other").WaitRunning(t)
	return trial{n, gate, job.Task(t, "web"), job.Task(t, "other")}
}

// try lets the new tasks start, and has the running one renewed.
func (tr trial) try(running *cluster.Task) ability {
	t := tr.n.t
	t.Helper()
	testkit.Must(t, syscall.Flock(int(tr.gate.Fd()), syscall.LOCK_UN))
	renews := tr.n.renews(running)
	starts := func(task *cluster.Task) bool {
		state := task.WaitDead(t)
		for _, event := range task.Events(t, nomad.TaskDriverFailure) {
			t.Logf("%s did not start: %s", task.Name, event.DisplayMessage)
		}
		return !state.Failed
	}
	return ability{startsWeb: starts(tr.web), startsOther: starts(tr.other), renews: renews}
}

// renews reports whether a new certificate reaches the task's files. Consul's
// agent cannot be made to sign, so there it is enough that it offers a good one.
func (n *node) renews(task *cluster.Task) bool {
	n.t.Helper()
	before := task.Certificate(n.t)
	out, _ := n.command("renew", task.AllocID)
	n.t.Logf("renew: %s", out)
	return !task.Certificate(n.t).Leaf.Equal(before.Leaf) || strings.Contains(out, "has no newer certificate")
}

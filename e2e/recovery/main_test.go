// Package recovery shows on real agents that only a job's own mistake is fatal,
// and that a task which restarts loses nothing.
package recovery

import (
	"fmt"
	"os"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestMain(m *testing.M) { cluster.Main(m) }

const serversIssuer = `issuer = "servers"`

var shared = cluster.Shared{Config: cluster.Config{Client: cluster.NomadConfig{Plugin: serversIssuer}}}

// node is a Nomad client, alone in its datacenter.
type node struct {
	*cluster.NomadAgent

	cluster    *cluster.Cluster
	datacenter string
}

func firstNode(c *cluster.Cluster) node { return node{c.Client, c, "dc1"} }

func addNode(t *testing.T, config cluster.NomadConfig) node {
	t.Helper()
	n := node{cluster: shared.Get(t), datacenter: t.Name()}
	config.HCL = fmt.Sprintf("datacenter = %q", n.datacenter)
	n.NomadAgent = n.cluster.AddNomad(t, config)
	n.WaitReady(t)
	return n
}

// job is a service of one leaf task, which runs a shell script. Nomad restarts
// it in place for as long as that is allowed.
type job struct {
	id, script string
	// delay is the time between restarts, by default a second.
	delay string
	// config, task and group are added to those blocks.
	config, task, group string
}

func (j job) submit(t *testing.T, n node) *cluster.Job {
	t.Helper()
	if j.delay == "" {
		j.delay = "1s"
	}
	if j.config == "" {
		j.config = `change_mode = "noop"`
	}
	return n.cluster.Run(t, fmt.Sprintf(`
job %q {
  datacenters = [%q]
  group "g" {
    restart {
      attempts = 100
      interval = "1h"
      delay    = %q
      mode     = "fail"
    }
    %s
    task "task" {
      driver = "leaf"
      %s
      config {
        service = "web"
        command = "/bin/sh"
        args    = ["-c", %q]
        %s
      }
    }
  }
}`, j.id, n.datacenter, j.delay, j.group, j.task, j.script, j.config))
}

func (j job) start(t *testing.T, n node) *cluster.Task {
	t.Helper()
	task := j.submit(t, n).Task(t, "task")
	task.WaitLog(t, "started", 1)
	return task
}

// untilTold runs until exitOnce is called.
const untilTold = `echo started; until rm local/exit 2>/dev/null; do sleep 0.1; done; exit 1`

func exitOnce(t *testing.T, task *cluster.Task) {
	t.Helper()
	testkit.Must(t, os.WriteFile(task.Path("local/exit"), nil, 0o644))
}

// leaf runs one of the driver's commands on the node, and returns its output.
func (n node) leaf(t *testing.T, command string, args ...string) string {
	t.Helper()
	out, err := n.Command(t, append([]string{n.cluster.PluginBinary(t), command, "-state-dir", n.StateDir}, args...)...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", command, err, out)
	}
	return string(out)
}

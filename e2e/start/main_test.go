// Package start shows on real Nomad that a task starts with its certificate in
// place or not at all, and that the user learns why.
package start

import (
	"fmt"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
)

func TestMain(m *testing.M) { cluster.Main(m) }

// shared has real Consul with ACLs off, and a client with the plugin's defaults.
var shared cluster.Shared

// node is a Nomad client, alone in its datacenter.
type node struct {
	cluster    *cluster.Cluster
	client     *cluster.NomadAgent
	datacenter string
}

func firstNode(c *cluster.Cluster) node { return node{c, c.Client, "dc1"} }

// addNode gives a test its own client in the shared cluster, whose plugin looks
// for Consul at an address that the test controls.
func addNode(t *testing.T, consulAddr, plugin string) node {
	t.Helper()
	n := node{cluster: shared.Get(t), datacenter: t.Name()}
	n.client = n.cluster.AddNomad(t, cluster.NomadConfig{
		HCL:    fmt.Sprintf("datacenter = %q", n.datacenter),
		Plugin: plugin,
		Env:    []string{"CONSUL_HTTP_ADDR=" + consulAddr},
	})
	n.client.WaitReady(t)
	return n
}

func addNodeWithFakeConsul(t *testing.T, plugin string) (node, *consultest.Agent) {
	t.Helper()
	agent := consultest.NewAgent(t)
	return addNode(t, agent.Addr, plugin), agent
}

func addNodeBehindProxy(t *testing.T, plugin string) (node, *cluster.Proxy) {
	t.Helper()
	proxy := cluster.NewHTTPProxy(t, shared.Get(t).ConsulAgent.HTTPAddr)
	return addNode(t, proxy.Addr, plugin), proxy
}

func (n node) run(t *testing.T, hcl string) *cluster.Job {
	t.Helper()
	spec := n.cluster.Parse(t, hcl)
	spec.Datacenters = []string{n.datacenter}
	return n.cluster.Submit(t, spec)
}

var jobs atomic.Int32

// batchJob is a job of one leaf task, named "task", that Nomad does not reschedule.
type batchJob struct {
	service  string // default "web"
	command  string // default one that prints "ran"
	attempts int
	groupHCL string
}

func (j batchJob) run(t *testing.T, n node) *cluster.Task {
	t.Helper()
	if j.service == "" {
		j.service = "web"
	}
	if j.command == "" {
		j.command = shell("echo ran")
	}
	return n.run(t, fmt.Sprintf(`
job "batch-%d" {
  type = "batch"
  group "g" {
    restart {
      attempts = %d
      delay    = "1s"
      mode     = "fail"
    }
    reschedule { attempts = 0 }
    %s
    task "task" {
      driver = "leaf"
      config {
        service     = %q
        change_mode = "noop"
        %s
      }
    }
  }
}`, jobs.Add(1), j.attempts, j.groupHCL, j.service, j.command)).Task(t, "task")
}

func shell(script string) string {
	return fmt.Sprintf("command = \"/bin/sh\"\nargs = [\"-ec\", %q]", script)
}

// gate holds a job's leaf task back until openGate. Nomad places no job on a
// node whose driver is unhealthy, so this is how a start meets such a fault.
const gate = `
task "gate" {
  driver = "raw_exec"
  lifecycle { hook = "prestart" }
  config {
    command = "/bin/sh"
    args    = ["-c", "until [ -e ../open ]; do sleep 0.2; done"]
  }
}`

func openGate(t *testing.T, task *cluster.Task) {
	t.Helper()
	if err := os.WriteFile(task.AllocDir+"/open", nil, 0o644); err != nil {
		t.Fatal(err)
	}
}

func wantSuccess(t *testing.T, task *cluster.Task) {
	t.Helper()
	if state := task.WaitDead(t); state.Failed || state.Restarts != 0 {
		t.Fatalf("the task ended with failed=%t after %d restarts, want success at once", state.Failed, state.Restarts)
	}
}

// wantRefusal checks that the task never started, and that one event says why.
func wantRefusal(t *testing.T, task *cluster.Task, phrases ...string) {
	t.Helper()
	task.WaitState(t, "to fail for good", func(s *nomad.TaskState) bool { return s.Failed })
	if len(task.Events(t, "Started")) > 0 || task.Stdout() != "" {
		t.Errorf("the task started, with output %q", task.Stdout())
	}
	failures := task.Events(t, "Driver Failure")
	if len(failures) != 1 {
		t.Fatalf("the task has %d driver failures, want 1", len(failures))
	}
	t.Log(failures[0].DisplayMessage)
	wantPhrases(t, failures[0].DisplayMessage, phrases...)
	wantNoSecret(t, task, "PRIVATE KEY")
}

func wantPhrases(t *testing.T, text string, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(text, phrase) {
			t.Errorf("%q is missing from:\n%s", phrase, text)
		}
	}
}

func wantNoSecret(t *testing.T, task *cluster.Task, secret string) {
	t.Helper()
	if len(task.Events(t, secret)) > 0 || strings.Contains(task.Client.Log(), secret) {
		t.Errorf("an event or the client's log holds %q", secret)
	}
}

func wantNoFiles(t *testing.T, task *cluster.Task) {
	t.Helper()
	if _, err := os.Lstat(task.Path("secrets/tls/cert.pem")); !os.IsNotExist(err) {
		t.Errorf("cert.pem was written (%v)", err)
	}
}

// waitUnhealthy returns the reason that the node gives for its driver.
func waitUnhealthy(t *testing.T, n node, phrase string) (reason string) {
	t.Helper()
	cluster.Eventually(t, "the driver to be unhealthy", func() error {
		driver := n.client.Node(t).Drivers["leaf"]
		if driver == nil || driver.Healthy || !strings.Contains(driver.HealthDescription, phrase) {
			return fmt.Errorf("it is %+v", driver)
		}
		reason = driver.HealthDescription
		return nil
	})
	return reason
}

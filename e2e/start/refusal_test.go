package start

import (
	"errors"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
)

type badAnswer struct {
	name   string
	faults consultest.Faults
	reason string
}

const impatient = `start_timeout = "3s"`

func TestBadLeafIsRefusedWithItsReason(t *testing.T) {
	t.Parallel()
	n, agent := addNodeWithFakeConsul(t, impatient)
	for _, bad := range []badAnswer{
		{"expired", consultest.Faults{Leaf: consultest.Expired}, "the certificate expired"},
		{"wrong key", consultest.Faults{Leaf: consultest.WrongKey}, "key does not match"},
		{"other service", consultest.Faults{Leaf: consultest.OtherService}, `not "web"`},
		{"foreign chain", consultest.Faults{Leaf: consultest.ForeignChain}, "chain does not verify"},
		{"cut short", consultest.Faults{LeafReply: consultest.CutShort}, "cut short"},
		{"oversized", consultest.Faults{LeafReply: consultest.Oversized}, "too large"},
		{"not JSON", consultest.Faults{LeafReply: consultest.NotJSON}, "not JSON"},
	} {
		t.Run(bad.name, func(t *testing.T) {
			agent.SetFaults(bad.faults)
			task := batchJob{}.run(t, n)
			wantRefusal(t, task, bad.reason)
			wantNoFiles(t, task)
		})
	}
	agent.SetFaults(consultest.Faults{})
	wantSuccess(t, batchJob{}.run(t, n)) // so it was the faults, and none has stuck
}

func TestBadRootsAreRefusedWithTheirReason(t *testing.T) {
	t.Parallel()
	n, agent := addNodeWithFakeConsul(t, impatient)
	answers := []badAnswer{
		{"empty", consultest.Faults{EmptyRoots: true}, "list of CA roots is empty"},
		{"cut short", consultest.Faults{RootsReply: consultest.CutShort}, "cut short"},
		{"oversized", consultest.Faults{RootsReply: consultest.Oversized}, "too large"},
		{"not JSON", consultest.Faults{RootsReply: consultest.NotJSON}, "not JSON"},
	}
	var tasks []*cluster.Task
	for range answers {
		tasks = append(tasks, batchJob{groupHCL: gate}.run(t, n))
	}
	// A plugin that has seen good roots rightly keeps them, so we need a new one.
	agent.SetFaults(answers[0].faults)
	n.client.Config.Unhealthy = true
	n.client.Restart(t)
	waitUnhealthy(t, n, answers[0].reason)

	for i, bad := range answers {
		t.Run(bad.name, func(t *testing.T) {
			agent.SetFaults(bad.faults)
			openGate(t, tasks[i])
			wantRefusal(t, tasks[i], bad.reason)
			wantNoFiles(t, tasks[i])
		})
	}
}

// Each job has restart attempts left, so one event also shows that none is wasted.
func TestMistakeInTheJobGivesOneEventWithTheFix(t *testing.T) {
	t.Parallel()
	n := firstNode(shared.Get(t))
	t.Run("service name", func(t *testing.T) {
		wantRefusal(t, batchJob{service: "web/v2", attempts: 2}.run(t, n), `"web/v2" is not a service name`, "use up to")
	})
	t.Run("missing program", func(t *testing.T) {
		wantRefusal(t, batchJob{command: `command = "/usr/bin/no-such-program"`, attempts: 2}.run(t, n), "/usr/bin/no-such-program", "command")
	})
}

func TestConnectOffIsNamedByTheNodeAndTheTask(t *testing.T) {
	const cause, fix = "(Connect) is off", "connect { enabled = true }"
	c := cluster.Start(t, cluster.Config{})
	n := firstNode(c)
	task := batchJob{groupHCL: gate, attempts: 2}.run(t, n)
	c.ConsulAgent.Config.HCL = "connect { enabled = false }"
	c.ConsulAgent.Restart(t)

	openGate(t, task)

	// It is not the job's mistake, so the restart block applies.
	task.WaitDead(t)
	failures := task.Events(t, "Driver Failure")
	if len(failures) != 3 || len(task.Events(t, "Started")) > 0 {
		t.Errorf("the task started, or has %d driver failures and not one for each of its 3 attempts", len(failures))
	}
	for _, failure := range failures {
		wantPhrases(t, failure.DisplayMessage, cause, fix)
	}
	wantPhrases(t, waitUnhealthy(t, n, cause), fix)

	// The node takes jobs again by itself.
	blocked := c.Run(t, `
job "blocked" {
  type = "batch"
  group "g" {
    task "task" {
      driver = "leaf"
      config {
        service     = "web"
        command     = "/bin/true"
        change_mode = "noop"
      }
    }
  }
}`)
	c.ConsulAgent.Config.HCL = ""
	c.ConsulAgent.Restart(t)
	wantSuccess(t, blocked.Task(t, "task"))
}

func TestBadPluginConfigurationStopsTheAgentAndNamesItsKey(t *testing.T) {
	c := cluster.New(t)
	for key, config := range map[string]string{
		"issuer":                   `issuer = "vault"`,
		"start_timeout":            `start_timeout = "soon"`,
		"transport: has no effect": `consul { transport = "grpc" }`,
		"services":                 `allow { namespace = "a" job = "b" services = "c" }`,
		"token_fiel":               "consul {\ntoken = \"@CONSUL_TOKEN@\"\ntoken_fiel = \"x\"\n}",
	} {
		client := c.AddNomad(t, cluster.NomadConfig{Plugin: config})
		cluster.Eventually(t, "the agent to refuse "+key, func() error {
			if client.Running() {
				return errors.New("it is running")
			}
			return nil
		})
		wantPhrases(t, client.Log(), key)
		if strings.Contains(client.Log(), c.ConsulToken) {
			t.Errorf("the log shows the token:\n%s", client.Log())
		}
	}
}

// Package operate tests status, renew, doctor and the metrics on real agents.
package operate

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
)

func TestMain(m *testing.M) { cluster.Main(m) }

// A node is a Nomad client as its operator sees it.
type node struct {
	*cluster.NomadAgent
	c              *cluster.Cluster
	metricsAddress string
}

var (
	// steady uses the servers issuer and is never stopped.
	steady node
	// troubled uses the agent issuer, and portHolder has its metrics port.
	troubled   node
	portHolder net.Listener
	// pluginToken may write the service web.
	pluginToken string
)

const pluginBlock = `
issuer          = %q
metrics_address = %q
rotation_window = "0s"
consul { token_file = "@DIR@/token" }
allow {
  namespace = "default"
  job       = "*"
  services  = ["web"]
}`

var shared = cluster.Shared{
	Config: cluster.Config{ConsulACL: true, NoNomad: true},
	Setup: func(t cluster.TB, c *cluster.Cluster) {
		server := c.AddNomad(t, cluster.NomadConfig{Server: true})
		pluginToken = c.ServiceToken(t, "web").SecretID
		c.WriteFile(t, "token", "\ufeff"+pluginToken+"\r\n") // as Notepad saves it
		var err error
		if portHolder, err = net.Listen("tcp", fmt.Sprintf("127.0.0.1:%d", cluster.FreePort(t))); err != nil {
			t.Fatalf("%v", err)
		}
		server.WaitReady(t)
		add := func(issuer, metrics string) node {
			return node{c.AddNomad(t, cluster.NomadConfig{Plugin: fmt.Sprintf(pluginBlock, issuer, metrics)}), c, metrics}
		}
		steady = add("servers", fmt.Sprintf("127.0.0.1:%d", cluster.FreePort(t)))
		troubled = add("agent", portHolder.Addr().String())
		steady.WaitReady(t)
		troubled.WaitReady(t)
	},
}

const (
	// reloading logs each reload.
	reloading = `args = ["-c", "trap 'echo reloaded' HUP; echo ready; while :; do sleep 1 & wait; done"]
		change_mode = "signal"`

	jobTemplate = `job "operate" {
  datacenters = ["dc1"]
  constraint {
    attribute = "${node.unique.name}"
    value     = %q
  }
  group "front" {
    task "web" {
      driver = "leaf"
      config {
        service = "web"
        command = "/bin/sh"
        %s
      }
    }
  }
}`
)

// run starts a job of one task here, with more keys in its config.
func (n node) run(t *testing.T, jobID, taskName, config string) (*cluster.Job, *cluster.Task) {
	t.Helper()
	spec := n.c.Parse(t, fmt.Sprintf(jobTemplate, n.Name, config))
	spec.ID, spec.Name, spec.TaskGroups[0].Tasks[0].Name = &jobID, &jobID, taskName
	job := n.c.Submit(t, spec)
	task := job.Task(t, taskName)
	task.WaitRunning(t)
	task.WaitLog(t, "ready", 1)
	return job, task
}

// try runs a command of the plugin's here. Its error says how the exit status,
// or the output, differs from what is wanted.
func (n node) try(t *testing.T, status int, args []string, patterns ...string) (string, error) {
	t.Helper()
	where := []string{"-state-dir", n.StateDir}
	if args[0] == "doctor" {
		where = []string{"-config", n.ConfigDir}
	}
	cmd := n.Command(t, append(append([]string{n.c.PluginBinary(t), args[0]}, where...), args[1:]...)...)
	cmd.Env = n.Env
	raw, err := cmd.CombinedOutput()
	out := string(raw)
	if err != nil && !errors.As(err, new(*exec.ExitError)) {
		t.Fatal(err)
	}
	if strings.Contains(out, pluginToken) || strings.Contains(out, "PRIVATE KEY") {
		t.Fatalf("%q printed a secret", args)
	}
	if got := cmd.ProcessState.ExitCode(); got != status {
		return out, fmt.Errorf("%q exited %d, want %d:\n%s", args, got, status, out)
	}
	return out, matches(out, patterns...)
}

// want is try for what must hold at once.
func (n node) want(t *testing.T, status int, args []string, patterns ...string) string {
	t.Helper()
	out, err := n.try(t, status, args, patterns...)
	if err != nil {
		t.Error(err)
	} else {
		t.Logf("%q:\n%s", args, out)
	}
	return out
}

// await is try for what must come to hold.
func (n node) await(t *testing.T, status int, args []string, patterns ...string) {
	t.Helper()
	cluster.Eventually(t, args[0]+" to show the change", func() error {
		_, err := n.try(t, status, args, patterns...)
		return err
	})
}

func line(words ...string) []string { return words }

func matches(text string, patterns ...string) error {
	for _, pattern := range patterns {
		if !regexp.MustCompile("(?m)" + pattern).MatchString(text) {
			return fmt.Errorf("nothing matches %s in:\n%s", pattern, text)
		}
	}
	return nil
}

func (n node) scrape() (string, error) {
	response, err := http.Get("http://" + n.metricsAddress + "/metrics")
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	return string(text), err
}

func (n node) awaitMetrics(t *testing.T, patterns ...string) (text string) {
	t.Helper()
	cluster.Eventually(t, "the metrics to match", func() (err error) {
		if text, err = n.scrape(); err != nil {
			return err
		}
		return matches(text, patterns...)
	})
	return text
}

// series matches a sample of one allocation, where rest follows its labels.
func series(name string, task *cluster.Task, rest string) string {
	return fmt.Sprintf(`^nomad_leaf_%s\{.*alloc_id="%s",service="web"%s$`, name, task.AllocID, rest)
}

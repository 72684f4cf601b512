// Package rotation shows on real agents that a task's files stay fresh and
// whole, and that no trouble with Consul or the plugin stops the task. Rotating
// or breaking Consul affects every task, so the tests take turns, each on its
// own cluster.
package rotation

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"regexp"
	"slices"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
)

func TestMain(m *testing.M) { cluster.Main(m) }

const (
	eventFailing   = "Certificate renewal is failing"
	eventRecovered = "Certificate renewal works again"
)

func withIssuer(issuer string) cluster.NomadConfig {
	return cluster.NomadConfig{Plugin: fmt.Sprintf("issuer = %q\nrotation_window = \"200ms\"", issuer)}
}

// runUnderBothIssuers adds a client for each issuer, and runs a server on each.
func runUnderBothIssuers(t *testing.T, c *cluster.Cluster, taskHCL string) (tasks []*cluster.Task) {
	t.Helper()
	c.AddNomad(t, cluster.NomadConfig{Server: true}).WaitReady(t)
	for _, issuer := range []string{"agent", "servers"} {
		config := withIssuer(issuer)
		config.HCL = fmt.Sprintf("datacenter = %q", issuer)
		c.AddNomad(t, config).WaitReady(t)
		tasks = append(tasks, runServerIn(t, c, issuer, taskHCL))
	}
	return tasks
}

// runServer runs the example's server, which logs each bundle that it loads. It has
// no restart attempts, so any exit would show.
func runServer(t *testing.T, c *cluster.Cluster) *cluster.Task {
	t.Helper()
	return runServerIn(t, c, "dc1", "")
}

func runServerIn(t *testing.T, c *cluster.Cluster, datacenter, taskHCL string) *cluster.Task {
	t.Helper()
	task := c.Run(t, fmt.Sprintf(`
job "web-%s" {
  datacenters = [%[1]q]
  group "web" {
    restart { attempts = 0 }
    task "web" {
      driver = "leaf"
      config {
        service     = "web"
        command     = %q
        args        = ["-listen", "127.0.0.1:0", "-peer", "caller"]
        change_mode = "signal"
      }
      %s
    }
  }
}`, datacenter, c.Build(t, "example/mtls"), taskHCL)).Task(t, "web")
	task.WaitRunning(t)
	task.WaitLog(t, "listening", 1)
	return task
}

func serial(pair tls.Certificate) string { return fmt.Sprintf("%x", pair.Leaf.SerialNumber) }

var loadLine = regexp.MustCompile(`loaded \S+ \(serial (\w+)\)|reload failed.*`)

// wantLoads waits until the example program has loaded exactly these sets, each
// once and in this order, and fails as soon as it has loaded anything else.
func wantLoads(t *testing.T, task *cluster.Task, sets ...tls.Certificate) {
	t.Helper()
	var want []string
	for _, set := range sets {
		want = append(want, serial(set))
	}
	cluster.Eventually(t, "task "+task.Name+" to load each set once", func() error {
		var got []string
		for _, match := range loadLine.FindAllStringSubmatch(task.Stdout(), -1) {
			if match[1] == "" {
				return cluster.GiveUp(fmt.Errorf("it logged %q", match[0]))
			}
			got = append(got, match[1])
		}
		err := fmt.Errorf("it loaded the serials %v, want %v", got, want)
		switch {
		case slices.Equal(got, want):
			return nil
		case len(got) < len(want) && slices.Equal(got, want[:len(got)]):
			return err
		default:
			return cluster.GiveUp(err)
		}
	})
}

func wantUndisturbed(t *testing.T, task *cluster.Task) {
	t.Helper()
	if state := task.WaitRunning(t); state.Restarts != 0 {
		t.Errorf("task %s is %s after %d restarts, want it running with none", task.Name, state.State, state.Restarts)
	}
}

func wantEvents(t *testing.T, task *cluster.Task, text string, want int) {
	t.Helper()
	if got := len(task.Events(t, text)); got != want {
		t.Errorf("task %s has %d events with %q, want %d", task.Name, got, text, want)
	}
}

// waitForConsulsRoots waits until ca.pem holds exactly the roots that Consul lists.
func waitForConsulsRoots(t *testing.T, c *cluster.Cluster, task *cluster.Task) {
	t.Helper()
	listed := x509.NewCertPool()
	for _, root := range c.Roots(t).Roots {
		listed.AppendCertsFromPEM([]byte(root.RootCertPEM))
	}
	cluster.Eventually(t, "ca.pem to hold Consul's roots", func() error {
		bundle := []byte(task.ReadFile(t, "secrets/tls/ca.pem"))
		onDisk := x509.NewCertPool()
		if onDisk.AppendCertsFromPEM(bundle); !onDisk.Equal(listed) {
			return fmt.Errorf("it holds others:\n%s", bundle)
		}
		return nil
	})
}

// wantFromActiveRoot checks that Consul's present root signed the leaf.
func wantFromActiveRoot(t *testing.T, c *cluster.Cluster, pair tls.Certificate) {
	t.Helper()
	for _, root := range c.Roots(t).Roots {
		certs, err := identity.ParseCertificates([]byte(root.RootCertPEM))
		if err == nil && root.Active && pair.Leaf.CheckSignatureFrom(certs[0]) == nil {
			return
		}
	}
	t.Errorf("leaf %s is not signed by Consul's active root", serial(pair))
}

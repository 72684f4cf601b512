// Package servers tests the servers issuer, discovery and rejoin on real agents.
package servers

import (
	"cmp"
	"crypto/x509"
	"fmt"
	"net"
	"strings"
	"sync"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
)

func TestMain(m *testing.M) { cluster.Main(m) }

const issuerServers = `issuer = "servers"` + "\n"

// rules are those of the shared cluster's second client.
const rules = `
allow {
  namespace = "default"
  job       = "ruled-*"
  services  = ["ruled"]
  dns_names = ["{service}.example.com"]
  ip_ranges = ["192.0.2.0/24", "2001:db8::/32"]
}
allow {
  namespace = "default"
  job       = "broad-*"
  services  = ["*"]
  dns_names = ["*"]
}
`

const pluginRights = `
service_prefix "" { policy = "write" }
node_prefix "" { policy = "read" }
`

// shared has default-deny ACLs and two clients. The first, which is c.Client,
// has no token and no rule. The second has rules, and a token for any service.
var shared = cluster.Shared{
	Config: cluster.Config{ConsulACL: true, Client: cluster.NomadConfig{Plugin: issuerServers}},
	Setup: func(t cluster.TB, c *cluster.Cluster) {
		c.WriteFile(t, "plugin-token", c.PolicyToken(t, pluginRights).SecretID+"\n")
		c.AddNomad(t, cluster.NomadConfig{
			Plugin: issuerServers + rules,
			Env:    []string{"CONSUL_HTTP_TOKEN_FILE=@DIR@/plugin-token"},
		}).WaitReady(t)
	},
}

// Every test of the shared cluster is parallel, so that it starts only after the
// tests with clusters of their own have ended.
var sharedInUse sync.RWMutex

func share(t *testing.T) *cluster.Cluster { return useShared(t, sharedInUse.RLocker()) }

// monopolize is share for a test that restarts a client or changes its token.
func monopolize(t *testing.T) *cluster.Cluster { return useShared(t, &sharedInUse) }

func useShared(t *testing.T, lock sync.Locker) *cluster.Cluster {
	t.Parallel()
	lock.Lock()
	t.Cleanup(lock.Unlock)
	return shared.Get(t)
}

func ruledClient(c *cluster.Cluster) *cluster.NomadAgent { return c.Clients[1] }

// job is one leaf task, named "task", that gets one chance to start.
type job struct {
	id      string
	client  *cluster.NomadAgent // default c.Client
	service string
	token   string // the task's own
	config  string // more of its config block
	env     string // more of its env block
	group   string // more of its group
}

func (j job) run(t *testing.T, c *cluster.Cluster) *cluster.Task {
	t.Helper()
	if j.token != "" {
		j.env += fmt.Sprintf("\nCONSUL_HTTP_TOKEN = %q", j.token)
	}
	return c.Run(t, fmt.Sprintf(`
job %q {
  constraint {
    attribute = "${node.unique.name}"
    value     = %q
  }
  group "group" {
    restart {
      attempts = 0
      mode     = "fail"
    }
    reschedule {
      attempts  = 0
      unlimited = false
    }
    %s
    task "task" {
      driver = "leaf"
      config {
        service = %q
        %s
      }
      env {
        %s
      }
    }
  }
}`, j.id, cmp.Or(j.client, c.Client).Name, j.group, j.service, j.config, j.env)).Task(t, "task")
}

// start runs the job, and returns its task and certificate once it has started.
func (j job) start(t *testing.T, c *cluster.Cluster) (*cluster.Task, *x509.Certificate) {
	t.Helper()
	task := j.run(t, c)
	task.WaitRunning(t)
	return task, task.Certificate(t).Leaf
}

// leaf runs the plugin's command line on an agent's host, with the variables
// that lead to the cluster's Consul agent and then env.
func leaf(t *testing.T, c *cluster.Cluster, on *cluster.Process, env []string, args ...string) (stdout, stderr string, err error) {
	t.Helper()
	var out, errOut strings.Builder
	cmd := on.Command(t, append([]string{c.PluginBinary(t)}, args...)...)
	cmd.Env, cmd.Stdout, cmd.Stderr = append(append(cmd.Env, "NOMAD_TOKEN="), env...), &out, &errOut
	err = cmd.Run()
	return strings.TrimSpace(out.String()), errOut.String(), err
}

// wantServers waits until the servers command prints exactly want.
func wantServers(t *testing.T, c *cluster.Cluster, on *cluster.Process, env []string, want string, flags ...string) {
	t.Helper()
	cluster.Eventually(t, fmt.Sprintf("servers %s to print %s", flags, want), func() error {
		if got, stderr, err := leaf(t, c, on, env, append([]string{"servers"}, flags...)...); got != want {
			return fmt.Errorf("it printed %q and %q (%w)", got, stderr, err)
		}
		return nil
	})
}

// renew has the task's certificate renewed, and checks that its key is new.
func renew(t *testing.T, c *cluster.Cluster, task *cluster.Task) {
	t.Helper()
	old := task.Certificate(t)
	if _, stderr, err := leaf(t, c, task.Client.Process, nil, "renew", "-state-dir", task.Client.StateDir, task.AllocID); err != nil {
		t.Fatalf("renew: %v: %s", err, stderr)
	}
	if sameKey(task.WaitNewCertificate(t, old).Leaf, old.Leaf) {
		t.Error("a renewal kept the key")
	}
}

func sameKey(a, b *x509.Certificate) bool {
	return string(a.RawSubjectPublicKeyInfo) == string(b.RawSubjectPublicKeyInfo)
}

func portOf(address string) string {
	_, port, _ := net.SplitHostPort(address)
	return port
}

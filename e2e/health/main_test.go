// Package health breaks real nodes, and holds what Nomad, status, doctor and the
// metrics say of them against what their tasks can do.
package health

import (
	"fmt"
	"os"
	"os/exec"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestMain(m *testing.M) { cluster.Main(m) }

// A datacenter is a Consul of one test's own, which it may break while the others
// run. It has no ACLs.
type datacenter struct{ server, agent *cluster.ConsulAgent }

var toStop, toRestore, withTLS datacenter

const (
	tlsCA    = `ca_file = "@DIR@/consul-agent-ca.pem"` + "\n"
	tlsFiles = tlsCA + `cert_file = "@DIR@/tls-server-consul-0.pem"` + "\n" + `key_file = "@DIR@/tls-server-consul-0-key.pem"` + "\n"
)

// Each test adds a Nomad client of its own.
var shared = cluster.Shared{
	Config: cluster.Config{ConsulACL: true, NoNomad: true},
	Setup: func(t cluster.TB, c *cluster.Cluster) {
		server := c.AddNomad(t, cluster.NomadConfig{Server: true})
		makeTLSFiles(t, c)
		toStop, toRestore = addDatacenter(t, c, "stop", ""), addDatacenter(t, c, "restore", "")
		withTLS = addDatacenter(t, c, "tls", tlsFiles+"verify_incoming_rpc = true\nverify_outgoing = true")
		for _, dc := range []datacenter{toStop, toRestore, withTLS} {
			dc.server.WaitReady(t)
			dc.agent.WaitReady(t)
		}
		server.WaitReady(t)
	},
}

// addDatacenter relies on Consul's gossip to refuse members of another datacenter,
// since the harness has each agent try to join every server.
func addDatacenter(t cluster.TB, c *cluster.Cluster, name, hcl string) (dc datacenter) {
	t.Helper()
	agent, api := c.ConsulAgent, c.Consul
	defer func() { c.ConsulAgent, c.Consul = agent, api }()
	hcl = fmt.Sprintf("datacenter = %q\n%s\n", name, hcl)
	dc.server = c.AddConsul(t, cluster.ConsulConfig{Server: true, Expect: 1, HCL: hcl + `retry_interval = "1h"`})
	dc.agent = c.AddConsul(t, cluster.ConsulConfig{HCL: hcl})
	return dc
}

func makeTLSFiles(t cluster.TB, c *cluster.Cluster) {
	t.Helper()
	for _, args := range [][]string{{"tls", "ca", "create"}, {"tls", "cert", "create", "-server", "-dc", "tls"}} {
		create := exec.Command(cluster.ConsulBinary(t), args...)
		create.Dir = c.Dir
		if out, err := create.CombinedOutput(); err != nil {
			t.Fatalf("%v: %s", err, out)
		}
	}
	testkit.Must(t, os.Chmod(c.Dir+"/tls-server-consul-0-key.pem", 0o600))
}

//go:build long

package servers

import (
	"errors"
	"fmt"
	"slices"
	"testing"

	consul "github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

const quickPromotion = `autopilot { server_stabilization_time = "1s" }` + "\n"

func TestLongCertificatesOutlastEveryConsulServer(t *testing.T) {
	c := cluster.Start(t, cluster.Config{
		ConsulServers: 3, ConsulClient: true, ConsulHCL: quickPromotion,
		Client: cluster.NomadConfig{Plugin: issuerServers},
	})
	replaceEveryServer(t, c, "")
}

func TestLongCertificatesOutlastEveryConsulServerUnderTLSAndACLs(t *testing.T) {
	c, ca, httpsPort := cluster.New(t), consultest.NewCA(t), cluster.FreePort(t)
	for range 3 {
		c.AddConsul(t, cluster.ConsulConfig{Server: true, Expect: 3, ACL: true, HCL: quickPromotion + consulTLS(ca.TLSFiles("server.dc1.consul"))})
	}
	files := ca.TLSFiles("client.dc1.consul", "127.0.0.1")
	c.AddConsul(t, cluster.ConsulConfig{ACL: true, HCL: consulTLS(files) + fmt.Sprintf("ports { https = %d }", httpsPort)}).WaitReady(t)
	c.AddNomad(t, cluster.NomadConfig{Server: true}).WaitReady(t)
	c.AddNomad(t, cluster.NomadConfig{Plugin: issuerServers + fmt.Sprintf(`
consul {
  address   = "https://127.0.0.1:%d"
  ca_file   = %[2]q
  cert_file = %[3]q
  key_file  = %[4]q
  server_tls {
    ca_file   = %[2]q
    cert_file = %[3]q
    key_file  = %[4]q
  }
}`, httpsPort, files.CAFile, files.CertFile, files.KeyFile)}).WaitReady(t)
	replaceEveryServer(t, c, c.ServiceToken(t, "web").SecretID)
}

// replaceEveryServer kills the leader and then the other two. After each loss
// a new task must start at its first try, and an old one must renew.
func replaceEveryServer(t *testing.T, c *cluster.Cluster, token string) {
	old, _ := job{id: "old", service: "web", token: token}.start(t, c)
	leader, err := c.Consul.Status().Leader()
	testkit.Must(t, err)
	originals := slices.Clone(c.ConsulServers)
	i := slices.IndexFunc(originals, func(a *cluster.ConsulAgent) bool { return a.RPCAddr == leader })
	originals[0], originals[i] = originals[i], originals[0]

	for i, server := range originals {
		if portOf(server.RPCAddr) == "8300" {
			t.Fatal("a server is on the default RPC port")
		}
		waitForVoters(t, c, 3)
		server.Kill(t)
		job{id: fmt.Sprint("after-loss-", i), service: "web", token: token}.start(t, c)
		renew(t, c, old)

		cluster.Eventually(t, "the dead server to leave Raft", func() error {
			err := errors.Join(c.Consul.Agent().ForceLeave(server.Name), c.Consul.Operator().RaftRemovePeerByAddress(server.RPCAddr, nil))
			if peers, _ := c.Consul.Status().Peers(); len(peers) != 2 {
				return fmt.Errorf("the peers are %v (%w)", peers, err)
			}
			return nil
		})
		if i < len(originals)-1 {
			replacement := server.Config
			replacement.Expect = 0
			c.AddConsul(t, replacement).WaitReady(t)
		}
	}
	if state := old.WaitRunning(t); state.Restarts > 0 {
		t.Errorf("the old task restarted %d times", state.Restarts)
	}
}

func waitForVoters(t *testing.T, c *cluster.Cluster, want int) {
	t.Helper()
	cluster.Eventually(t, fmt.Sprint(want, " voters"), func() error {
		raft, err := c.Consul.Operator().RaftGetConfiguration(nil)
		if err != nil {
			return err
		}
		if voters := slices.DeleteFunc(raft.Servers, func(s *consul.RaftServer) bool { return !s.Voter }); len(voters) != want {
			return fmt.Errorf("there are %d", len(voters))
		}
		return nil
	})
}

package servers

import (
	"fmt"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/endpoint"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestJobsServiceIsNeverTakenForAServer(t *testing.T) {
	c := monopolize(t)
	// Both answer a probe as real servers would.
	fakeConsul := consultest.NewAgent(t).AddServer(consultest.ServerOptions{})
	fakeNomad, _ := consultest.NewNomadServer(t, consultest.ServerOptions{})
	token := c.ServiceToken(t, "impostor").SecretID
	job{id: "impostor", service: "impostor", token: token, group: fmt.Sprintf(`
network {
  port "consul" { static = %s }
  port "nomad" { static = %s }
}
service {
  name    = "consul"
  address = "127.0.0.1"
  port    = "consul"
}
service {
  name    = "nomad"
  address = "127.0.0.1"
  port    = "nomad"
  tags    = ["rpc"]
}`, portOf(fakeConsul.RPCAddr), portOf(fakeNomad))}.start(t, c)
	for service, tag := range map[string]string{"consul": "", "nomad": "rpc"} {
		cluster.Eventually(t, "the job and the real server in the catalog as "+service, func() error {
			if found, _, err := c.Consul.Catalog().Service(service, tag, nil); len(found) != 2 {
				return fmt.Errorf("found %d (%w)", len(found), err)
			}
			return nil
		})
	}

	wantServers(t, c, c.Client.Process, nil, c.Server.RPCAddr)
	wantServers(t, c, c.Client.Process, nil, c.ConsulAgent.RPCAddr, "-consul")
	client := ruledClient(c)
	client.Restart(t) // so that it searches afresh
	task, _ := job{id: "ruled-after-impostor", client: client, service: "ruled"}.start(t, c)
	renew(t, c, task) // of two servers, each would have had a turn
	if tokens := fakeConsul.Tokens(); len(tokens) > 0 {
		t.Errorf("the job's service received %d tokens", len(tokens))
	}
}

func TestServersCommandExplainsAListEmptiedByACLs(t *testing.T) {
	c := share(t)
	for _, args := range [][]string{{"servers"}, {"servers", "-consul"}} {
		stdout, stderr, err := leaf(t, c, c.Client.Process, []string{"CONSUL_HTTP_TOKEN="}, args...)
		if err == nil || stdout != "" || !strings.Contains(stderr, `node_prefix "" { policy = "read" }`) {
			t.Errorf("%s with no token printed %q and %q (%v)", args, stdout, stderr, err)
		}
	}
}

func nomadTLSVariables(files endpoint.TLS) []string {
	return []string{"NOMAD_CACERT=" + files.CAFile, "NOMAD_CLIENT_CERT=" + files.CertFile, "NOMAD_CLIENT_KEY=" + files.KeyFile}
}

func TestServersOfEachRegionAreToldApartUnderMutualTLSAndACLs(t *testing.T) {
	c, ca := cluster.New(t), consultest.NewCA(t)
	agent := c.AddConsul(t, cluster.ConsulConfig{Server: true})
	addServer := func(region string) *cluster.NomadAgent {
		files := ca.TLSFiles("server." + region + ".nomad")
		return c.AddNomad(t, cluster.NomadConfig{Server: true, NoJoin: true, ACL: true, HCL: fmt.Sprintf(`
region = %q
tls {
  rpc                    = true
  verify_server_hostname = true
  ca_file                = %q
  cert_file              = %q
  key_file               = %q
}`, region, files.CAFile, files.CertFile, files.KeyFile)})
	}
	agent.WaitReady(t)
	global, eu := addServer("global"), addServer("eu")
	global.WaitReady(t)
	eu.WaitReady(t)

	check := func() {
		t.Helper()
		wantServers(t, c, agent.Process, nomadTLSVariables(ca.TLSFiles("client.global.nomad")), global.RPCAddr)
		wantServers(t, c, agent.Process, nomadTLSVariables(ca.TLSFiles("client.eu.nomad")), eu.RPCAddr, "-region", "eu")
		wantServers(t, c, agent.Process, []string{"NOMAD_CACERT=" + ca.TLSFiles().CAFile}, eu.RPCAddr, "-region", "eu")
	}
	check()
	_, err := global.API.Agent().Join(eu.SerfAddr)
	testkit.Must(t, err)
	cluster.Eventually(t, "the regions to federate", func() error {
		if regions, err := global.API.Regions().List(); len(regions) != 2 {
			return fmt.Errorf("they are %v (%w)", regions, err)
		}
		return nil
	})
	check()

	if _, stderr, err := leaf(t, c, agent.Process, nil, "servers"); err == nil || !strings.Contains(stderr, "NOMAD_CACERT") {
		t.Errorf("with no TLS files it said %q (%v)", stderr, err)
	}
}

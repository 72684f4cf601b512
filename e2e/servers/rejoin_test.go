//go:build long

package servers

import (
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/hosts"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

const rejoinOn = "nomad { rejoin = true }\n"

// site is a cluster whose hosts each have a Consul agent of their own.
type site struct {
	*cluster.Cluster
	network *hosts.Network
}

func newSite(t *testing.T) site {
	testkit.NeedRoot(t, "it makes network namespaces")
	network := hosts.New(t)
	return site{cluster.New(t), network}
}

// addConsul makes the first agent a server.
func (s site) addConsul(t *testing.T, host cluster.Host) *cluster.ConsulAgent {
	agent := s.AddConsul(t, cluster.ConsulConfig{Server: len(s.ConsulServers) == 0, Host: host})
	agent.WaitReady(t)
	return agent
}

// addServer starts a Nomad server that gossips and replicates on the private
// network, and advertises RPC on the public one.
func (s site) addServer(t *testing.T, host *hosts.Host, cfg cluster.NomadConfig) *cluster.NomadAgent {
	cfg.Server, cfg.NoJoin, cfg.Host, cfg.Consul = true, true, host.Host, s.addConsul(t, host.Host)
	rpc, serf := host.IP+":4647", host.PrivateIP+":4648"
	cfg.HCL += fmt.Sprintf(`
ports {
  rpc  = 4647
  serf = 4648
}
advertise {
  rpc  = %q
  serf = %q
}`, rpc, serf)
	server := s.AddNomad(t, cfg)
	server.RPCAddr, server.SerfAddr = rpc, serf
	return server
}

// addClient starts a Nomad client that has only Consul to find its servers.
func (s site) addClient(t *testing.T, agent *cluster.ConsulAgent, cfg cluster.NomadConfig) *cluster.NomadAgent {
	cfg.NoJoin, cfg.Host, cfg.Consul = true, agent.Host, agent
	return s.AddNomad(t, cfg)
}

func consulAt(agent *cluster.ConsulAgent) []string {
	return []string{"CONSUL_HTTP_ADDR=" + agent.HTTPAddr}
}

func waitForList(t *testing.T, client *cluster.NomadAgent, want string) {
	t.Helper()
	cluster.Eventually(t, client.Name+" to hold only "+want, func() error {
		if held, err := client.API.Agent().Servers(); !slices.Equal(held, []string{want}) {
			return fmt.Errorf("it holds %v (%w)", held, err)
		}
		return nil
	})
}

func TestLongRejoinRescuesAClientThatHoldsPrivateAddresses(t *testing.T) {
	s, binary := newSite(t), cluster.NomadRelease(t, "1.5.0")
	serverHost, aidedHost := s.network.AddServer(t), s.network.AddClient(t)
	server := s.addServer(t, serverHost, cluster.NomadConfig{Binary: binary})
	aloneAgent, aidedAgent := s.addConsul(t, s.network.AddClient(t).Host), s.addConsul(t, aidedHost.Host)
	server.WaitReady(t)
	private := net.JoinHostPort(serverHost.PrivateIP, portOf(server.RPCAddr))
	dials := aidedHost.RecordPrivateDials(t, portOf(server.RPCAddr), portOf(server.HTTPAddr), portOf(server.SerfAddr),
		portOf(s.ConsulServers[0].RPCAddr))

	wantServers(t, s.Cluster, aidedAgent.Process, consulAt(aidedAgent), server.RPCAddr)
	if made := dials(); len(made) > 0 {
		t.Errorf("the servers command dialled %v", made)
	}

	alone := s.addClient(t, aloneAgent, cluster.NomadConfig{Binary: binary, Plugin: issuerServers})
	waitForList(t, alone, private)
	aided := s.addClient(t, aidedAgent, cluster.NomadConfig{Binary: binary, Plugin: issuerServers + rejoinOn})
	waitForList(t, aided, server.RPCAddr)
	aided.WaitReady(t)
	task, _ := job{id: "rescued", client: aided, service: "web", config: `
command     = "/bin/sh"
args        = ["-c", "openssl x509 -noout -ext subjectAltName -in $LEAF_CERT_FILE; sleep 3600"]
change_mode = "noop"`}.start(t, s.Cluster)
	task.WaitLog(t, "web.service.consul", 1)

	waitForList(t, alone, private)
	if nodes, _, err := server.API.Nodes().List(nil); err != nil || len(nodes) != 1 {
		t.Errorf("the server knows %d nodes (%v), want the client without rejoin still stranded", len(nodes), err)
	}
	plugin, made := aided.PluginPID(t), dials()
	if !slices.Contains(made, hosts.Dial{Address: private, PID: plugin}) {
		t.Errorf("the plugin (%d) was not seen to probe the client's list: %v", plugin, made)
	}
	if others := slices.DeleteFunc(made, func(d hosts.Dial) bool { return d.Address == private }); len(others) > 0 {
		t.Errorf("private addresses that the client did not hold were dialled: %v", others)
	}
}

func TestLongUnderNomadACLsTheRemedyIsLoggedAndWorks(t *testing.T) {
	s := newSite(t)
	server := s.addServer(t, s.network.AddServer(t), cluster.NomadConfig{ACL: true})
	agent := s.addConsul(t, s.network.AddClient(t).Host)
	server.WaitReady(t)
	const noDiscovery, remedy = "consul { client_auto_join = false }\n", "retry_join = ["
	s.WriteFile(t, "nomad-token", s.NomadToken)
	client := s.addClient(t, agent, cluster.NomadConfig{ACL: true, HCL: noDiscovery, Plugin: `
nomad {
  rejoin     = true
  token_file = "@DIR@/nomad-token"
}`})
	cluster.Eventually(t, "the warning", func() error {
		if count := strings.Count(client.Log(), remedy); count != 1 {
			return fmt.Errorf("the remedy was logged %d times", count)
		}
		return nil
	})

	client.Config.HCL += fmt.Sprintf(`client {
  server_join { retry_join = ["exec=%s servers -ips"] }
}`, s.PluginBinary(t))
	client.Restart(t)
	waitForList(t, client, server.RPCAddr)
}

func TestLongServersOnIPv6(t *testing.T) {
	s := newSite(t)
	onIPv6 := func(h *hosts.Host) cluster.Host { return cluster.Host{NetNS: h.NetNS, IP: h.IPv6} }
	consulServer := s.addConsul(t, onIPv6(s.network.AddServer(t)))
	server := s.AddNomad(t, cluster.NomadConfig{Server: true, Host: consulServer.Host, Consul: consulServer})
	agent := s.addConsul(t, onIPv6(s.network.AddClient(t)))
	server.WaitReady(t)
	wantServers(t, s.Cluster, agent.Process, consulAt(agent), server.RPCAddr)
	wantServers(t, s.Cluster, agent.Process, consulAt(agent), consulServer.RPCAddr, "-consul")
	wantServers(t, s.Cluster, agent.Process, consulAt(agent), server.Host.IP, "-ips")

	client := s.addClient(t, agent, cluster.NomadConfig{HCL: "consul { client_auto_join = false }", Plugin: issuerServers + rejoinOn})
	waitForList(t, client, server.RPCAddr)
	client.WaitReady(t)
	job{id: "ipv6", service: "web"}.start(t, s.Cluster)
}

package proxy_test

import (
	"fmt"
	"os"
	"strconv"
	"testing"

	consul "github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/meshtest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/probe"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func (w *world) spawn(t *testing.T, name string, args ...string) *cluster.Process {
	process := w.Spawn(t, name, cluster.Host{}, args...)
	t.Cleanup(func() { process.Kill(t) })
	return process
}

// bothWays has another proxy, named peer, call ours and be called by it. start runs
// that proxy for a sidecar's registration.
func (w *world) bothWays(t *testing.T, peer string, start func(sidecarID string)) {
	ours := "ours-" + peer
	w.intend(t, peer, ours, allow)
	w.intend(t, ours, peer, allow)
	mine, theirs := meshtest.Serve(testkit.Listen(t), meshtest.Greet(ours)), meshtest.Serve(testkit.Listen(t), meshtest.Greet(peer))
	ourPort, ourUpstream, theirUpstream := cluster.FreePort(t), cluster.FreePort(t), cluster.FreePort(t)
	register(t, w.Consul, consul.AgentServiceRegistration{Name: ours, Port: ourPort})
	register(t, w.Consul, consul.AgentServiceRegistration{
		Kind: consul.ServiceKindConnectProxy, Name: peer + "-sidecar-proxy", Port: cluster.FreePort(t),
		Proxy: &consul.AgentServiceConnectProxyConfig{
			DestinationServiceName: peer, LocalServicePort: theirs.Port(), Upstreams: []consul.Upstream{{DestinationName: ours, LocalBindPort: theirUpstream}},
		},
	})
	start(peer + "-sidecar-proxy")
	w.runProxy(t, w.servers, ours, ours, inbound(ourPort, mine.Port())+upstream(peer, ourUpstream, ""), "")
	waitReaches(t, meshtest.TCP(local(theirUpstream)), ours)
	waitReaches(t, meshtest.TCP(local(ourUpstream)), peer)
	w.intend(t, peer, ours, deny)
	waitRefused(t, meshtest.TCP(local(theirUpstream)))
	w.intend(t, ours, peer, deny)
	waitRefused(t, meshtest.TCP(local(ourUpstream)))
}

func (w *world) builtInProxy(t *testing.T) {
	w.bothWays(t, "builtin", func(id string) { w.spawn(t, "builtin", cluster.ConsulBinary(t), "connect", "proxy", "-proxy-id", id) })
}

func (w *world) envoy(t *testing.T) {
	envoy := os.Getenv("ENVOY_BIN")
	if envoy == "" {
		t.Skip("set ENVOY_BIN to an Envoy that this Consul supports")
	}
	w.bothWays(t, "envoy", func(id string) {
		w.spawn(t, "envoy", cluster.ConsulBinary(t), "connect", "envoy", "-proxy-id", id, "-envoy-binary", envoy,
			"-grpc-addr", local(w.grpcPort), "-admin-bind", local(cluster.FreePort(t)), "--", "--disable-hot-restart")
	})
}

// certificateFiles returns a service's certificate and key in one file, and the roots.
func (w *world) certificateFiles(t *testing.T, agent *consul.Client, service string) (combined, roots string) {
	var leaf *consul.LeafCert
	cluster.Eventually(t, "a leaf for "+service, func() (err error) {
		leaf, _, err = agent.Agent().ConnectCALeaf(service, nil)
		return err
	})
	return w.WriteFile(t, service+".pem", leaf.CertPEM+"\n"+leaf.PrivateKeyPEM), w.WriteFile(t, service+"-ca.pem", w.Roots(t).Roots[0].RootCertPEM)
}

func (w *world) runHAProxy(t *testing.T, name, format string, args ...any) {
	const defaults = "global\nnbthread 1\nmaxconn 100\ndefaults\nmode tcp\ntimeout connect 5s\ntimeout client 1m\ntimeout server 1m\n"
	w.spawn(t, name, "haproxy", "-db", "-f", w.WriteFile(t, name+".cfg", defaults+fmt.Sprintf(format, args...)+"\n"))
}

// HAProxy has Envoy's habits here: TLS 1.2 at most, and a list for ALPN. As a server it
// stands in for a terminating gateway, which has a name of its own and routes by SNI.
func (w *world) haproxy(t *testing.T) {
	w.intend(t, "legacy", "modern", allow)
	modern := w.serve(t, w.agent, "modern", "")
	program := meshtest.Serve(testkit.Listen(t), meshtest.Greet("legacy"))
	combined, roots := w.certificateFiles(t, w.Consul, "legacy")
	in, out := cluster.FreePort(t), cluster.FreePort(t)
	w.runHAProxy(t, "habits", `
		listen out
			bind %[1]s
			server modern %[2]s %[3]s
		listen in
			bind %[4]s %[3]s
			tcp-request content reject unless { ssl_fc_sni legacy.default.dc1.internal.%[5]s }
			server program %[6]s`,
		local(out), local(modern.port), fmt.Sprintf("ssl crt %s ca-file %s verify required ssl-max-ver TLSv1.2 alpn h2,http/1.1", combined, roots),
		local(in), w.ca.TrustDomain, program.Addr())
	register(t, w.Consul, consul.AgentServiceRegistration{
		Kind: consul.ServiceKindConnectProxy, Name: "terminating", Port: in, Proxy: &consul.AgentServiceConnectProxyConfig{DestinationServiceName: "legacy"},
	})
	waitReaches(t, meshtest.TCP(local(out)), "modern")
	_, dial := w.call(t, w.servers, "newcomer", "legacy", "")
	testkit.Must(t, dial.Reaches("legacy"))
}

// The service in dc2 is Consul's built-in proxy. Each way to it has a port of its own,
// which marks the line, so that the answer says which way a call went.
func (w *world) meshGateways(t *testing.T) {
	w.intend(t, "traveller", "abroad", allow)
	ports := map[string]int{}
	for _, way := range []string{"none", "local", "remote"} {
		ports[way] = cluster.FreePort(t)
		program := meshtest.Serve(testkit.Listen(t), meshtest.Greet(way))
		w.spawn(t, "abroad-"+way, cluster.ConsulBinary(t), "connect", "proxy", "-http-addr", w.dc2.HTTPAddr,
			"-service", "abroad", "-service-addr", program.Addr().String(), "-listen", local(ports[way]))
	}
	wan := func(port int) map[string]consul.ServiceAddress {
		return map[string]consul.ServiceAddress{"wan": {Address: "127.0.0.1", Port: port}}
	}
	ours, theirs, unused := cluster.FreePort(t), cluster.FreePort(t), cluster.FreePort(t)
	const gateway = `
		listen gateway%[1]d
			bind 127.0.0.1:%[1]d
			tcp-request inspect-delay 5s
			tcp-request content accept if { req.ssl_sni abroad.default.dc2.internal.%[2]s }
			tcp-request content reject
			server abroad 127.0.0.1:%[3]d`
	w.runHAProxy(t, "gateways", "%s", fmt.Sprintf(gateway, ours, w.ca.TrustDomain, ports["local"])+fmt.Sprintf(gateway, theirs, w.ca.TrustDomain, ports["remote"]))
	none := &consul.AgentServiceConnectProxyConfig{}
	register(t, w.Consul, consul.AgentServiceRegistration{Kind: consul.ServiceKindMeshGateway, Name: "door", Port: ours, TaggedAddresses: wan(unused), Proxy: none})
	register(t, w.dc2.API, consul.AgentServiceRegistration{Kind: consul.ServiceKindMeshGateway, Name: "port", Port: unused, TaggedAddresses: wan(theirs), Proxy: none})
	register(t, w.dc2.API, consul.AgentServiceRegistration{Name: "abroad", Port: unused, TaggedAddresses: wan(ports["none"])})

	listeners, dialers := upstream("nowhere", cluster.FreePort(t), `datacenter = "dc9"`), map[string]meshtest.Dialer{}
	for way := range ports {
		port := cluster.FreePort(t)
		listeners, dialers[way] = listeners+upstream("abroad", port, "datacenter = \"dc2\"\nmesh_gateway = "+strconv.Quote(way)), meshtest.TCP(local(port))
	}
	task := w.runProxy(t, w.agent, "traveller", "traveller", listeners, "")
	for way, dial := range dialers {
		waitReaches(t, dial, way)
	}
	out, _ := w.leaf(t, task, "status")
	wantText(t, out, "abroad@dc2, through mesh gateways: "+local(theirs), "nowhere@dc9: No path to datacenter")

	w.wantProbe(t, task, probe.OK, "abroad@dc2", "abroad@dc2")

	t.Log("the health that counts is the target's")
	testkit.Must(t, w.dc2.API.Agent().EnableServiceMaintenance("abroad", ""))
	waitRefused(t, dialers["local"])
}

// Package proxy_test shows the mesh on real Nomad and Consul, with ACLs and default deny.
package proxy_test

import (
	"cmp"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	consul "github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/hosts"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/meshtest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestMain(m *testing.M) {
	hosts.Isolate()
	cluster.Main(m)
}

// world has two Nomad clients, each with a Consul agent of its own, and a second
// Consul datacenter.
type world struct {
	*cluster.Cluster

	// agent and servers are the Nomad clients, by their issuer.
	agent, servers *cluster.NomadAgent
	// link is between the plugin of servers and its Consul agent.
	link     *cluster.Proxy
	metrics  string
	grpcPort int
	dc2      *cluster.ConsulAgent
	// ca has the key of Consul's first root.
	ca    meshtest.CA
	plain string
	// permitted has the permissions that link adds to an intention, by its source and destination.
	permitted sync.Map
}

func newWorld(t *testing.T) *world {
	testkit.NeedRoot(t, "for bridge mode and dynamic users")
	if version := cluster.VersionOf(t, cluster.NomadBinary(t)); !version.AtLeast(1, 8) {
		t.Skipf("Nomad %s has no dynamic users", version)
	}
	w := &world{Cluster: cluster.New(t), metrics: local(cluster.FreePort(t)), grpcPort: cluster.FreePort(t)}
	var err error
	w.ca.Key, err = identity.EC256.Generate()
	testkit.Must(t, err)
	der, err := x509.MarshalPKCS8PrivateKey(w.ca.Key)
	testkit.Must(t, err)
	forNomad := func(grpcPort int) string {
		return fmt.Sprintf("enable_central_service_config = true\nports { grpc = %d }\n", grpcPort)
	}
	server := w.AddConsul(t, cluster.ConsulConfig{Server: true, ACL: true, WAN: true, HCL: forNomad(w.grpcPort) +
		fmt.Sprintf("connect { ca_config { private_key = %q } }", pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der}))})
	agent := w.AddConsul(t, cluster.ConsulConfig{ACL: true, HCL: forNomad(cluster.FreePort(t))})
	server.WaitReady(t)
	w.AddNomad(t, cluster.NomadConfig{Server: true, Consul: server, HCL: server.ConnectHCL(t)})
	w.dc2 = w.AddConsul(t, cluster.ConsulConfig{Server: true, ACL: true, Secondary: "dc2", HCL: `acl {
		enable_token_replication = true
		tokens { replication = "@CONSUL_TOKEN@" }
	}`})
	w.plain = w.Build(t, "example/plain")
	agent.WaitReady(t)
	w.Server.WaitReady(t)
	w.ConsulAgent, w.Consul = server, server.API

	w.link = cluster.NewHTTPProxy(t, server.HTTPAddr)
	w.link.Intercept(w.addPermissions)
	// Both have a rule for the example, but only one lends its token to proxies.
	token := w.ServiceToken(t, "visitor").SecretID
	const rule = `allow { namespace = "default" job = "mesh*" services = ["visitor"] }`
	w.servers = w.addClient(t, server, 0, fmt.Sprintf("issuer = \"servers\"\nmetrics_address = %q\nconsul { address = %q token = %q }\n%s", w.metrics, w.link.Addr, token, rule))
	w.agent = w.addClient(t, agent, 1, fmt.Sprintf("allow_proxy = true\nconsul { token = %q }\n%s", token, rule))
	w.servers.WaitReady(t)
	w.agent.WaitReady(t)
	w.dc2.WaitReady(t)

	roots := w.Roots(t)
	certs, err := identity.ParseCertificates([]byte(roots.Roots[0].RootCertPEM))
	testkit.Must(t, err)
	w.ca.Root, w.ca.TrustDomain = certs[0], roots.TrustDomain
	return w
}

// addClient gives the nth client users and ports of its own, since both share one host.
func (w *world) addClient(t *testing.T, agent *cluster.ConsulAgent, n int, plugin string) *cluster.NomadAgent {
	return w.AddNomad(t, cluster.NomadConfig{
		Consul: agent, Plugin: "rotation_window = \"0s\"\n" + plugin,
		Users: cluster.UserRange{Min: 81000 + 1000*n, Max: 81999 + 1000*n},
		// Nomad runs "consul connect envoy" for every sidecar.
		Env: []string{"PATH=" + filepath.Dir(cluster.ConsulBinary(t)) + ":/usr/sbin:/usr/bin:/sbin:/bin"},
		HCL: agent.ConnectHCL(t) + fmt.Sprintf(`client {
			network_interface = %q
			cni_path          = "/usr/lib/cni:/opt/cni/bin"
			min_dynamic_port  = 2%[2]d000
			max_dynamic_port  = 2%[2]d999
		}`, hosts.Interface, n+1),
	})
}

// TestMesh has one cluster for all. What disturbs the cluster comes last, and alone.
func TestMesh(t *testing.T) {
	w := newWorld(t)
	t.Run("together", func(t *testing.T) {
		for _, test := range []struct {
			name string
			run  func(*world, *testing.T)
		}{
			{"a program's last call", (*world).lastCall},
			{"a rolling update", (*world).rollingUpdate},
			{"a rolling update of sidecars", (*world).rollingSidecars},
			{"a rolling update under HTTP", (*world).rollingHTTP},
			{"timeouts and retries", (*world).timeoutsAndRetries},
			{"a canary", (*world).canary},
			{"permissions", (*world).permissions},
			{"curl and nginx", (*world).curlAndNginx},
			{"gRPC", (*world).grpcCalls},
			{"HAProxy in HTTP mode", (*world).haproxyHTTP},
			{"a usual Connect job", (*world).connectJob},
			{"the examples", (*world).examples},
			{"exposed checks", (*world).exposedChecks},
			{"mesh gateways", (*world).meshGateways},
			{"a refused token", (*world).refusedToken},
			{"PostgreSQL and Redis", (*world).databases},
			{"refusals", (*world).refusals},
			{"the built-in proxy", (*world).builtInProxy},
			{"HAProxy", (*world).haproxy},
			{"Envoy", (*world).envoy},
			{"the discovery chain", (*world).discoveryChain},
			{"health and weights", (*world).healthAndWeights},
			{"bad certificates", (*world).badCertificates},
			{"upstream ports", (*world).upstreamPorts},
			{"sockets", (*world).sockets},
			{"a proxy-only task", (*world).proxyOnlyTask},
			{"what an operator sees", (*world).operatorsView},
			{"probe's causes", (*world).probeCauses},
			{"probe from a bridge", (*world).probeFromBridge},
		} {
			t.Run(test.name, func(t *testing.T) {
				t.Parallel()
				test.run(w, t)
			})
		}
	})
	t.Run("a deny", w.deny)
	t.Run("memory", w.memory)
	t.Run("memory under HTTP", w.memoryUnderHTTP)
	t.Run("a hundred proxies", w.hundredProxies)
	t.Run("a drain", w.drain)
	t.Run("outages", w.outages)
	t.Run("a reboot", w.reboot)
}

func local(port int) string { return fmt.Sprint("127.0.0.1:", port) }

func on(client *cluster.NomadAgent) string {
	return fmt.Sprintf("constraint {\nattribute = \"${node.unique.name}\"\nvalue = %q\n}\n", client.Name)
}

// leafTask is the HCL of a task with a token of its own. config and rest add to it.
func (w *world) leafTask(t *testing.T, name, service, config, rest string) string {
	if !strings.Contains(rest, "CONSUL_HTTP_TOKEN") {
		rest += fmt.Sprintf("\nenv { CONSUL_HTTP_TOKEN = %q }", w.ServiceToken(t, service).SecretID)
	}
	return fmt.Sprintf("task %q {\ndriver = \"leaf\"\nconfig {\nservice = %q\n%s\n}\n%s\n}\n", name, service, config, rest)
}

// runGroup runs a job of one group, which fails at its first failure.
func (w *world) runGroup(t *testing.T, client *cluster.NomadAgent, id, group string) *cluster.Job {
	t.Helper()
	return w.Run(t, fmt.Sprintf(`job %q {
		%s
		group "g" {
			restart {
				attempts = 0
				mode     = "fail"
			}
			reschedule {
				attempts  = 0
				unlimited = false
			}
			%s
		}
	}`, id, on(client), group))
}

// runProxy starts a proxy-only task on the host's network, for programs within the test.
func (w *world) runProxy(t *testing.T, client *cluster.NomadAgent, id, service, listeners, rest string) *cluster.Task {
	t.Helper()
	task := w.runGroup(t, client, id, w.leafTask(t, "proxy", service, "proxy {\n"+listeners+"\n}", rest)).Task(t, "proxy")
	task.WaitRunning(t)
	return task
}

func inbound(listen, to int) string {
	return fmt.Sprintf("inbound {\nlisten = %d\nto = %d\n}\n", listen, to)
}

// upstream admits the test itself, which is root.
func upstream(service string, listen int, rest string) string {
	return fmt.Sprintf("upstream {\nservice = %q\nlisten = %d\nusers = [\"root\"]\n%s\n}\n", service, listen, rest)
}

// service is a program within the test, behind a proxy-only task.
type service struct {
	*cluster.Task

	program *meshtest.Server
	// port takes mutual TLS.
	port int
}

func (w *world) serve(t *testing.T, client *cluster.NomadAgent, name, rest string) service {
	t.Helper()
	s := service{program: meshtest.Serve(testkit.Listen(t), meshtest.Greet(name)), port: cluster.FreePort(t)}
	register(t, w.Consul, consul.AgentServiceRegistration{Name: name, Port: s.port})
	s.Task = w.runProxy(t, client, name, name, inbound(s.port, s.program.Port()), rest)
	return s
}

// call starts a proxy for one service that calls another, and returns the way in.
func (w *world) call(t *testing.T, client *cluster.NomadAgent, from, to, rest string) (*cluster.Task, meshtest.Dialer) {
	t.Helper()
	port := cluster.FreePort(t)
	return w.runProxy(t, client, from, from, upstream(to, port, ""), rest), meshtest.TCP(local(port))
}

// register adds an instance on loopback, a native one unless it has a kind, and waits for the catalog.
func register(t *testing.T, agent *consul.Client, r consul.AgentServiceRegistration) {
	t.Helper()
	if r.ID, r.Address = cmp.Or(r.ID, r.Name), cmp.Or(r.Address, "127.0.0.1"); r.Kind == "" {
		r.Connect = &consul.AgentServiceConnect{Native: true}
	}
	testkit.Must(t, agent.Agent().ServiceRegister(&r))
	t.Cleanup(func() { _ = agent.Agent().ServiceDeregister(r.ID) }) // the test may have done so
	cluster.Until(t, "the catalog to list "+r.ID, func() bool {
		found, _, _ := agent.Catalog().Service(r.Name, "", &consul.QueryOptions{Filter: fmt.Sprintf("ServiceID == %q", r.ID)})
		return len(found) > 0
	})
}

// instance registers a server within the test, which speaks mutual TLS itself and answers as id.
func (w *world) instance(t *testing.T, r consul.AgentServiceRegistration) *meshtest.Server {
	t.Helper()
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", ":0") // the network is the test's own
	testkit.Must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	server := meshtest.Serve(meshtest.WithTLS(listener, w.ca.Service(t, r.Name)), meshtest.Greet(cmp.Or(r.ID, r.Name)))
	r.Port = server.Port()
	register(t, w.Consul, r)
	return server
}

// waitHealthy waits until a service has so many instances in the mesh that pass.
func (w *world) waitHealthy(t *testing.T, name string, count int) {
	t.Helper()
	cluster.Until(t, fmt.Sprintf("%d healthy instances of %s", count, name), func() bool {
		entries, _, _ := w.Consul.Health().Connect(name, "", true, nil)
		return len(entries) == count
	})
}

var intentionIDs sync.Map

// intend writes an intention with the calls that Consul 1.7 has.
func (w *world) intend(t *testing.T, from, to string, action consul.IntentionAction) {
	t.Helper()
	intention := &consul.Intention{SourceName: from, DestinationName: to, Action: action, SourceType: consul.IntentionSourceConsul}
	key := [...]string{w.Dir, from, to}
	var err error
	if id, exists := intentionIDs.Load(key); exists {
		intention.ID = id.(string)
		_, err = w.Consul.Connect().IntentionUpdate(intention, nil) //nolint:staticcheck // its successor needs Consul 1.9
	} else if intention.ID, _, err = w.Consul.Connect().IntentionCreate(intention, nil); err == nil { //nolint:staticcheck // the same
		intentionIDs.Store(key, intention.ID)
	}
	testkit.Must(t, err)
}

const allow, deny = consul.IntentionActionAllow, consul.IntentionActionDeny

// configure writes a config entry from its JSON or HCL.
func (w *world) configure(t *testing.T, format string, args ...any) {
	t.Helper()
	path := w.WriteFile(t, fmt.Sprintf("entry%d", cluster.FreePort(t)), fmt.Sprintf(format, args...))
	if out, err := w.ConsulAgent.Command(t, cluster.ConsulBinary(t), "config", "write", path).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
}

// leaf runs one of the driver's commands on a task's node.
func (w *world) leaf(t *testing.T, task *cluster.Task, command string, args ...string) (string, error) {
	t.Helper()
	args = append([]string{w.PluginBinary(t), command, "-state-dir", task.Client.StateDir}, append(args, task.AllocID)...)
	out, err := task.Client.Command(t, args...).Output()
	return string(out), err
}

// inside returns a dialer for a port on the loopback of a task in bridge mode.
func inside(t *testing.T, task *cluster.Task, port int) meshtest.Dialer {
	host := cluster.Host{NetNS: "/var/run/netns/" + task.AllocID}
	return func() (net.Conn, error) { return host.Dial(t.Context(), "tcp", local(port)) }
}

func waitReaches(t *testing.T, dial meshtest.Dialer, name string) {
	t.Helper()
	cluster.Eventually(t, "a call to reach "+name, func() error { return dial.Reaches(name) })
}

func waitRefused(t *testing.T, dial meshtest.Dialer) {
	t.Helper()
	cluster.Eventually(t, "a call to fail", func() error {
		if name, err := dial.Call(); err == nil {
			return errors.New(name + " answered")
		}
		return nil
	})
}

func wantText(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(strings.Join(strings.Fields(text), " "), part) {
			t.Errorf("want %q in:\n%s", part, text)
		}
	}
}

func wantNoRestart(t *testing.T, tasks ...*cluster.Task) {
	t.Helper()
	for _, task := range tasks {
		// Nomad's servers learn of a start some time after the task has begun to work.
		if state := task.WaitRunning(t); state.Restarts != 0 {
			t.Errorf("task %s has had %d restarts, want it to have run throughout", task.Name, state.Restarts)
		}
	}
}

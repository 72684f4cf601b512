package main

import (
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"

	consul "github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/footprint"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/meshtest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

var (
	leafProxy    = contender{name: "leaf proxy"}
	builtInProxy = contender{name: "consul connect proxy"}
	haproxy      = contender{name: "HAProxy"}
	envoy        = contender{name: "Envoy"}
	noProxy      = contender{name: "no proxy"}
)

func withEnvoy(contenders ...contender) []contender {
	if os.Getenv("ENVOY_BIN") != "" {
		return append(contenders, envoy)
	}
	return contenders
}

func need(t cluster.TB, programs ...string) {
	for _, program := range programs {
		if _, err := exec.LookPath(program); err != nil {
			t.Fatalf("this scenario needs %s: install it, or leave the scenario out with -only", program)
		}
	}
}

// With smallProxy MB ours has one thread, as the rivals do.
const smallProxy = 32

// pairSpec describes a caller's proxy and a service's.
type pairSpec struct {
	program string
	// memory is in MB. HAProxy gets room for about as many connections as that gives ours.
	memory int
	http   bool

	service string
	in, out int
}

// proxyPair is a running pair. inbound recognises the processes of the service's proxy.
type proxyPair struct {
	dial    meshtest.Dialer
	inbound func(footprint.Process) bool
	// address is where dial goes.
	address string
}

// startPair starts new processes, for a new service that only "caller" may call.
func (a *arena) startPair(t cluster.TB, c contender, spec pairSpec) proxyPair {
	if c == noProxy {
		return proxyPair{dial: meshtest.TCP(spec.program), address: spec.program}
	}
	a.bench.jobs++
	spec.service, spec.in, spec.out = fmt.Sprint("service", a.bench.jobs), cluster.FreePort(t), cluster.FreePort(t)
	a.intend(t, "*", spec.service, consul.IntentionActionDeny)
	a.intend(t, "caller", spec.service, consul.IntentionActionAllow)
	if c != envoy {
		a.register(t, consul.AgentServiceRegistration{Name: spec.service, Port: spec.in, Connect: &consul.AgentServiceConnect{Native: true}})
	}
	start := map[contender]func(cluster.TB, pairSpec) func(footprint.Process) bool{
		leafProxy: a.startLeafProxies, builtInProxy: a.startBuiltInProxies, haproxy: a.startHAProxies, envoy: a.startEnvoys,
	}[c]
	return proxyPair{dial: meshtest.TCP(local(spec.out)), inbound: start(t, spec), address: local(spec.out)}
}

func local(port int) string { return fmt.Sprint("127.0.0.1:", port) }

func (a *arena) register(t cluster.TB, r consul.AgentServiceRegistration) {
	testkit.Must(t, a.Consul.Agent().ServiceRegister(&r))
}

func (a *arena) intend(t cluster.TB, from, to string, action consul.IntentionAction) (id string) {
	//nolint:staticcheck // its successor needs Consul 1.9
	id, _, err := a.Consul.Connect().IntentionCreate(&consul.Intention{SourceName: from, DestinationName: to, Action: action, SourceType: consul.IntentionSourceConsul}, nil)
	testkit.Must(t, err)
	return id
}

func (a *arena) spawn(t cluster.TB, name string, args ...string) func(footprint.Process) bool {
	process := a.Spawn(t, name, cluster.Host{}, args...)
	t.Cleanup(func() { process.Kill(t) })
	return func(p footprint.Process) bool { return p.PID == process.PID() }
}

func (a *arena) startLeafProxies(t cluster.TB, s pairSpec) func(footprint.Process) bool {
	task := func(name, service, listener string) string {
		return fmt.Sprintf("task %q {\ndriver = \"leaf\"\nresources { memory = %d }\nconfig {\nservice = %q\nproxy {\n%s\n}\n}\n}\n", name, s.memory, service, listener)
	}
	job := a.Run(t, fmt.Sprintf("job %q {\ngroup \"g\" {\n%s%s}\n}", s.service,
		task("in", s.service, fmt.Sprintf("inbound {\nlisten = %d\nto = %q\n}", s.in, s.program)),
		task("out", "caller", fmt.Sprintf("upstream {\nservice = %q\nlisten = %d\nusers = [\"root\"]\n}", s.service, s.out))))
	t.Cleanup(func() { job.Stop(t) })
	name := job.Task(t, "in").AllocID + "/in"
	return func(p footprint.Process) bool { return slices.Contains(p.Args, name) }
}

func (a *arena) startBuiltInProxies(t cluster.TB, s pairSpec) func(footprint.Process) bool {
	binary := cluster.ConsulBinary(t)
	a.spawn(t, "out-"+s.service, binary, "connect", "proxy", "-service", "caller", "-upstream", fmt.Sprint(s.service, ":", s.out))
	return a.spawn(t, "in-"+s.service, binary, "connect", "proxy", "-service", s.service, "-service-addr", s.program, "-listen", local(s.in))
}

// Each HAProxy resumes its sessions, which is the default, and in HTTP keeps its connections alive and names the caller.
func (a *arena) startHAProxies(t cluster.TB, s pairSpec) func(footprint.Process) bool {
	const isCaller = "{ ssl_c_s_dn(CN) -m beg caller. }"
	mode, rule := "mode tcp", "tcp-request session reject unless "+isCaller
	if s.http {
		mode = "mode http\nhttp-reuse always"
		rule = "http-request deny unless " + isCaller + " { path_beg /api/ }\nhttp-request set-header x-forwarded-client-cert %[ssl_c_s_dn]"
	}
	roots := a.WriteFile(t, "roots.pem", a.Roots(t).Roots[0].RootCertPEM)
	run := func(name, config string) func(footprint.Process) bool {
		leaf, _, err := a.Consul.Agent().ConnectCALeaf(name, nil)
		testkit.Must(t, err)
		secure := fmt.Sprintf("ssl crt %s ca-file %s verify required", a.WriteFile(t, name+".pem", leaf.CertPEM+"\n"+leaf.PrivateKeyPEM), roots)
		head := fmt.Sprintf("global\nnbthread 1\nmaxconn %d\nlisten mesh\n%s\ntimeout connect 5s\ntimeout client 10m\ntimeout server 10m\n", 80+8*s.memory, mode)
		return a.spawn(t, "haproxy-"+s.service+name, "haproxy", "-db", "-f", a.WriteFile(t, s.service+name+".cfg", head+strings.ReplaceAll(config, "@SSL@", secure)+"\n"))
	}
	run("caller", fmt.Sprintf("bind %s\nserver s %s @SSL@", local(s.out), local(s.in)))
	return run(s.service, fmt.Sprintf("bind %s @SSL@\n%s\nserver s %s", local(s.in), rule, s.program))
}

// The consul command becomes Envoy, with the same process ID.
func (a *arena) startEnvoys(t cluster.TB, s pairSpec) func(footprint.Process) bool {
	run := func(id string, port int, proxy consul.AgentServiceConnectProxyConfig) func(footprint.Process) bool {
		a.register(t, consul.AgentServiceRegistration{Kind: consul.ServiceKindConnectProxy, Name: id, Address: "127.0.0.1", Port: port, Proxy: &proxy})
		return a.spawn(t, id, cluster.ConsulBinary(t), "connect", "envoy", "-proxy-id", id, "-envoy-binary", os.Getenv("ENVOY_BIN"),
			"-grpc-addr", local(a.grpcPort), "-admin-bind", local(cluster.FreePort(t)), "--", "--disable-hot-restart", "--concurrency", "1")
	}
	run("out-"+s.service, cluster.FreePort(t), consul.AgentServiceConnectProxyConfig{
		DestinationServiceName: "caller", Upstreams: []consul.Upstream{{DestinationName: s.service, LocalBindPort: s.out}},
	})
	return run("in-"+s.service, s.in, consul.AgentServiceConnectProxyConfig{
		DestinationServiceName: s.service, LocalServicePort: int(netip.MustParseAddrPort(s.program).Port()),
	})
}

// memory returns the private MiB of the service's proxy.
func (a *arena) memory(t cluster.TB, pair proxyPair) (private float64) {
	for _, p := range footprint.All(t, a.Cluster) {
		if pair.inbound(p) {
			private += float64(p.Private) / footprint.MiB
		}
	}
	return private
}

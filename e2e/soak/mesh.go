package main

import (
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"syscall"

	consul "github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/footprint"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// The friend may always call. The suspect's intention is flipped.
const friend, suspect = "friend", "suspect"

// mesh has, on each node, both callers and an instance for each protocol. Their programs are within the soak.
type mesh struct {
	callers, instances []*proxyTask

	intention *consul.Intention
	// allowed ends the excuse for the suspect's calls. It is nil while they are allowed.
	allowed func()
}

// proxyTask is a running proxy-only task.
type proxyTask struct {
	name, service string
	node          *node
	job           *cluster.Job
	task          *cluster.Task
	// ports has a caller's upstreams, by service.
	ports map[string]int
	// These count what the soak has killed.
	shimsEnded   uint64
	proxiesEnded int
}

func (w *world) startMesh(t cluster.TB) {
	w.intend(t, &consul.Intention{SourceName: "*", Action: consul.IntentionActionDeny})
	w.intend(t, &consul.Intention{SourceName: friend, Action: consul.IntentionActionAllow})
	w.mesh.intention = &consul.Intention{SourceName: suspect, Action: consul.IntentionActionAllow}
	w.intend(t, w.mesh.intention)
	for _, p := range protocols {
		_, _, err := w.Consul.ConfigEntries().Set(&consul.ServiceConfigEntry{Kind: consul.ServiceDefaults, Name: p.name, Protocol: p.name}, nil)
		testkit.Must(t, err)
		for _, n := range w.nodes {
			w.startInstance(t, n, p)
		}
	}
	w.awaitInstances(t)
	for _, n := range w.nodes {
		for _, service := range []string{friend, suspect} {
			ports, listeners := map[string]int{}, new(strings.Builder)
			for _, p := range protocols {
				ports[p.name] = cluster.FreePort(t)
				fmt.Fprintf(listeners, "upstream {\nservice = %q\nlisten = %d\nusers = [\"root\"]\n}\n", p.name, ports[p.name])
			}
			caller := w.startProxy(t, n, service, listeners.String())
			caller.ports, w.mesh.callers = ports, append(w.mesh.callers, caller)
		}
	}
}

// intend writes an intention for every destination.
//
//nolint:staticcheck // the successors of these calls need Consul 1.9
func (w *world) intend(t cluster.TB, intention *consul.Intention) {
	var err error
	if intention.DestinationName, intention.SourceType = "*", consul.IntentionSourceConsul; intention.ID == "" {
		intention.ID, _, err = w.Consul.Connect().IntentionCreate(intention, nil)
	} else {
		_, err = w.Consul.Connect().IntentionUpdate(intention, nil)
	}
	testkit.Must(t, err)
}

func (w *world) startProxy(t cluster.TB, n *node, service, listeners string) *proxyTask {
	n.nomad.WaitReady(t)
	p := &proxyTask{name: fmt.Sprintf("%s-%s-%d", n.nomad.Name, service, len(w.allocIDs)), service: service, node: n}
	p.job, p.task = w.place(t, n, p.name, "proxy", "attempts = 10\ndelay = \"1s\"\ninterval = \"1m\"", fmt.Sprintf(`task "proxy" {
		driver = "leaf"
		resources { memory = 32 }
		config {
			service = %q
			proxy {
				%s
			}
		}
	}`, service, listeners))
	p.task.WaitRunning(t)
	w.checker.locked(func(t *traffic) { t.bundles[p] = bundle{} })
	return p
}

func (w *world) startInstance(t cluster.TB, n *node, p protocol) {
	program, port := n.host.Listen(t), cluster.FreePort(t)
	instance := w.startProxy(t, n, p.name, fmt.Sprintf("inbound {\nlisten = %d\nto = %d\n}", port, program.Addr().(*net.TCPAddr).Port))
	p.serve(program, func(stream io.ReadWriter) { w.echo(instance.name, stream) })
	testkit.Must(t, n.consul.API.Agent().ServiceRegister(&consul.AgentServiceRegistration{
		ID: instance.name, Name: p.name, Port: port, Connect: &consul.AgentServiceConnect{Native: true},
	}))
	w.mesh.instances = append(w.mesh.instances, instance)
}

// awaitInstances waits until Consul lists each instance as healthy, and no other.
func (w *world) awaitInstances(t cluster.TB) {
	cluster.Eventually(t, "every instance to be healthy", func() error {
		healthy := 0
		for _, p := range protocols {
			entries, _, err := w.Consul.Health().Connect(p.name, "", true, nil)
			if healthy += len(entries); err != nil {
				return err
			}
		}
		if healthy != len(w.mesh.instances) {
			return fmt.Errorf("%d are, of %d", healthy, len(w.mesh.instances))
		}
		return nil
	})
}

func (w *world) stopProxy(t cluster.TB, p *proxyTask) {
	w.checker.locked(func(t *traffic) { delete(t.bundles, p) })
	log := p.task.Stderr()
	if ended := strings.Count(log, "and is started again"); ended > p.proxiesEnded {
		w.checker.count(taskStopped, p.name, "its proxy ended %d times, and was killed %d times", ended, p.proxiesEnded)
	}
	// The log goes with the allocation, and may be all that explains a breach.
	if w.checker.hasBreach() && p.service != suspect {
		for line := range strings.Lines(log) {
			if !strings.Contains(line, suspect) {
				t.Logf("log of %s: %s", p.name, strings.TrimSpace(line))
			}
		}
	}
	w.stopJob(t, p.job, p.task, p.shimsEnded)
}

func (w *world) stopMesh(t cluster.TB) {
	for _, p := range slices.Concat(w.mesh.callers, w.mesh.instances) {
		w.stopProxy(t, p)
	}
}

// killPartOfProxyTask takes "proxy", which its shim starts again, or "shim", which Nomad does.
func (w *world) killPartOfProxyTask(t cluster.TB, role string) {
	p := pick(w.random, slices.Concat(w.mesh.callers, w.mesh.instances))
	t.Logf("            of %s", p.name)
	find := func(role string) int {
		for _, process := range footprint.All(t, w.Cluster) {
			if len(process.Args) == 3 && process.Args[1] == role && process.Args[2] == p.task.AllocID+"/proxy" {
				return process.PID
			}
		}
		return 0
	}
	oldProxy, victim := find("proxy"), find(role)
	if victim == 0 {
		t.Fatalf("%s has no %s", p.name, role)
	}
	// A call that has no instance yet may have been on its way to this one.
	defer w.checker.disrupt(func(c call) bool {
		return c.from == p || c.instance == p.name || c.instance == "" && c.service == p.service
	})()
	testkit.Must(t, syscall.Kill(victim, syscall.SIGKILL))
	if role == "shim" {
		p.shimsEnded++
	} else {
		p.proxiesEnded++
	}
	cluster.Until(t, p.name+" to have a new proxy", func() bool {
		state, proxy := p.task.State(t), find("proxy")
		return proxy != 0 && proxy != oldProxy && state.State == "running" && state.Restarts >= p.shimsEnded
	})
}

// flipIntention leaves the suspect denied, or allowed, through the faults that follow.
func (w *world) flipIntention(t cluster.TB) {
	m, denying := &w.mesh, w.mesh.allowed == nil
	if m.intention.Action = consul.IntentionActionAllow; denying {
		m.intention.Action, m.allowed = consul.IntentionActionDeny, w.checker.disrupt(func(c call) bool { return c.from.service == suspect })
	}
	t.Logf("            to %s", m.intention.Action)
	w.checker.setDenied(false)
	w.intend(t, m.intention)
	w.checker.awaitNews()
	if w.checker.setDenied(denying); !denying {
		m.allowed()
		m.allowed = nil
	}
}

// replaceInstance is a rolling update with a shutdown_delay. Only the long calls to the old instance may end.
func (w *world) replaceInstance(t cluster.TB) {
	old := pick(w.random, w.mesh.instances)
	w.startInstance(t, old.node, protocols[slices.IndexFunc(protocols, func(p protocol) bool { return p.name == old.service })])
	testkit.Must(t, old.node.consul.API.Agent().ServiceDeregister(old.name))
	w.mesh.instances = slices.DeleteFunc(w.mesh.instances, func(p *proxyTask) bool { return p == old })
	w.awaitInstances(t)
	w.checker.awaitNews()
	defer w.checker.disrupt(func(c call) bool { return c.instance == old.name })()
	w.stopProxy(t, old)
}

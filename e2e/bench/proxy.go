package main

import (
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"time"

	consul "github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/footprint"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/meshtest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

const (
	openConnections = 200
	newConnections  = 300
	roundTrips      = 5000
	bulkBytes       = 256 << 20
)

var (
	leafProxy    = contender{name: "leaf proxy"}
	builtInProxy = contender{name: "consul connect proxy"}
	noProxy      = contender{name: "no proxy"}

	idleProxyMemory = measure{"Private memory of an idle proxy", "MiB", []goal{{[]contender{leafProxy}, "", 5}}}
	busyProxyMemory = measure{fmt.Sprintf("Private memory of a proxy with %d connections", openConnections), "MiB", nil}
	connectTime     = measure{"A new connection through both proxies, and one reply", "ms", nil}
	roundTripTime   = measure{"A round trip of 512 bytes through both proxies", "µs", nil}
	bulkTime        = measure{"One GiB through both proxies", "s", nil}
)

// proxyPair is a caller's proxy and a service's. inbound recognises the processes of the latter.
type proxyPair struct {
	dial    meshtest.Dialer
	inbound func(footprint.Process) bool
	// address is where dial goes.
	address string
}

// proxy starts new processes for each round, so that none has grown in an earlier one.
func (b *bench) proxy(t cluster.TB) {
	a := b.newArena(t)
	a.addClient(t, "servers", cluster.NomadConfig{})
	// It greets, and after the word "bulk" it only reads.
	program := meshtest.Serve(meshtest.Listen(t), func(conn net.Conn) {
		first := make([]byte, len("hello\n"))
		if _, err := io.ReadFull(conn, first); err == nil && string(first) == "bulk!\n" {
			_, _ = io.CopyN(io.Discard, conn, bulkBytes) // the caller reports a failure
		}
		fmt.Fprintf(conn, "program: %s", first)
		meshtest.Greet("program")(conn)
	})
	b.interleave([]contender{leafProxy, builtInProxy, noProxy}, func(c contender) {
		within(t, func(t cluster.TB) {
			pair := a.startPair(t, c, program.Addr().String())
			cluster.Eventually(t, "a call through "+c.name, func() error { return pair.dial.Reaches("program") })
			if pair.inbound != nil {
				a.measureMemory(t, c, pair)
			}
			a.measureSpeed(t, c, pair.dial)
		})
	})
}

func (a *arena) startPair(t cluster.TB, c contender, program string) proxyPair {
	if c.name == noProxy.name {
		return proxyPair{dial: meshtest.TCP(program), address: program}
	}
	a.bench.jobs++
	service, in, out := fmt.Sprint("service", a.bench.jobs), cluster.FreePort(t), cluster.FreePort(t)
	testkit.Must(t, a.Consul.Agent().ServiceRegister(&consul.AgentServiceRegistration{Name: service, Port: in, Connect: &consul.AgentServiceConnect{Native: true}}))
	pair := proxyPair{address: fmt.Sprint("127.0.0.1:", out)}
	pair.dial = meshtest.TCP(pair.address)
	if c.name == haproxy.name {
		pair.inbound = a.startHAProxies(t, service, program, in, out)
		return pair
	}
	if c.name == builtInProxy.name {
		run := func(name string, args ...string) *cluster.Process {
			process := a.Spawn(t, name+service, cluster.Host{}, append([]string{cluster.ConsulBinary(t), "connect", "proxy"}, args...)...)
			t.Cleanup(func() { process.Kill(t) })
			return process
		}
		inbound := run("in-", "-service", service, "-service-addr", program, "-listen", fmt.Sprint("127.0.0.1:", in))
		run("out-", "-service", "caller", "-upstream", fmt.Sprint(service, ":", out))
		pair.inbound = func(p footprint.Process) bool { return p.PID == inbound.PID() }
		return pair
	}
	task := func(name, service, listener string) string {
		return fmt.Sprintf("task %q {\ndriver = \"leaf\"\nresources { memory = 32 }\nconfig {\nservice = %q\nproxy {\n%s\n}\n}\n}\n", name, service, listener)
	}
	job := a.Run(t, fmt.Sprintf("job %q {\ngroup \"g\" {\n%s%s}\n}", service,
		task("in", service, fmt.Sprintf("inbound {\nlisten = %d\nto = %q\n}", in, program)),
		task("out", "caller", fmt.Sprintf("upstream {\nservice = %q\nlisten = %d\nusers = [\"root\"]\n}", service, out))))
	t.Cleanup(func() { job.Stop(t) })
	name := job.Task(t, "in").AllocID + "/in"
	pair.inbound = func(p footprint.Process) bool { return slices.Contains(p.Args, name) }
	return pair
}

func (a *arena) recordMemory(t cluster.TB, m measure, c contender, pair proxyPair) {
	var private uint64
	for _, p := range footprint.All(t, a.Cluster) {
		if pair.inbound(p) {
			private += p.Private
		}
	}
	a.bench.report.add(t, m, c.name, float64(private)/footprint.MiB)
}

func (a *arena) measureMemory(t cluster.TB, c contender, pair proxyPair) {
	a.recordMemory(t, idleProxyMemory, c, pair)
	within(t, func(t cluster.TB) {
		for range openConnections {
			pair.dial.Open(t)
		}
		a.recordMemory(t, busyProxyMemory, c, pair)
	})
}

func (a *arena) measureSpeed(t cluster.TB, c contender, dial meshtest.Dialer) {
	began := time.Now()
	dial.Tally(t, newConnections)
	a.bench.report.add(t, connectTime, c.name, milliseconds(time.Since(began))/newConnections)

	conn, line := dial.Open(t), strings.Repeat("x", 511)
	began = time.Now()
	for range roundTrips {
		_, err := meshtest.Ask(conn, line)
		testkit.Must(t, err)
	}
	a.bench.report.add(t, roundTripTime, c.name, 1000*milliseconds(time.Since(began))/roundTrips)

	conn, err := dial()
	testkit.Must(t, err)
	defer conn.Close()
	began = time.Now()
	_, err = conn.Write([]byte("bulk!\n"))
	for sent, chunk := 0, make([]byte, 1<<20); err == nil && sent < bulkBytes; sent += len(chunk) {
		_, err = conn.Write(chunk)
	}
	if err == nil {
		_, err = conn.Read(make([]byte, 1))
	}
	testkit.Must(t, err)
	a.bench.report.add(t, bulkTime, c.name, time.Since(began).Seconds()*(1<<30)/bulkBytes)
}

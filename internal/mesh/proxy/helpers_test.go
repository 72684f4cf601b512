package proxy

import (
	"io"
	"net"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/address"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/meshtest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// node is a proxy within the test, which stands in for its shim.
type node struct {
	*server

	t        *testing.T
	ca       meshtest.CA
	snapshot mesh.Snapshot

	mu     sync.Mutex
	logged strings.Builder
}

func newNode(t *testing.T, ca meshtest.CA, service string, change ...func(*limits)) *node {
	limits := limitsFor(64<<20, false, 1<<16)
	limits.liveMemory = 1 << 40 // all tests share one heap
	for _, f := range change {
		f(&limits)
	}
	n := &node{t: t, ca: ca, snapshot: mesh.Snapshot{
		Version: mesh.Version, Service: service, Credentials: ca.Credentials(t, service), Intentions: &mesh.Intentions{Default: mesh.Allow},
	}}
	n.server = newServer(limits, n, address.Dirs{})
	t.Cleanup(func() {
		for _, l := range n.listeners {
			_ = l.Close()
		}
	})
	return n
}

func (n *node) Write(line []byte) (int, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.logged.Write(line)
}

func (n *node) awaitLog(text string) {
	n.t.Helper()
	var logged string
	if !wait.Poll(meshtest.Timeout, func() bool {
		n.mu.Lock()
		defer n.mu.Unlock()
		logged = n.logged.String()
		return strings.Contains(logged, text)
	}) {
		n.t.Fatalf("want %q in the log:\n%s", text, logged)
	}
}

func (n *node) listen(ip netip.Addr) address.Address {
	socket, err := address.ListenTCP(address.Address{IP: ip})
	testkit.Must(n.t, err)
	defer socket.Close()
	listener, err := net.FileListener(socket)
	testkit.Must(n.t, err)
	defer listener.Close()
	at := address.Address{IP: ip, Port: uint16(listener.Addr().(*net.TCPAddr).Port)}
	testkit.Must(n.t, n.addListener(at, socket))
	return at
}

func (n *node) update() {
	n.t.Helper()
	testkit.Must(n.t, n.apply(new(n.snapshot)))
}

func addressOf(listener net.Listener) address.Address {
	return address.Address{IP: address.Loopback, Port: uint16(listener.Addr().(*net.TCPAddr).Port)}
}

// inbound returns the address that takes mutual TLS for a program.
func (n *node) inbound(to address.Address) address.Address {
	n.snapshot.Listeners.Inbound = &mesh.Inbound{Listen: n.listen(address.Loopback), To: to}
	n.update()
	return n.snapshot.Listeners.Inbound.Listen
}

func (n *node) target(service string, instances ...address.Address) mesh.Target {
	target := mesh.Target{Name: service, SNI: "sni", Identity: n.ca.ID(service)}
	for _, at := range instances {
		target.Instances = append(target.Instances, mesh.Instance{Address: netip.AddrPortFrom(at.IP, at.Port), Weight: 1})
	}
	return target
}

// upstream gives the proxy its one upstream, "db".
func (n *node) upstream(targets ...mesh.Target) meshtest.Dialer {
	to := mesh.Destination{Name: "db"}
	if n.snapshot.Listeners.Upstreams == nil {
		n.snapshot.Listeners.Upstreams = []mesh.Upstream{{Listen: n.listen(address.Loopback), Destination: to}}
	}
	n.snapshot.Routes = []mesh.Route{{Destination: to, Resolver: mesh.Resolver{Targets: targets}}}
	n.update()
	return meshtest.TCP(n.snapshot.Listeners.Upstreams[0].Listen.String())
}

// pair is a caller's proxy and a service's, with a program behind them.
type pair struct {
	client, service *node
	program         *meshtest.Server
	dial            meshtest.Dialer
}

func newPair(t *testing.T, handle func(net.Conn), change ...func(*limits)) pair {
	ca := meshtest.NewCA(t, "td.consul")
	p := pair{client: newNode(t, ca, "web", change...), service: newNode(t, ca, "db", change...), program: meshtest.Serve(testkit.Listen(t), handle)}
	p.dial = p.client.upstream(p.client.target("db", p.service.inbound(addressOf(p.program))))
	return p
}

func (p pair) connect() *net.TCPConn {
	conn, err := p.dial()
	testkit.Must(p.client.t, err)
	p.client.t.Cleanup(func() { _ = conn.Close() })
	testkit.Must(p.client.t, conn.SetDeadline(time.Now().Add(meshtest.Timeout)))
	return conn.(*net.TCPConn)
}

// hear returns all that a new connection gets. A reset may come before the dial has returned.
func hear(dial meshtest.Dialer) ([]byte, error) {
	conn, err := dial()
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(meshtest.Timeout)) // else the read fails too
	return io.ReadAll(conn)
}

func (p pair) awaitIdle() {
	p.client.t.Helper()
	until(p.client.t, "both proxies to free the connection", func() bool {
		return p.client.open.Load()+p.service.open.Load()+p.client.buffers.lent()+p.service.buffers.lent() == 0
	})
}

func until(t *testing.T, what string, done func() bool) {
	t.Helper()
	if !wait.Poll(meshtest.Timeout, done) {
		t.Fatalf("timed out waiting for %s", what)
	}
}

package proxy

import (
	"cmp"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/address"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/meshtest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func (n *node) instance(service string, handle func(net.Conn)) *meshtest.Server {
	return meshtest.Serve(meshtest.WithTLS(testkit.Listen(n.t), n.ca.Service(n.t, service)), handle)
}

func resetAfter(read int) func(net.Conn) {
	return func(conn net.Conn) {
		secure := conn.(*tls.Conn)
		_ = secure.Handshake() // the proxy's side reports a failure
		_, _ = io.ReadFull(secure, make([]byte, read))
		(&socket{streamConn: secure.NetConn().(streamConn)}).abort()
	}
}

func TestFailureBeforeTheFirstByteMovesToAnotherInstance(t *testing.T) {
	t.Parallel()
	n := newNode(t, meshtest.NewCA(t, "td.consul"), "web")
	closed := testkit.Listen(t)
	testkit.Must(t, closed.Close())
	good := n.instance("db", func(conn net.Conn) { _, _ = conn.Write([]byte("banner")) })
	silent, impostor, resetting := testkit.Listen(t), n.instance("impostor", meshtest.Greet("")), n.instance("db", resetAfter(0))
	var instances []address.Address
	for _, listener := range []net.Listener{closed, silent, impostor, resetting, good} {
		instances = append(instances, addressOf(listener))
	}
	dial := n.upstream(n.target("db", instances...))
	n.snapshot.Routes = []mesh.Route{{Destination: mesh.Destination{Name: "db"}, Resolver: mesh.Resolver{ConnectTimeout: time.Second, Targets: n.snapshot.Routes[0].Targets}}}
	n.update()
	n.config.Load().upstreams["db"].turn.Store(4) // so the next turn is the first instance's
	for range 5 {
		if banner, err := hear(dial); err != nil || string(banner) != "banner" {
			t.Fatalf("got %q and %v", banner, err)
		}
	}
	if tried := impostor.Accepted.Load() + resetting.Accepted.Load(); tried != 2 {
		t.Errorf("the failing instances had %d connections, want one each", tried)
	}
}

func TestConnectionThatHasSentAByteIsNotRepeated(t *testing.T) {
	t.Parallel()
	n := newNode(t, meshtest.NewCA(t, "td.consul"), "web")
	first, second := n.instance("db", resetAfter(1)), n.instance("db", resetAfter(1))
	if _, err := n.upstream(n.target("db", addressOf(first), addressOf(second))).Call(); err == nil {
		t.Error("the call succeeded")
	}
	n.awaitLog("ended the connection unanswered")
	if tried := first.Accepted.Load() + second.Accepted.Load(); tried != 1 {
		t.Errorf("%d instances were tried", tried)
	}
}

func TestFailoverIsForInstancesThatAreDownAndNotForADenial(t *testing.T) {
	t.Parallel()
	n := newNode(t, meshtest.NewCA(t, "td.consul"), "web")
	primary, backup := n.instance("db", resetAfter(0)), n.instance("backup", meshtest.Greet("backup"))
	dial := n.upstream(n.target("db", addressOf(primary)), n.target("backup", addressOf(backup)))
	if _, err := hear(dial); err == nil || backup.Accepted.Load() > 0 {
		t.Errorf("got %v, and the backup had %d connections", err, backup.Accepted.Load())
	}
	testkit.Must(t, cmp.Or(primary.Close(), dial.Reaches("backup")))
}

func TestServerOfTheWrongServiceIsRefusedOnAResumedSession(t *testing.T) {
	t.Parallel()
	n, resumed := newNode(t, meshtest.NewCA(t, "td.consul"), "web"), make(chan bool, 3)
	server := n.instance("casino", func(conn net.Conn) {
		meshtest.Greet("casino")(conn)
		resumed <- conn.(*tls.Conn).ConnectionState().DidResume
	})
	if n.upstream(n.target("casino", addressOf(server))).Tally(t, 2); [2]bool{<-resumed, <-resumed} == [2]bool{} {
		t.Fatal("no session was resumed")
	}
	// The SNI and the address are the same, so the session is offered again.
	if name, err := n.upstream(n.target("bank", addressOf(server))).Call(); err == nil {
		t.Errorf("%s answered for the bank", name)
	}
	n.awaitLog("svc/casino, not spiffe://td.consul/ns/default/dc/dc1/svc/bank")
}

func TestKernelNamesTheCallersUserOnlyWhileItHasItsSocket(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		listen string
		family int
	}{"IPv4": {"127.0.0.1:0", unix.AF_INET}, "IPv6": {"[::1]:0", unix.AF_INET6}, "IPv4 from an IPv6 socket, as Java calls": {"127.0.0.1:0", unix.AF_INET6}} {
		listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", c.listen)
		if errors.Is(err, unix.EADDRNOTAVAIL) {
			t.Logf("%s: this host has it turned off", name)
			continue
		}
		testkit.Must(t, err)
		defer listener.Close()
		at := listener.Addr().(*net.TCPAddr).AddrPort()
		var to unix.Sockaddr = &unix.SockaddrInet6{Port: int(at.Port()), Addr: at.Addr().As16()}
		if c.family == unix.AF_INET {
			to = &unix.SockaddrInet4{Port: int(at.Port()), Addr: at.Addr().As4()}
		}
		fd, err := unix.Socket(c.family, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		testkit.Must(t, cmp.Or(err, unix.Connect(fd, to)))
		conn, err := listener.Accept()
		testkit.Must(t, err)
		defer conn.Close()
		accepted := &socket{streamConn: conn.(streamConn)}
		if uid, err := peerUID(accepted); err != nil || int(uid) != os.Geteuid() {
			t.Errorf("%s: got uid %d and %v", name, uid, err)
		}
		testkit.Must(t, unix.Close(fd))
		if uid, err := peerUID(accepted); !errors.Is(err, errPeerGone) {
			t.Errorf("%s: a closed socket has uid %d and %v", name, uid, err)
		}
		if uid, err := socketOwner(at, netip.AddrPortFrom(at.Addr(), 1)); !errors.Is(err, errPeerGone) {
			t.Errorf("%s: a listener passed for a caller, with uid %d and %v", name, uid, err)
		}
	}
}

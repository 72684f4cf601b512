package proxy

import (
	"cmp"
	"crypto/tls"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/address"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/meshtest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestDeniedCallerHearsNothingFromAProgramThatSpeaksFirst(t *testing.T) {
	t.Parallel()
	p := newPair(t, func(conn net.Conn) { _, _ = conn.Write([]byte("banner")) })
	p.service.snapshot.Intentions = &mesh.Intentions{Default: mesh.Allow, Rules: []mesh.Rule{{Namespace: "default", Source: "web", Destination: "db", Action: "later"}}}
	p.service.update()
	if banner, err := hear(p.dial); err == nil || len(banner) > 0 || p.program.Accepted.Load() > 0 {
		t.Errorf("got %q and %v, and the program had %d connections", banner, err, p.program.Accepted.Load())
	}
	p.service.awaitLog("denied web -> db, from 127.0.0.1:")
	p.client.awaitLog("failed web -> db: instance")
}

func TestBadSnapshotChangesNothing(t *testing.T) {
	t.Parallel()
	p := newPair(t, meshtest.Greet("db"))
	for _, damage := range []func(*mesh.Snapshot){
		func(s *mesh.Snapshot) { s.Version++ }, func(s *mesh.Snapshot) { s.Credentials.Key = "" }, func(s *mesh.Snapshot) { s.Credentials.Roots = "" },
	} {
		bad := p.service.snapshot
		bad.Intentions = nil
		if damage(&bad); p.service.apply(&bad) == nil {
			t.Error("a bad snapshot was taken")
		}
		testkit.Must(t, p.dial.Reaches("db"))
	}
}

func TestResumedSessionEndsWithItsCertificateAndItsRoot(t *testing.T) {
	t.Parallel()
	p := newPair(t, meshtest.Greet("db"))
	ca, at := p.service.ca, meshtest.TCP(p.service.snapshot.Listeners.Inbound.Listen.String())
	cache := func(c *tls.Config) { c.ClientSessionCache = tls.NewLRUClientSessionCache(1) }
	brief, lasting := at.TLS(ca.Leaf(t, time.Now().Add(3*time.Second), ca.ID("web")), cache), at.TLS(ca.Service(t, "web"), cache)
	for _, dial := range []meshtest.Dialer{brief, lasting} {
		if dial.Open(t); !dial.Open(t).(*tls.Conn).ConnectionState().DidResume {
			t.Fatal("the session was not resumed")
		}
	}
	until(t, "the expired certificate to be refused", func() bool { return brief.Reaches("db") != nil })
	p.service.awaitLog("expired")

	open := lasting.Open(t)
	p.service.snapshot.Credentials = meshtest.NewCA(t, ca.TrustDomain).Credentials(t, "db")
	p.service.update()
	if lasting.Reaches("db") == nil {
		t.Error("a session outlived its root")
	}
	_, err := meshtest.Ask(open, "a new certificate closes nothing")
	testkit.Must(t, err)
}

func TestMeshTLSSettingsHoldInBothDirections(t *testing.T) {
	t.Parallel()
	old := func(suite uint16) mesh.TLSSettings {
		return mesh.TLSSettings{MaxVersion: tls.VersionTLS12, CipherSuites: []uint16{suite}}
	}
	aes, chacha := old(tls.TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256), old(tls.TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256)
	for name, c := range map[string]struct {
		outgoing, incoming mesh.TLSSettings
		works              bool
	}{
		"the same suite": {aes, aes, true},
		"other suites":   {aes, chacha, false},
		"other versions": {aes, mesh.TLSSettings{MinVersion: tls.VersionTLS13}, false},
		"other curves":   {mesh.TLSSettings{Curves: []uint16{uint16(tls.X25519)}}, mesh.TLSSettings{Curves: []uint16{uint16(tls.CurveP384)}}, false},
		"refused":        {mesh.TLSSettings{Refusal: "no"}, mesh.TLSSettings{}, false},
	} {
		p := newPair(t, meshtest.Greet("db"))
		p.client.snapshot.TLS.Outgoing, p.service.snapshot.TLS.Incoming = c.outgoing, c.incoming
		p.client.update()
		p.service.update()
		if err := p.dial.Reaches("db"); (err == nil) != c.works {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

// clientHello returns the first message of a real handshake.
func clientHello(t *testing.T) []byte {
	ours, theirs := net.Pipe()
	defer ours.Close()
	go tls.Client(theirs, &tls.Config{ServerName: "db"}).Handshake() //nolint:errcheck // it is left unanswered
	hello := make([]byte, 1<<14)
	n, err := ours.Read(hello)
	testkit.Must(t, err)
	return hello[:n]
}

func TestFloodsLeaveGoodCallersServed(t *testing.T) {
	t.Parallel()
	hello := clientHello(t)
	for name, first := range map[string][]byte{"silence": nil, "garbage": []byte("GET / HTTP/1.1\r\n"), "half a hello": hello[:100], "a hello and no more": hello} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			// No deadline comes to the rescue.
			p := newPair(t, meshtest.Greet("db"), func(l *limits) { l.waiting, l.handshakes, l.handshakeTimeout = 8, 4, time.Hour })
			open, g := p.dial.Open(t), p.service.gate
			for range 300 {
				if conn, err := meshtest.TCP(p.service.snapshot.Listeners.Inbound.Listen.String())(); err == nil {
					defer conn.Close()
					_, _ = conn.Write(first) // it may have been turned away already
				}
				g.mu.Lock()
				if len(g.waiting) > 8 || len(g.handshaking) > 4 {
					t.Errorf("%d callers wait and %d handshake", len(g.waiting), len(g.handshaking))
				}
				g.mu.Unlock()
			}
			_, err := meshtest.Ask(open, "still there")
			testkit.Must(t, cmp.Or(err, p.dial.Reaches("db")))
			if n := p.program.Accepted.Load(); n != 2 {
				t.Errorf("the program had %d connections, want 2", n)
			}
		})
	}
}

func TestFloodFromOneHostDisplacesNoOtherHost(t *testing.T) {
	t.Parallel()
	p := newPair(t, meshtest.Greet("db"), func(l *limits) { l.waiting = 8 })
	at := p.service.snapshot.Listeners.Inbound.Listen.String()
	slow, err := meshtest.TCP(at).TLS(p.service.ca.Service(t, "web"), nil)()
	testkit.Must(t, err)
	defer slow.Close()
	for range 100 {
		conn, err := (&net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 2)}}).DialContext(t.Context(), "tcp", at)
		testkit.Must(t, err)
		defer conn.Close()
	}
	until(t, "the flood to be let in", func() bool { return p.service.report().Inbound.OverLimit == 100+1-8 })
	_, err = meshtest.Ask(slow, "only now")
	testkit.Must(t, err)
}

func TestHandshakeHasADeadlineAndASize(t *testing.T) {
	t.Parallel()
	p := newPair(t, meshtest.Greet("db"), func(l *limits) { l.handshakeTimeout = 200 * time.Millisecond })
	p.dial = meshtest.TCP(p.service.snapshot.Listeners.Inbound.Listen.String())
	for _, first := range [][]byte{nil, clientHello(t)} {
		conn := p.connect()
		_, err := conn.Write(first)
		testkit.Must(t, err)
		_, err = io.ReadAll(conn)
		testkit.Must(t, err)
	}
	p.service.awaitLog("its handshake took too long")

	p = newPair(t, meshtest.Greet("db"))
	cert := p.service.ca.Service(t, "web")
	for range 200 {
		cert.Certificate = append(cert.Certificate, p.service.ca.Root.Raw)
	}
	if meshtest.TCP(p.service.snapshot.Listeners.Inbound.Listen.String()).TLS(cert, nil).Reaches("db") == nil {
		t.Error("a chain of 200 certificates passed")
	}
	p.service.awaitLog("its handshake is too long")
}

func TestRegisteredLimitOnConnectionsHolds(t *testing.T) {
	t.Parallel()
	p := newPair(t, meshtest.Greet("db"))
	inbound := *p.service.snapshot.Listeners.Inbound
	inbound.MaxConnections, p.service.snapshot.Listeners.Inbound = 1, &inbound
	p.service.update()
	first := p.dial.Open(t)
	if p.dial.Reaches("db") == nil || p.service.report().Inbound.OverLimit != 1 {
		t.Errorf("a second connection was not refused and counted: %+v", p.service.report())
	}
	testkit.Must(t, first.Close())
	p.awaitIdle()
	testkit.Must(t, p.dial.Reaches("db"))
}

func TestCallerWaitsForAProgramThatIsStartingAndFollowsNoLinkToIt(t *testing.T) {
	t.Parallel()
	dir, ca := t.TempDir(), meshtest.NewCA(t, "td.consul")
	n := newNode(t, ca, "db")
	var fds taskfs.PathFDs
	defer fds.Close()
	var err error
	n.dirs.Shared, err = fds.Open(dir, 0)
	testkit.Must(t, err)
	dial := meshtest.TCP(n.inbound(address.Address{Socket: "alloc/db.sock"}).String()).TLS(ca.Service(t, "web"), nil)
	answered := make(chan error, 1)
	go func() { answered <- dial.Reaches("db") }()
	until(t, "the caller to wait", func() bool { return n.open.Load() == 1 })
	listener, err := new(net.ListenConfig).Listen(t.Context(), "unix", n.dirs.Shared.ProcPath()+"/db.sock")
	testkit.Must(t, err)
	defer listener.Close()
	meshtest.Serve(listener, meshtest.Greet("db"))
	testkit.Must(t, <-answered)

	socket := filepath.Join(dir, "db.sock")
	testkit.Must(t, cmp.Or(os.Rename(socket, socket+".real"), os.Symlink("db.sock.real", socket)))
	if dial.Reaches("db") == nil {
		t.Error("the proxy followed a link")
	}
	n.awaitLog("is a symbolic link")
}

func TestLogStaysOneLineAndNeverBlocks(t *testing.T) {
	t.Parallel()
	reader, writer := io.Pipe()
	l := newLogger(writer)
	for range 1000 {
		l.printf("%s", "a\nb\x1b[2J"+strings.Repeat("x", 5000))
	}
	line := make([]byte, 8000)
	n, err := reader.Read(line)
	if text := string(line[:n]); err != nil || n > 1000 || strings.IndexAny(text, "\n\x1b") != n-1 {
		t.Errorf("got %q and %v", text, err)
	}
}

package proxy

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/meshtest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

func noise(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
}

func send(conn *net.TCPConn, data []byte) error {
	_, err := conn.Write(data)
	return cmp.Or(err, conn.CloseWrite())
}

func TestStreamsArriveWholeInBothDirections(t *testing.T) {
	t.Parallel()
	for _, memory := range []int64{0, 8 * recordSize, 8 * bulkBuffer} {
		p := newPair(t, func(conn net.Conn) { _, _ = io.Copy(conn, conn) }, func(l *limits) { l.bufferMemory = memory })
		conn, data := p.connect(), noise(4<<20)
		go send(conn, data) //nolint:errcheck // the reply shows a failure
		if reply, err := io.ReadAll(conn); err != nil || !bytes.Equal(reply, data) {
			t.Fatalf("got %d of %d bytes back, and %v", len(reply), len(data), err)
		}
		p.awaitIdle()
		if got := p.service.report().Inbound; got.OK != 1 || got.Received != 4<<20 || got.Sent != 4<<20 {
			t.Errorf("the counters are %+v", got)
		}
	}
}

func TestIdleConnectionHoldsNoBufferAndHasNoTimeout(t *testing.T) {
	t.Parallel()
	const handshakeTimeout = time.Second
	p := newPair(t, meshtest.Greet("db"), func(l *limits) { l.handshakeTimeout, l.halfClosedTimeout = handshakeTimeout, time.Millisecond })
	conn := p.dial.Open(t)
	for range 2 {
		_, err := meshtest.Ask(conn, string(bytes.Repeat([]byte("x"), 20_000)))
		testkit.Must(t, err)
		until(t, "the buffers to come back", func() bool { return p.client.buffers.lent()+p.service.buffers.lent() == 0 })
	}
	testkit.Must(t, conn.SetReadDeadline(time.Now().Add(2*handshakeTimeout)))
	if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatalf("a quiet connection ended with %v", err)
	}
	_, err := meshtest.Ask(conn, "still there")
	testkit.Must(t, err)
}

func (b *buffers) lent() int64 {
	return b.small.lent.Load() + b.record.lent.Load() + b.bulk.lent.Load()
}

func TestHalfClosedConnectionLastsWhileItIsNotSilent(t *testing.T) {
	t.Parallel()
	const silence, pieces = time.Second, 25
	p := newPair(t, func(conn net.Conn) {
		request, _ := io.ReadAll(conn)
		for range pieces {
			time.Sleep(silence / 10) // the trickle is the point
			_, _ = conn.Write(request)
		}
		<-t.Context().Done()
	}, func(l *limits) { l.halfClosedTimeout = silence })
	conn := p.connect()
	testkit.Must(t, send(conn, []byte("x")))
	if reply, err := io.ReadAll(conn); len(reply) != pieces || !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("got %q and %v, want %d pieces and then a reset", reply, err, pieces)
	}
	p.awaitIdle()
}

// crypto/tls by itself gives up on a half-close after five seconds.
func TestHalfCloseWaitsForASlowReader(t *testing.T) {
	t.Parallel()
	ca := meshtest.NewCA(t, "td.consul")
	n := newNode(t, ca, "web")
	server := meshtest.Serve(meshtest.WithTLS(testkit.Listen(t), ca.Service(t, "db")), func(conn net.Conn) {
		_, _ = conn.Write([]byte("x"))
		<-t.Context().Done()
	})
	o := &outbound{server: n.server, upstream: newUpstream()}
	n.upstream(n.target("db", addressOf(server)))
	o.attempts = o.upstream.attempts(n.snapshot.Routes[0])
	testkit.Must(t, o.dial(nil))
	defer o.abort()
	// Fill every buffer on the way, to the last byte.
	raw := o.current.Load().socket.streamConn
	testkit.Must(t, raw.SetWriteDeadline(time.Now().Add(time.Second)))
	for err := error(nil); err == nil; {
		_, err = raw.Write(make([]byte, 1<<10))
	}
	testkit.Must(t, raw.SetWriteDeadline(time.Time{}))
	closed := make(chan error, 1)
	go func() { closed <- o.CloseWrite() }()
	select {
	case err := <-closed:
		if err != nil {
			t.Errorf("the half-close gave up: %v", err)
		}
	case <-time.After(6 * time.Second):
	}
}

func TestEarlyRefusalArrivesWhole(t *testing.T) {
	t.Parallel()
	refusal := noise(10_000)
	p := newPair(t, func(conn net.Conn) {
		_, _ = conn.Read(make([]byte, 1))
		_, _ = conn.Write(refusal) // and closes on what it has not read
	})
	for range 20 {
		conn := p.connect()
		go send(conn, noise(1<<20)) //nolint:errcheck // it is refused
		if reply, _ := io.ReadAll(conn); !bytes.Equal(reply, refusal) {
			t.Fatalf("got %d bytes of %d", len(reply), len(refusal))
		}
	}
	p.awaitIdle()
}

func TestResetIsNotPassedOnAsAnEnd(t *testing.T) {
	t.Parallel()
	p := newPair(t, func(conn net.Conn) {
		_, _ = conn.Write([]byte("half of it"))
		_, _ = conn.Read(make([]byte, 1))
		_ = conn.(*net.TCPConn).SetLinger(0)
	})
	conn := p.connect()
	_, err := io.ReadFull(conn, make([]byte, 10))
	testkit.Must(t, err)
	_, err = conn.Write([]byte("x"))
	testkit.Must(t, err)
	if _, err := io.ReadAll(conn); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("got %v, want a reset", err)
	}
	p.awaitIdle()
}

func TestDrainCarriesWhatHadConnectedAndThenEnds(t *testing.T) {
	t.Parallel()
	received := make(chan string, 1)
	p := newPair(t, func(conn net.Conn) {
		message, _ := io.ReadAll(conn)
		received <- string(message)
	})
	// This listener is not served until the drain has begun.
	at := p.client.listen(p.client.snapshot.Listeners.Upstreams[0].Listen.IP)
	p.dial = meshtest.TCP(at.String())
	conn := p.connect()
	testkit.Must(t, cmp.Or(send(conn, []byte("last words")), conn.Close()))
	p.client.snapshot.Listeners.Upstreams = []mesh.Upstream{{Listen: at, Destination: mesh.Destination{Name: "db"}}}
	p.client.work.Add(1)
	p.client.drain()
	p.client.update()
	p.client.work.Done()
	until(t, "the drain", func() bool { return wait.Closed(p.client.drained) })
	if len(received) == 0 || <-received != "last words" {
		t.Error("the message did not arrive")
	}
}

// TestGuestProxyOutlivesConnectionsThatAllStall, in package shim, has a real cgroup.
func TestFullestConnectionsGiveWayNearTheLimit(t *testing.T) {
	t.Parallel()
	p := newPair(t, meshtest.Greet("db"))
	p.client.watchMemory(strings.NewReader("16000001\n"), strings.NewReader("anon 8000000\nfile 1\nsock 8000000\n"), 16<<20)
	p.client.update()
	healthy := p.dial.Open(t)
	go send(p.connect(), bytes.Repeat([]byte("a line that is never read\n"), 1<<20)) //nolint:errcheck // it is closed
	p.client.awaitLog("closed web -> db: its data is piling up")
	_, err := meshtest.Ask(healthy, "still there")
	testkit.Must(t, cmp.Or(err, p.dial.Reaches("db")))
}

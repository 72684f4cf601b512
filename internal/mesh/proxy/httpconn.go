package proxy

import (
	"net"
	"slices"
	"sync"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/forward"
)

// connection is a socket, or TLS over one.
type connection interface {
	net.Conn
	stream
}

// httpConn is a connection as package forward wants it.
type httpConn struct {
	connection

	server   *server
	name     string
	counters *counters
	// inMesh has its bytes counted.
	inMesh bool
	closed func()
}

// newHTTPConn calls done, if that is set, when the connection has been closed.
func (s *server) newHTTPConn(conn connection, name string, c *counters, done func()) *httpConn {
	h := &httpConn{connection: conn, server: s, name: name, counters: c}
	_, h.inMesh = conn.(secured)
	h.closed = sync.OnceFunc(func() {
		if s.pressure.remove(h); done != nil {
			done()
		}
	})
	s.pressure.add(h)
	return h
}

// newCallerConn is newHTTPConn for a connection that a drain waits for.
func (s *server) newCallerConn(conn connection, name string, c *counters, done func()) *httpConn {
	s.work.Add(1)
	return s.newHTTPConn(conn, name, c, func() {
		done()
		s.work.Done()
	})
}

func (h *httpConn) Read(data []byte) (int, error) {
	n, err := h.connection.Read(data)
	if n > 0 {
		h.server.pressure.notice(h)
		h.server.watchHeap(n)
	}
	if h.inMesh {
		h.counters.received.Add(uint64(n))
	}
	return n, err
}

func (h *httpConn) Write(data []byte) (int, error) {
	h.server.pressure.notice(h)
	n, err := h.connection.Write(data)
	if h.inMesh {
		h.counters.sent.Add(uint64(n))
	}
	return n, err
}

func (h *httpConn) Close() error {
	defer h.closed()
	return h.connection.Close()
}

func (h *httpConn) Abort() {
	h.abort()
	h.closed()
}

func (h *httpConn) Flush()        { h.base().flush() }
func (h *httpConn) IsQuiet() bool { return h.base().isQuiet() }

func (h *httpConn) WasReset() bool {
	_, isTCP := h.base().streamConn.(*net.TCPConn)
	return isTCP && h.base().wasReset()
}

func (h *httpConn) sockets() []*socket { return []*socket{h.base()} }

func (h *httpConn) shed() {
	go h.Abort()
	h.counters.overLimit.Add(1)
	h.server.log.printf("closed %s: %s", h.name, outOfMemory)
}

// strangerTimeout bounds the wait for a request from a caller that no intention has allowed.
const strangerTimeout = 10 * time.Second

// crowd holds connections that count against no cap of the task's. At its own, the oldest
// gives way, so that silent callers cannot lock others out.
type crowd struct {
	limit int
	// lifetime is the longest that one may stay.
	lifetime time.Duration

	mu    sync.Mutex
	conns []*httpConn
}

// join returns the connection to serve, and whether another had to go.
func (w *crowd) join(s *server, conn connection, name string, c *counters) (h *httpConn, displaced bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	var timer *time.Timer
	h = s.newCallerConn(conn, name, c, func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		timer.Stop()
		w.conns = without(w.conns, h)
	})
	timer = time.AfterFunc(w.lifetime, h.Abort)
	if w.conns = append(w.conns, h); len(w.conns) <= w.limit {
		return h, false
	}
	go w.conns[0].Abort()
	w.conns = slices.Delete(w.conns, 0, 1)
	return h, true
}

// turnAway tells a caller why it is not served, which in HTTP takes an answer to its request.
func (s *server) turnAway(l *listener, conn connection, side forward.Side, r *request, why *forward.Failure) {
	h, _ := s.turnedAway.join(s, conn, r.name, r.counters)
	l.strangers.Serve(h, side, func(x *forward.Exchange) {
		x.CloseCaller()
		s.serveRequest(x, r, func() *forward.Failure {
			_ = x.Prepare("") // only for the log
			return why
		})
	})
}

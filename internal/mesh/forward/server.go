// Package forward passes HTTP requests from one connection to another, and changes as
// little as it can. net/http does all parsing and framing. The package decides nothing:
// its user is given each request, and says whether and where it goes.
//
// httputil.ReverseProxy and http.Transport would not do. They respell paths, add and drop
// headers, repeat requests that may have arrived, and lose an early response to an upload.
package forward

import (
	"context"
	"io"
	"log"
	"net"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// Conn is a connection, with or without TLS.
type Conn interface {
	net.Conn
	CloseWrite() error
	// Abort closes with a reset, so that the peer cannot take a broken message for a whole one.
	Abort()
	// Flush waits until the peer has what was written.
	Flush()
	// IsQuiet reports whether nothing waits to be read, not even the end.
	IsQuiet() bool
	// WasReset reports whether the peer has reset a TCP connection.
	WasReset() bool
}

// Limits bound what one connection may hold.
type Limits struct {
	HeaderBytes int
	// Streams and Window are for HTTP/2. Window is the bytes buffered for each stream.
	Streams, Window int
	// Timeout, if set, is how long a caller may take to start a request.
	Timeout time.Duration
}

// maxFrame is the least that HTTP/2 allows.
const maxFrame = 16 << 10

func (l Limits) http2() *http.HTTP2Config {
	// The connection's window has room for every stream, or stalled ones would hold up the rest.
	return &http.HTTP2Config{
		MaxConcurrentStreams: l.Streams, MaxReadFrameSize: maxFrame,
		MaxReceiveBufferPerStream: l.Window, MaxReceiveBufferPerConnection: min(l.Streams*l.Window, 1<<30),
	}
}

// Side is how the proxy signs its own replies on a connection.
type Side struct {
	// Name is for people, such as "inbound proxy of api".
	Name string
	// Identity is the service's SPIFFE ID, if the caller is in the mesh.
	Identity string
}

// Server serves the connections of one listener, in HTTP/1 or HTTP/2 as each begins. It
// costs nothing until its first.
type Server struct {
	Limits Limits

	mu      sync.Mutex
	http    *http.Server
	stopped atomic.Bool
	// idle has the HTTP/1 connections that are between requests, the oldest first.
	idle []*callerConn
}

type callerKey struct{}

// Serve returns at once, and closes conn in the end. handle must call Exchange.End.
func (s *Server) Serve(conn Conn, side Side, handle func(*Exchange)) {
	caller := &callerConn{conn: conn, side: side, handle: handle, headerBytes: s.Limits.HeaderBytes, unused: true}
	once := &oneConn{caller}
	if server := s.start(); server != nil {
		_ = server.Serve(once) // it ends with the second Accept
	}
	if once.conn != nil {
		_ = caller.Close()
	}
}

func (s *Server) start() *http.Server {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.http == nil && !s.stopped.Load() {
		var both http.Protocols
		both.SetHTTP1(true)
		both.SetUnencryptedHTTP2(true) // a Conn hides its TLS, so the first bytes decide and not ALPN
		s.http = &http.Server{
			Handler: http.HandlerFunc(s.serveRequest), Protocols: &both, HTTP2: s.Limits.http2(), DisableGeneralOptionsHandler: true,
			MaxHeaderBytes:    s.Limits.HeaderBytes + 4<<10, // so that it is mostly Prepare that refuses, and says why
			ReadHeaderTimeout: s.Limits.Timeout, IdleTimeout: s.Limits.Timeout,
			ErrorLog: log.New(io.Discard, "", 0), ConnState: s.noteState,
			ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
				return context.WithValue(ctx, callerKey{}, conn)
			},
		}
	}
	return s.http
}

func (s *Server) serveRequest(w http.ResponseWriter, r *http.Request) {
	x := newExchange(w, r, r.Context().Value(callerKey{}).(*callerConn))
	if !x.caller.beginRequest(x.http1) {
		panic(http.ErrAbortHandler) // the caller has been told that it was not read
	}
	if s.stopped.Load() {
		x.CloseCaller() // Shutdown misses a connection that had yet to show that it speaks HTTP/2
	}
	if x.caller.handle(x); x.broken {
		panic(http.ErrAbortHandler)
	}
}

func (s *Server) noteState(conn net.Conn, state http.ConnState) {
	caller := conn.(*callerConn)
	s.mu.Lock()
	defer s.mu.Unlock()
	if caller.listed {
		s.idle = slices.DeleteFunc(s.idle, func(other *callerConn) bool { return other == caller })
	}
	if caller.listed = state == http.StateIdle && caller.endRequest(); caller.listed {
		s.idle = append(s.idle, caller)
	}
}

// CloseIdle closes the HTTP/1 connection that has been idle longest, if there is one.
func (s *Server) CloseIdle() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.ContainsFunc(s.idle, (*callerConn).closeIfUnused)
}

// Stop takes no more requests, and closes each connection after those that it has. A
// caller learns which of its requests were not read, and can send them elsewhere.
func (s *Server) Stop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.stopped.Swap(true) && s.http != nil {
		go s.http.Shutdown(context.Background()) //nolint:errcheck // there is no listener that could fail to close
	}
}

// oneConn is a listener for a connection that has been accepted already.
type oneConn struct{ conn net.Conn }

func (l *oneConn) Accept() (conn net.Conn, err error) {
	if conn, l.conn = l.conn, nil; conn == nil {
		return nil, net.ErrClosed
	}
	return conn, nil
}

func (*oneConn) Close() error   { return nil }
func (*oneConn) Addr() net.Addr { return &net.TCPAddr{} }

package proxy

import (
	"context"
	"encoding/hex"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/address"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/neterr"
)

// Anyone may call an exposed path, so little is spent on it.
const (
	maxExposedConnections = 32
	maxExposedRequests    = 16
	maxExposedHeaders     = 16 << 10
	// exposeTimeout bounds the wait for a request, and exposeRequestTimeout its answer.
	exposeTimeout        = 10 * time.Second
	exposeRequestTimeout = time.Minute
)

// exposer serves the exposed paths. It starts with the first connection.
type exposer struct {
	server   *server
	counters counters
	start    func()
	accepted chan net.Conn
	// http1 and http2 lead to the program.
	http1, http2 http.RoundTripper

	mu sync.Mutex
	// conns has the oldest first, which gives way at the cap.
	conns []net.Conn
}

// exposedConn remembers its listener, since a path is exposed on one and not on all.
type exposedConn struct {
	net.Conn

	listener address.Address
}

type (
	listenerKey struct{}
	programKey  struct{}
)

func newExposer(s *server) *exposer {
	e := &exposer{server: s, accepted: make(chan net.Conn)}
	e.start = sync.OnceFunc(e.run)
	return e
}

func (e *exposer) run() {
	var http1, http2 http.Protocols
	http1.SetHTTP1(true)
	http2.SetUnencryptedHTTP2(true)
	both := http2
	both.SetHTTP1(true)
	small := &http.HTTP2Config{
		MaxConcurrentStreams: maxExposedRequests, MaxReadFrameSize: 16 << 10, MaxReceiveBufferPerConnection: 64 << 10, MaxReceiveBufferPerStream: 64 << 10,
	}
	transport := func(protocols http.Protocols) *http.Transport {
		return &http.Transport{
			Protocols: &protocols, HTTP2: small, DisableKeepAlives: true, DisableCompression: true, MaxResponseHeaderBytes: 4 * maxExposedHeaders,
			DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
				return e.server.dialProgram(ctx, ctx.Value(programKey{}).(address.Address))
			},
		}
	}
	e.http1, e.http2 = transport(http1), transport(http2)
	server := &http.Server{
		Handler: e, Protocols: &both, HTTP2: small, MaxHeaderBytes: maxExposedHeaders, DisableGeneralOptionsHandler: true,
		ReadHeaderTimeout: exposeTimeout, IdleTimeout: exposeTimeout, ReadTimeout: exposeRequestTimeout, WriteTimeout: exposeRequestTimeout,
		ErrorLog: log.New(io.Discard, "", 0), ConnState: e.forgetClosed,
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			return context.WithValue(ctx, listenerKey{}, conn.(*exposedConn).listener)
		},
	}
	go server.Serve(e) //nolint:errcheck // Accept never fails
}

// Accept, Close and Addr make the exposer the listener of its HTTP server.
func (e *exposer) Accept() (net.Conn, error) { return <-e.accepted, nil }
func (*exposer) Close() error                { return nil }
func (*exposer) Addr() net.Addr              { return &net.TCPAddr{} }

func (e *exposer) serve(at address.Address, accepted net.Conn) {
	e.start()
	conn := &exposedConn{accepted, at}
	e.mu.Lock()
	if e.conns = append(e.conns, conn); len(e.conns) > maxExposedConnections {
		_ = e.conns[0].Close() // its request, if any, fails
		e.conns = slices.Delete(e.conns, 0, 1)
		e.counters.overLimit.Add(1)
	}
	e.mu.Unlock()
	e.accepted <- conn
}

func (e *exposer) forgetClosed(conn net.Conn, state http.ConnState) {
	if state == http.StateClosed {
		e.mu.Lock()
		defer e.mu.Unlock()
		e.conns = without(e.conns, conn)
	}
}

func (e *exposer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	// The path must be spelled exactly, so that the program cannot read it as another.
	path, _, _ := strings.Cut(r.RequestURI, "?")
	c := e.server.config.Load()
	i := slices.IndexFunc(c.Listeners.Exposed, func(x mesh.Expose) bool { return x.Listen == r.Context().Value(listenerKey{}) && x.Path == path })
	open := e.counters.open.Add(1)
	defer e.counters.open.Add(-1)
	switch {
	case i < 0:
		e.counters.denied.Add(1)
		http.Error(w, "this path is not exposed", http.StatusNotFound)
	case r.Method == http.MethodConnect || r.Header.Get("Upgrade") != "" && !strings.EqualFold(r.Header.Get("Upgrade"), "h2c"):
		e.counters.denied.Add(1)
		http.Error(w, "an exposed path takes no upgrade", http.StatusForbidden)
	case open > maxExposedRequests:
		e.counters.overLimit.Add(1)
		http.Error(w, "too many requests for exposed paths", http.StatusServiceUnavailable)
	default:
		e.forward(w, r, c.Service, c.Listeners.Exposed[i])
	}
}

func (e *exposer) forward(w http.ResponseWriter, r *http.Request, service string, exposed mesh.Expose) {
	ctx, cancel := context.WithTimeout(context.WithValue(r.Context(), programKey{}, exposed.To), exposeRequestTimeout)
	defer cancel()
	proxy := httputil.ReverseProxy{
		Transport: e.http1, FlushInterval: -1, ErrorLog: log.New(io.Discard, "", 0),
		Rewrite: func(request *httputil.ProxyRequest) {
			// The transport may share a connection among requests for one host.
			request.Out.URL.Scheme, request.Out.URL.Host = "http", hostFor(exposed.To)
			// The program must not take this caller for one that the mesh has vouched for.
			for name := range request.Out.Header {
				if name == "Upgrade" || name == "Connection" || strings.EqualFold(strings.ReplaceAll(name, "_", "-"), "X-Forwarded-Client-Cert") {
					delete(request.Out.Header, name)
				}
			}
		},
		ModifyResponse: func(*http.Response) error {
			e.counters.ok.Add(1)
			return nil
		},
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			e.counters.failed.Add(1)
			e.server.log.printf("failed %s -> %s, for %s: no answer from the program at %s: %v", r.RemoteAddr, service, exposed.Path, exposed.To, neterr.Plain(err))
			http.Error(w, "the proxy got no answer from the program", http.StatusBadGateway)
		},
	}
	if exposed.HTTP2 || r.ProtoMajor == 2 {
		proxy.Transport = e.http2
	}
	proxy.ServeHTTP(w, r.WithContext(ctx))
}

func hostFor(program address.Address) string {
	if program.IsSocket() {
		return hex.EncodeToString([]byte(program.Socket))
	}
	return program.String()
}

package cluster

import (
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// Proxy forwards HTTP on loopback, with faults that can be switched. A TCP relay
// in front applies those of the network, and an HTTP server behind it Intercept.
type Proxy struct {
	Addr string

	target      string
	listener    net.Listener
	httpServer  *httptest.Server
	interceptor atomic.Pointer[Interceptor]

	mu      sync.Mutex
	fault   fault
	changed chan struct{} // closed when fault is replaced
	conns   map[net.Conn]struct{}
	peak    int
}

type fault struct {
	delay      time.Duration
	hang, down bool
}

// An Interceptor answers an HTTP request itself, or hands it to next.
type Interceptor func(w http.ResponseWriter, r *http.Request, next http.Handler)

// NewHTTPProxy forwards plain HTTP to target until t ends.
func NewHTTPProxy(t TB, target string) *Proxy {
	t.Helper()
	p := startHTTPProxy(t, target)
	t.Cleanup(p.close)
	return p
}

func startProxy(t TB, target string) *Proxy {
	t.Helper()
	listener, err := net.Listen("tcp", hostPort(loopback, 0))
	testkit.Must(t, err)
	p := &Proxy{
		Addr: listener.Addr().String(), target: target, listener: listener,
		changed: make(chan struct{}), conns: map[net.Conn]struct{}{},
	}
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go p.forward(conn)
		}
	}()
	return p
}

func startHTTPProxy(t TB, target string) *Proxy {
	t.Helper()
	server := httptest.NewUnstartedServer(nil)
	p := startProxy(t, server.Listener.Addr().String())
	next := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: target})
	next.Transport = &http.Transport{MaxIdleConnsPerHost: 16}
	// A dead target looks like a broken connection, not like a gateway.
	next.ErrorHandler = func(http.ResponseWriter, *http.Request, error) { panic(http.ErrAbortHandler) }
	server.Config.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if intercept := p.interceptor.Load(); intercept != nil && *intercept != nil {
			(*intercept)(w, r, next)
		} else {
			next.ServeHTTP(w, r)
		}
	})
	server.Start()
	p.httpServer = server
	return p
}

// Intercept passes every later HTTP request through f; nil ends that.
func (p *Proxy) Intercept(f Interceptor) { p.interceptor.Store(&f) }

// Delay holds everything that clients send for d.
func (p *Proxy) Delay(d time.Duration) { p.set(fault{delay: d}) }

// Hang keeps connections open, and lets nothing through either way.
func (p *Proxy) Hang() { p.set(fault{hang: true}) }

// Down closes every connection, and each new one at once.
func (p *Proxy) Down() { p.set(fault{down: true}) }

// Restore ends Delay, Hang or Down, and lets through what was held.
func (p *Proxy) Restore() { p.set(fault{}) }

// PeakConnections returns the most that were ever open at once.
func (p *Proxy) PeakConnections() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.peak
}

func (p *Proxy) set(f fault) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.fault = f
	close(p.changed)
	p.changed = make(chan struct{})
	if f.down {
		for conn := range p.conns {
			_ = conn.Close()
		}
	}
}

func (p *Proxy) close() {
	_ = p.listener.Close()
	p.Down()
	_ = p.httpServer.Config.Close()
}

func (p *Proxy) admit(conn net.Conn) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.fault.down {
		p.conns[conn] = struct{}{}
		p.peak = max(p.peak, len(p.conns))
	}
	return !p.fault.down
}

func (p *Proxy) forward(client net.Conn) {
	defer client.Close()
	if !p.admit(client) {
		return
	}
	defer func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.conns, client)
	}()
	server, err := net.Dial("tcp", p.target)
	if err != nil {
		return
	}
	defer server.Close()
	ctx, cancel := context.WithCancel(context.Background())
	go func() { defer cancel(); p.pump(ctx, server, client, true) }()
	go func() { defer cancel(); p.pump(ctx, client, server, false) }()
	<-ctx.Done()
}

func (p *Proxy) pump(ctx context.Context, to io.Writer, from io.Reader, fromClient bool) {
	buffer := make([]byte, 32<<10)
	for {
		n, err := from.Read(buffer)
		if err != nil || !p.hold(ctx, fromClient) {
			return
		}
		if _, err := to.Write(buffer[:n]); err != nil {
			return
		}
	}
}

// hold waits out the current fault, and reports whether to carry on.
func (p *Proxy) hold(ctx context.Context, fromClient bool) bool {
	for {
		p.mu.Lock()
		f, changed := p.fault, p.changed
		p.mu.Unlock()
		var elapsed <-chan time.Time
		switch {
		case f.hang:
		case f.delay > 0 && fromClient:
			elapsed = time.After(f.delay)
		default:
			return !f.down
		}
		select {
		case <-elapsed:
			return true
		case <-changed:
		case <-ctx.Done():
			return false
		}
	}
}

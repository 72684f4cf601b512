package forward

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/http2"
)

// settingsTimeout is how long a server may take to show that it speaks HTTP/2. It covers
// the wait for a program behind a proxy that carries TCP.
const settingsTimeout = 10 * time.Second

// http2Conn carries many requests to the next hop.
type http2Conn struct {
	*http.ClientConn

	// These are guarded by the pool's mu.
	requests int
	usedAt   time.Time
}

// http2Dial is a new connection, for which all requests that need one wait.
type http2Dial struct {
	done chan struct{}
	err  error
}

type connKey struct{}

func newHTTP2Transport(limits Limits) *http.Transport {
	var protocols http.Protocols
	protocols.SetUnencryptedHTTP2(true)
	return &http.Transport{
		Protocols: &protocols, HTTP2: limits.http2(), DisableCompression: true, MaxResponseHeaderBytes: int64(limits.HeaderBytes),
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) { return ctx.Value(connKey{}).(net.Conn), nil },
	}
}

func (p *Pool) sendHTTP2(x *Exchange) (*Response, *Failure) {
	c, err := p.reserve(x.ctx)
	if err != nil {
		return nil, p.unreachable(x, err)
	}
	var sent atomic.Bool
	early := &earlyResponses{x: x}
	ctx := httptrace.WithClientTrace(x.ctx, &httptrace.ClientTrace{WroteHeaders: func() { sent.Store(true) }, Got1xxResponse: early.add})
	request, _ := x.outgoing()
	head, err := c.RoundTrip(request.WithContext(ctx))
	if early.finish(); err != nil {
		p.unreserve(c)
		if x.ctx.Err() != nil || sent.Load() && !wasRefused(err) {
			return nil, p.unanswered(x, err)
		}
		if strings.Contains(err.Error(), "header list larger") { // net/http exports no such error
			return nil, Failf(HeadTooLarge, "the request's headers are longer than %s takes", p.Name)
		}
		failure := p.unreachable(x, err)
		failure.stale = failure.Undelivered
		return nil, failure
	}
	// net/http overlooks a cancellation while it waits for the request's body.
	closeBody := sync.OnceFunc(func() { _ = head.Body.Close() })
	stop := context.AfterFunc(x.ctx, closeBody)
	return &Response{head: head, release: func(bool) {
		stop()
		closeBody()
		p.unreserve(c)
	}}, nil
}

// wasRefused reports whether the server has said that it did not act on the request.
func wasRefused(err error) bool {
	var reset http2.StreamError
	if errors.As(err, &reset) {
		return reset.Code == http2.ErrCodeRefusedStream
	}
	return strings.Contains(err.Error(), "graceful shutdown GOAWAY") // net/http exports no such error
}

func (p *Pool) reserve(ctx context.Context) (*http2Conn, error) {
	for dials := 0; ; dials++ {
		p.mu.Lock()
		for _, c := range p.shared {
			if c.Reserve() == nil {
				c.requests++
				p.mu.Unlock()
				return c, nil
			}
		}
		if dials == maxConnections {
			p.mu.Unlock()
			return nil, errors.New("its new connections take no request")
		}
		if p.dialing == nil {
			p.dialing = &http2Dial{done: make(chan struct{})}
			go p.addShared(p.dialing)
		}
		dial := p.dialing
		p.mu.Unlock()
		select {
		case <-dial.done:
			if dial.err != nil {
				return nil, dial.err
			}
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

func (p *Pool) unreserve(c *http2Conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if c.requests, c.usedAt = c.requests-1, time.Now(); c.requests == 0 && (p.closed || len(p.shared) > 1) {
		p.sweep()
	}
}

func (p *Pool) addShared(dial *http2Dial) {
	defer close(dial.done)
	client, err := p.dialHTTP2()
	p.mu.Lock()
	defer p.mu.Unlock()
	if dial.err, p.dialing = err, nil; err == nil {
		p.shared = append(p.shared, &http2Conn{ClientConn: client, usedAt: time.Now()})
		p.sweepLater()
	}
}

// dialHTTP2 waits for the server's settings, so that no request is lost on a connection
// that the server was never going to take.
func (p *Pool) dialHTTP2() (*http.ClientConn, error) {
	conn, err := p.Dial(context.Background(), true)
	if err != nil {
		return nil, err
	}
	settings := &settingsConn{Conn: conn, arrived: make(chan error, 1)}
	client, err := p.Client.http2.NewClientConn(context.WithValue(context.Background(), connKey{}, settings), "http", "mesh:80")
	if err == nil {
		select {
		case err = <-settings.arrived:
		case <-time.After(settingsTimeout):
			err = errNotHTTP2
		}
	}
	if err != nil {
		conn.Abort()
		return nil, err
	}
	return client, nil
}

var errNotHTTP2 = errors.New("it does not speak HTTP/2; check the service's protocol")

// settingsConn lowers the frame size in a server's first settings. net/http gives each
// upload a buffer of that size, which for a server in Go is half a megabyte.
type settingsConn struct {
	net.Conn

	arrived chan error
	// unread is nil until the settings have arrived.
	unread  *bytes.Buffer
	applied bool
}

func (c *settingsConn) Read(data []byte) (int, error) {
	if c.unread == nil {
		c.unread = new(bytes.Buffer)
		if err := c.readSettings(); err != nil {
			c.arrived <- err
			return 0, err
		}
	}
	if c.unread.Len() > 0 {
		return c.unread.Read(data)
	}
	if !c.applied {
		c.applied = true // net/http asks for more only when it has applied them
		close(c.arrived)
	}
	return c.Conn.Read(data)
}

func (c *settingsConn) readSettings() error {
	framer := http2.NewFramer(c.unread, c.Conn)
	framer.SetMaxReadFrameSize(maxFrame)
	frame, err := framer.ReadFrame()
	if _, isNetwork := errors.AsType[*net.OpError](err); isNetwork || errors.Is(err, io.EOF) {
		return err
	}
	first, isSettings := frame.(*http2.SettingsFrame)
	if !isSettings {
		return errNotHTTP2
	}
	var kept []http2.Setting
	for i := range first.NumSettings() {
		if setting := first.Setting(i); setting.ID != http2.SettingMaxFrameSize {
			kept = append(kept, setting)
		}
	}
	return framer.WriteSettings(kept...)
}

// earlyResponses passes on 1xx responses. They arrive on the goroutine that reads for
// all streams, which must not wait for one caller.
type earlyResponses struct {
	x *Exchange

	mu       sync.Mutex
	last     chan struct{}
	waiting  int
	finished bool
}

func (e *earlyResponses) add(status int, header textproto.MIMEHeader) error {
	const maxWaiting = 8
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.finished || e.waiting == maxWaiting {
		return nil
	}
	previous, done := e.last, make(chan struct{})
	e.last, e.waiting = done, e.waiting+1
	go func() {
		defer close(done)
		if previous != nil {
			<-previous
		}
		e.x.inform(status, http.Header(header))
		e.mu.Lock()
		defer e.mu.Unlock()
		e.waiting--
	}()
	return nil
}

// finish returns when no more will be written.
func (e *earlyResponses) finish() {
	e.mu.Lock()
	last := e.last
	e.finished = true
	e.mu.Unlock()
	if last != nil {
		<-last
	}
}

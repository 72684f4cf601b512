package forward

import (
	"context"
	"net/http"
	"net/textproto"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/neterr"
)

const (
	// idleTimeout is how long a connection to the next hop is kept without a request.
	idleTimeout = time.Minute
	// maxConnections is how many a request tries that close before they have read it.
	maxConnections = 4
)

// Client is what a proxy's pools share.
type Client struct {
	limits  Limits
	maxIdle int64
	idle    atomic.Int64
	http2   *http.Transport
}

// NewClient returns a client that keeps at most maxIdle HTTP/1 connections in all.
func NewClient(limits Limits, maxIdle int) *Client {
	return &Client{limits: limits, maxIdle: int64(maxIdle), http2: newHTTP2Transport(limits)}
}

// Pool has the connections to one program, or to one instance. It is safe for concurrent use.
type Pool struct {
	Client *Client
	// Name is for messages, such as "instance 10.0.0.1:2000".
	Name string
	// Identity is an instance's SPIFFE ID, and empty for a program.
	Identity string
	Dial     func(ctx context.Context, http2 bool) (Conn, error)

	mu sync.Mutex
	// idle has the oldest first.
	idle    []*http1Conn
	shared  []*http2Conn
	dialing *http2Dial
	// sweeper is set while there are connections to sweep.
	sweeper *time.Timer
	closed  bool
}

// Send makes one attempt at the request. Call Begin before the first, and Rewind before another.
func (x *Exchange) Send(p *Pool) (*Response, *Failure) {
	for tries := 1; ; tries++ {
		var r *Response
		var failure *Failure
		if x.HTTP2 {
			r, failure = p.sendHTTP2(x)
		} else {
			r, failure = p.sendHTTP1(x, tries == 1)
		}
		if failure == nil {
			if failure = p.accept(r); failure == nil {
				return r, nil
			}
			r.Discard()
		}
		if !failure.stale || tries == maxConnections || !x.Rewind() {
			return nil, failure
		}
	}
}

// accept fills in a response, unless it is another proxy's refusal to take the request.
func (p *Pool) accept(r *Response) *Failure {
	header := r.head.Header
	if reason, marked := takeUndelivered(header, p.Identity); marked {
		failure := Failf(Unavailable, "%s did not take the request: %s", p.Name, reason)
		failure.stale = r.head.StatusCode == http.StatusRequestTimeout
		return failure
	}
	if r.head.StatusCode < http.StatusOK && r.tunnel == nil || r.head.StatusCode > 599 {
		return Failf(NoResponse, "%s answered with the status %d, which makes no sense here", p.Name, r.head.StatusCode)
	}
	removeHopByHop(header)
	r.Status, r.Header, r.from = r.head.StatusCode, textproto.MIMEHeader(header), p
	return nil
}

func (p *Pool) unreachable(x *Exchange, err error) *Failure {
	if why := x.Cancelled(); why != nil {
		return why
	}
	return Failf(Unavailable, "cannot reach %s: %v", p.Name, neterr.Plain(err))
}

// unanswered is for a request that may have reached the program, unless a peer has
// refused our certificate, which under TLS 1.3 shows only at the first read.
func (p *Pool) unanswered(x *Exchange, err error) *Failure {
	if isRefusedCertificate(err) {
		return p.unreachable(x, err)
	}
	return x.explain(NoResponse, "no response from %s: %v", p.Name, neterr.Plain(err))
}

// takeIdle returns the connection that was used last, if the peer has not closed it.
func (p *Pool) takeIdle() *http1Conn {
	p.mu.Lock()
	defer p.mu.Unlock()
	for len(p.idle) > 0 {
		last := len(p.idle) - 1
		c := p.idle[last]
		p.idle = slices.Delete(p.idle, last, last+1)
		if p.Client.idle.Add(-1); c.conn.IsQuiet() {
			return c
		}
		_ = c.conn.Close()
	}
	return nil
}

func (p *Pool) putIdle(c *http1Conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.Client.idle.Add(1) > p.Client.maxIdle || p.closed {
		p.Client.idle.Add(-1)
		_ = c.conn.Close()
		return
	}
	c.usedAt, p.idle = time.Now(), append(p.idle, c)
	p.sweepLater()
}

// sweepLater needs mu.
func (p *Pool) sweepLater() {
	if p.sweeper == nil && len(p.idle)+len(p.shared) > 0 {
		p.sweeper = time.AfterFunc(idleTimeout/4, func() {
			p.mu.Lock()
			defer p.mu.Unlock()
			p.sweeper = nil
			p.sweep()
			p.sweepLater()
		})
	}
}

// sweep needs mu.
func (p *Pool) sweep() {
	p.idle = slices.DeleteFunc(p.idle, func(c *http1Conn) bool {
		over := p.closed || time.Since(c.usedAt) > idleTimeout || !c.conn.IsQuiet()
		if over {
			p.Client.idle.Add(-1)
			_ = c.conn.Close()
		}
		return over
	})
	p.shared = slices.DeleteFunc(p.shared, func(c *http2Conn) bool {
		over := c.requests == 0 && (p.closed || time.Since(c.usedAt) > idleTimeout || c.Err() != nil)
		if over {
			_ = c.Close()
		}
		return over
	})
}

// Close closes each connection once it has no request. The pool can still be used.
func (p *Pool) Close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	p.sweep()
}

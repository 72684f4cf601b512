package proxy

import (
	"sync"
	"sync/atomic"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
)

// counters is mesh.Counters for concurrent use.
type counters struct {
	open                          atomic.Int64
	ok, denied, failed, overLimit atomic.Uint64
	received, sent                atomic.Uint64

	mu sync.Mutex
	// requests is nil until the first.
	requests *mesh.Requests
}

func (c *counters) read() mesh.Counters {
	counted := mesh.Counters{
		Open: c.open.Load(), OK: c.ok.Load(), Denied: c.denied.Load(), Failed: c.failed.Load(), OverLimit: c.overLimit.Load(),
		Received: c.received.Load(), Sent: c.sent.Load(),
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.requests != nil {
		counted.Requests = new(*c.requests)
	}
	return counted
}

func (c *counters) countRequests(change func(*mesh.Requests)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.requests == nil {
		c.requests = new(mesh.Requests)
	}
	change(c.requests)
}

func (s *server) report() mesh.Report {
	report := mesh.Report{
		Restarts: s.restarts, MaxConnections: s.limits.connections,
		Inbound: s.inbound.read(), Exposed: s.exposed.counters.read(), Upstreams: map[string]mesh.Counters{},
	}
	if c := s.config.Load(); c != nil {
		for name, upstream := range c.upstreams {
			report.Upstreams[name] = upstream.read()
		}
	}
	return report
}

// admit takes a place for one more connection, under the proxy's cap and under limit
// if that is set. It returns why not if there is none.
func (s *server) admit(c *counters, limit int) (refusal string) {
	return s.admitUnless(false, c, limit, func() bool { return false })
}

// admitHTTP is admit for a connection that carries HTTP, whose cost varies too much for a
// cap alone. makeRoom closes another of c's connections if it can.
func (s *server) admitHTTP(c *counters, limit int, makeRoom func() bool) (refusal string) {
	return s.admitUnless(!s.findRoom(), c, limit, makeRoom)
}

func (s *server) admitUnless(full bool, c *counters, limit int, makeRoom func() bool) (refusal string) {
	all, own := s.open.Add(1), c.open.Add(1)
	switch {
	case full || all > int64(s.limits.connections):
		refusal = "the proxy has all the connections that its memory allows; give the task more"
	case limit > 0 && own > int64(limit):
		refusal = "the limit on connections in the sidecar's registration is reached"
	}
	if refusal == "" || makeRoom() {
		return ""
	}
	s.release(c)
	c.overLimit.Add(1)
	return refusal
}

func (s *server) release(c *counters) {
	s.open.Add(-1)
	c.open.Add(-1)
}

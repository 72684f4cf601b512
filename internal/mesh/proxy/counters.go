package proxy

import (
	"sync/atomic"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
)

// counters is mesh.Counters for concurrent use.
type counters struct {
	open                          atomic.Int64
	ok, denied, failed, overLimit atomic.Uint64
	received, sent                atomic.Uint64
}

func (c *counters) read() mesh.Counters {
	return mesh.Counters{
		Open: c.open.Load(), OK: c.ok.Load(), Denied: c.denied.Load(), Failed: c.failed.Load(), OverLimit: c.overLimit.Load(),
		Received: c.received.Load(), Sent: c.sent.Load(),
	}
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
	all, own := s.open.Add(1), c.open.Add(1)
	switch {
	case all > int64(s.limits.connections):
		refusal = "the proxy has all the connections that its memory allows; give the task more"
	case limit > 0 && own > int64(limit):
		refusal = "the limit on connections in the sidecar's registration is reached"
	default:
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

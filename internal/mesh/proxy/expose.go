package proxy

import (
	"slices"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/address"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/forward"
)

// Anyone may call an exposed path, so little is spent on it.
const (
	maxExposedConnections = 32
	maxExposedRequests    = 16
	exposedRequestTimeout = time.Minute
	exposedLifetime       = strangerTimeout + 2*exposedRequestTimeout
)

// exposer holds what the exposed paths share. Its counters are of requests.
type exposer struct {
	counters counters
	crowd    crowd
}

func (s *server) serveExposed(l *listener, accepted *socket) {
	service, counters := s.config.Load().Service, &s.exposed.counters
	conn, displaced := s.exposed.crowd.join(s, accepted, accepted.RemoteAddr().String()+" -> "+service, counters)
	began := time.Now()
	if displaced {
		counters.overLimit.Add(1)
	}
	l.strangers.Serve(conn, forward.Side{Name: "proxy of exposed paths"}, func(x *forward.Exchange) {
		defer counters.open.Add(-1)
		if time.Since(began) > exposedRequestTimeout/2 {
			x.CloseCaller() // so that no request is cut by the connection's lifetime
		}
		failure := s.carryExposed(x, l.at, counters.open.Add(1))
		switch x.End(failure); {
		case failure == nil, failure.Kind == forward.CallerGone:
			counters.ok.Add(1)
		case failure.Kind == forward.OverLimit:
			counters.overLimit.Add(1)
		case failure.Status < 500:
			counters.denied.Add(1)
		default:
			counters.failed.Add(1)
			s.log.printf("failed %s, %s: %s", conn.name, describe(x), failure)
		}
	})
}

func (s *server) carryExposed(x *forward.Exchange, at address.Address, open int64) *forward.Failure {
	c := s.config.Load()
	if failure := x.Prepare(c.Service); failure != nil {
		return failure
	}
	// The path must be spelled exactly, so that the program cannot read it as another.
	i := slices.IndexFunc(c.Listeners.Exposed, func(e mesh.Expose) bool { return e.Listen == at && e.Path == x.Request.Path })
	switch {
	case i < 0:
		return forward.Failf(forward.NoRoute, "this path is not exposed")
	case x.IsWebSocket():
		return forward.Failf(forward.Denied, "an exposed path takes no upgrade")
	case open > maxExposedRequests:
		return forward.Failf(forward.OverLimit, "too many requests for exposed paths")
	}
	exposed := c.Listeners.Exposed[i]
	x.HTTP2, x.LastOnConnection = exposed.HTTP2 || x.IsHTTP2(), true
	defer time.AfterFunc(exposedRequestTimeout, func() { x.Cancel(forward.Failf(forward.Timeout, "no whole response within a minute")) }).Stop()
	x.Begin(0, 0)
	response, failure := x.Send(s.poolFor(program{at: exposed.To}, &s.exposed.counters))
	if failure != nil {
		return failure
	}
	return x.Respond(response)
}

package proxy

import (
	"context"
	"net"
	"sync"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
)

// denialGrace is how long an HTTP connection stays open once its caller is denied
// altogether, so that its last requests are told why.
const denialGrace = time.Second

// caller is an inbound connection that was allowed.
type caller struct {
	id   identity.ID
	from net.Addr
	// cut ends the connection, and the dial of the program if that is under way.
	cut context.CancelFunc

	// protocol is the service's when the connection began.
	protocol mesh.Protocol
	// closing is set while the connection is about to be closed. It is guarded by the callers' mu.
	closing *time.Timer
}

// callers holds the open inbound connections, to be judged again at each change.
type callers struct {
	mu   sync.Mutex
	open map[*caller]struct{}
}

// authorize decides and registers in one step, so that no change can fall in between.
func (s *server) authorize(who *caller) (*config, mesh.Decision) {
	s.callers.mu.Lock()
	defer s.callers.mu.Unlock()
	c := s.config.Load()
	who.protocol = c.Protocol
	decision, _ := s.judge(c, who)
	if decision.Allowed {
		if s.callers.open == nil {
			s.callers.open = map[*caller]struct{}{}
		}
		s.callers.open[who] = struct{}{}
	}
	return c, decision
}

// judge decides for a connection. One that is denied may stay open for grace.
func (s *server) judge(c *config, who *caller) (decision mesh.Decision, grace time.Duration) {
	if who.id.TrustDomain != c.tls.trustDomain {
		return mesh.Decision{Reason: "the mesh has a new trust domain"}, 0
	}
	if who.protocol.IsHTTP() {
		return c.AuthorizeSome(who.id), denialGrace
	}
	if decision = c.Authorize(who.id); decision.Allowed && c.Protocol.IsHTTP() {
		// On this one a caller could go on saying who it is.
		return mesh.Decision{Reason: "it is from before the service's protocol became " + string(c.Protocol)}, s.limits.switchTimeout
	}
	return decision, 0
}

func (s *server) forget(who *caller) {
	s.callers.mu.Lock()
	defer s.callers.mu.Unlock()
	delete(s.callers.open, who)
	if who.cut(); who.closing != nil {
		who.closing.Stop()
	}
}

// closeDenied ends the open connections that a new config denies, and no others.
func (s *server) closeDenied(c *config) {
	s.callers.mu.Lock()
	defer s.callers.mu.Unlock()
	for who := range s.callers.open {
		s.review(c, who, false)
	}
}

// review needs the callers' mu. due means that the connection has had its grace.
func (s *server) review(c *config, who *caller, due bool) {
	switch decision, grace := s.judge(c, who); {
	case decision.Allowed:
		if who.closing != nil {
			who.closing.Stop()
			who.closing = nil
		}
	case grace == 0 || due:
		delete(s.callers.open, who)
		who.cut()
		s.inbound.denied.Add(1)
		s.log.printf("closed %s -> %s, from %s: %s", who.id.Service, c.Service, who.from, decision.Reason)
	case who.closing == nil:
		who.closing = time.AfterFunc(grace, func() {
			s.callers.mu.Lock()
			defer s.callers.mu.Unlock()
			if _, open := s.callers.open[who]; open {
				s.review(s.config.Load(), who, true)
			}
		})
	}
}

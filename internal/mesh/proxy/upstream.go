package proxy

import (
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
)

// failingFor is how long an instance that failed a connection is tried last.
const failingFor = 10 * time.Second

// upstream is what the proxy remembers of one destination.
type upstream struct {
	counters

	turn atomic.Uint64
	http balancer

	mu          sync.Mutex
	connections map[netip.AddrPort]int
	failedAt    map[netip.AddrPort]time.Time
	// carried has the connections that are carried as TCP, each with its destination.
	carried map[*outbound]mesh.Destination
}

func newUpstream() *upstream {
	u := &upstream{connections: map[netip.AddrPort]int{}, failedAt: map[netip.AddrPort]time.Time{}, carried: map[*outbound]mesh.Destination{}}
	u.turn.Store(uint64(rand.Uint32())) // or every proxy's first connection would go to the same instance
	return u
}

func (u *upstream) attempts(route mesh.Route) []mesh.Attempt {
	turn := u.turn.Add(1)
	if route.Balancing == mesh.Random {
		turn = rand.Uint64()
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	for instance, at := range u.failedAt {
		if time.Since(at) > failingFor {
			delete(u.failedAt, instance)
		}
	}
	return route.Attempts(turn, func(instance netip.AddrPort) mesh.Load {
		return mesh.Load{Open: u.connections[instance], Failing: !u.failedAt[instance].IsZero()}
	})
}

func (u *upstream) opened(instance netip.AddrPort) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.connections[instance]++
}

func (u *upstream) closed(instance netip.AddrPort) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.connections[instance]--; u.connections[instance] == 0 {
		delete(u.connections, instance)
	}
}

func (u *upstream) markFailing(instance netip.AddrPort) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.failedAt[instance] = time.Now()
}

func (u *upstream) carry(o *outbound, to mesh.Destination) (done func()) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.carried[o] = to
	return func() {
		u.mu.Lock()
		defer u.mu.Unlock()
		delete(u.carried, o)
	}
}

// follow brings an upstream of the last config into line with the next.
func (s *server) follow(u *upstream, name string, next *config) {
	var routes []mesh.Route
	for _, route := range next.Routes {
		if route.Destination.String() == name && next.upstreams[name] == u {
			routes = append(routes, route)
		}
	}
	u.http.keep(routes)
	if !slices.ContainsFunc(routes, func(r mesh.Route) bool { return r.Protocol.IsHTTP() }) {
		return
	}
	// No route would ever apply to these. We cannot see where a request ends, so they get a while.
	speaksHTTP := func(c *config, to mesh.Destination) bool {
		route, _ := c.Route(to)
		return route.Protocol.IsHTTP()
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	maps.DeleteFunc(u.carried, func(o *outbound, to mesh.Destination) bool {
		if speaksHTTP(next, to) {
			time.AfterFunc(s.limits.switchTimeout, func() {
				if speaksHTTP(s.config.Load(), to) {
					o.abort()
				}
			})
		}
		return speaksHTTP(next, to)
	})
}

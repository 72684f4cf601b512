package proxy

import (
	"context"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/forward"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/httprule"
)

// balancer is what the proxy remembers of an upstream's instances, for HTTP.
type balancer struct {
	mu        sync.Mutex
	instances map[instanceKey]*instance
	// turns counts each resolver's requests, by the SNI of its first target.
	turns map[string]uint64
}

// instanceKey holds all that a connection depends on. A gateway has one address for many targets.
type instanceKey struct {
	address       netip.AddrPort
	sni, identity string
}

func keyOf(target *mesh.Target, address netip.AddrPort) instanceKey {
	return instanceKey{address, target.SNI, target.Identity}
}

type instance struct {
	pool *forward.Pool

	// These are guarded by the balancer's mu.
	connectTimeout time.Duration
	open           int
	failedAt       time.Time
	health         mesh.Health
}

// pick returns the instance for a call's next attempt, or nil. The caller must release it.
func (b *balancer) pick(k *call) (*mesh.Target, *instance) {
	resolver, now := k.choice.Resolver, time.Now()
	if len(resolver.Targets) == 0 {
		return nil, nil
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.instances == nil {
		b.instances, b.turns = map[instanceKey]*instance{}, map[string]uint64{}
	}
	// The first is random, or every proxy's first request would go to the same instance.
	turn, begun := b.turns[resolver.Targets[0].SNI]
	if !begun || resolver.Balancing == mesh.Random || resolver.Balancing == mesh.Hash {
		turn = uint64(rand.Uint32())
	}
	b.turns[resolver.Targets[0].SNI] = turn + 1
	attempt, found := resolver.Pick(turn, k.key, func(target *mesh.Target, address netip.AddrPort) mesh.Load {
		i := b.instances[keyOf(target, address)]
		if i == nil {
			return mesh.Load{}
		}
		return mesh.Load{
			Open: i.open, Ejected: i.health.Ejected(now), Tried: slices.Contains(k.tried, i),
			Failing: now.Sub(i.failedAt) < failingFor || slices.Contains(k.earlier, i),
		}
	})
	if !found {
		return nil, nil
	}
	key := keyOf(attempt.Target, attempt.Address)
	if b.instances[key] == nil {
		b.instances[key] = b.newInstance(k.server, key, &k.upstream.counters)
	}
	i := b.instances[key]
	i.open, i.connectTimeout = i.open+1, resolver.ConnectTimeout
	return attempt.Target, i
}

func (b *balancer) newInstance(s *server, key instanceKey, c *counters) *instance {
	i := &instance{pool: &forward.Pool{Client: s.httpClient(), Name: "instance " + key.address.String(), Identity: key.identity}}
	i.pool.Dial = func(ctx context.Context, http2 bool) (forward.Conn, error) {
		b.mu.Lock()
		timeout, alpn := i.connectTimeout, alpnHTTP1
		if b.mu.Unlock(); http2 {
			alpn = alpnHTTP2
		}
		secure, err := s.connect(ctx, mesh.Attempt{Target: &mesh.Target{SNI: key.sni, Identity: key.identity}, Address: key.address}, timeout, alpn)
		if err != nil {
			return nil, err
		}
		return s.newHTTPConn(secure, "the connection to "+i.pool.Name, c, nil), nil
	}
	return i
}

func (b *balancer) release(i *instance) {
	b.mu.Lock()
	defer b.mu.Unlock()
	i.open--
}

// record returns for how long the outcome has ejected the instance, if it has.
func (b *balancer) record(target *mesh.Target, i *instance, ejection mesh.Ejection, outcome httprule.Outcome) time.Duration {
	failed, gatewayFailed := outcome.Fault()
	now := time.Now()
	b.mu.Lock()
	defer b.mu.Unlock()
	if outcome.Undelivered {
		i.failedAt = now
	}
	if !ejection.Record(&i.health, failed, gatewayFailed, rand.IntN(100)) {
		return 0
	}
	ejected := 0
	for _, other := range target.Instances {
		if known := b.instances[keyOf(target, other.Address)]; known != nil && known.health.Ejected(now) {
			ejected++
		}
	}
	return ejection.Eject(&i.health, now, ejected, len(target.Instances))
}

// keep forgets the instances that are in none of the routes, and closes their connections as they fall idle.
func (b *balancer) keep(routes []mesh.Route) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.instances) == 0 {
		return
	}
	wanted, names := map[instanceKey]bool{}, map[string]bool{}
	for _, route := range routes {
		for _, target := range route.AllTargets() {
			names[target.SNI] = true
			for _, listed := range target.Instances {
				wanted[keyOf(&target, listed.Address)] = true
			}
		}
	}
	maps.DeleteFunc(b.turns, func(sni string, _ uint64) bool { return !names[sni] })
	for key, i := range b.instances {
		if !wanted[key] {
			i.pool.Close()
			delete(b.instances, key)
		}
	}
}

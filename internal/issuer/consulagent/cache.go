package consulagent

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"maps"
	"strings"
	"sync"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

// An agent misses a snapshot restore or a rebuilt cluster, and for many minutes
// serves leaves that the new roots reject. It cannot be asked what it holds, so
// the client remembers what it has been given.

// maxCachedLeaves is needed because each allocation may bring a new token.
const maxCachedLeaves = 1000

type cacheKey struct{ service, token string }

type cachedLeaf struct {
	// root was active when the leaf last verified. It is nil if the leaf did not.
	root  *x509.Certificate
	asked time.Time
}

// cachedLeaves says which leaves the agent is known to hold.
type cachedLeaves struct {
	mu      sync.Mutex
	entries map[cacheKey]cachedLeaf
}

func (l *cachedLeaves) put(key cacheKey, root *x509.Certificate) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.entries == nil {
		l.entries = map[cacheKey]cachedLeaf{}
	}
	l.entries[key] = cachedLeaf{root, time.Now()}
	if len(l.entries) > maxCachedLeaves {
		oldest := key
		for other, entry := range l.entries {
			if entry.asked.Before(l.entries[oldest].asked) {
				oldest = other
			}
		}
		delete(l.entries, oldest)
	}
}

func (l *cachedLeaves) forget(key cacheKey) {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.entries, key)
}

// suspect returns a leaf that the roots may reject. It returns the same one
// until that is forgotten, so that a lasting fault reads the same.
func (l *cachedLeaves) suspect(roots *identity.Roots) (first cacheKey, found bool) {
	l.mu.Lock()
	entries := maps.Clone(l.entries)
	l.mu.Unlock()
	for key, entry := range entries {
		if (entry.root == nil || !roots.Contains(entry.root)) && (!found || key.service < first.service) {
			first, found = key, true
		}
	}
	return first, found
}

// trackCached remembers the outcome of a request to the agent.
func (a *agent) trackCached(request issuer.Request, leaf identity.Leaf, err error) {
	key := cacheKey{request.Spec.Service, request.Token}
	switch roots := a.LatestRoots(); {
	case errors.Is(err, consul.ErrOldCluster), err == nil && (roots == nil || rejects(roots, leaf)):
		a.cached.put(key, nil)
		a.cacheCheck.RunSoon()
	case err == nil:
		a.cached.put(key, roots.Active())
	}
}

// rejects reports whether the leaf is from a CA other than that of the roots.
func rejects(roots *identity.Roots, leaf identity.Leaf) bool {
	bundle, err := identity.Assemble(leaf, roots)
	if err == nil {
		err = bundle.ValidAt(time.Now())
	}
	_, unchained := errors.AsType[*identity.ChainError](err)
	return unchained
}

// checkCache returns an error while the agent serves a leaf that the leader's
// roots reject.
func (a *agent) checkCache(ctx context.Context) error {
	for {
		roots := a.LatestRoots()
		if roots == nil {
			return nil
		}
		key, found := a.cached.suspect(roots)
		if !found {
			return nil
		}
		request := issuer.Request{Spec: identity.Spec{Service: key.service}, Credential: issuer.Credential{Token: key.token}}
		leaf, err := a.fetch(ctx, request, func(leaf identity.Leaf) bool { return rejects(roots, leaf) })
		if err == nil && rejects(roots, leaf) {
			roots, err = a.ConfirmRoots(ctx) // ours may be the ones that lag
		}
		switch {
		case errors.Is(err, consul.ErrOldCluster):
			return issuer.Refuse(err)
		case issuer.IsRefused(err):
			a.cached.forget(key)
		case err != nil:
			return a.cacheCheck.LastResult()
		case !rejects(roots, leaf):
			a.cached.put(key, roots.Active())
		case !strings.EqualFold(leaf.Certificate().URIs[0].Host, roots.TrustDomain()):
			return issuer.Refuse(errfix.With(consul.ErrOldCluster, consul.RestartAgent))
		default:
			return issuer.Refuse(errfix.With(fmt.Errorf("the Consul agent's cache is stale, as after a snapshot restore: "+
				"Consul's roots reject its certificate for service %q", key.service), consul.RestartAgent))
		}
	}
}

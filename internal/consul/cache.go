package consul

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"maps"
	"strings"
	"sync"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

// An agent misses a snapshot restore or a rebuilt cluster, and for many minutes
// serves leaves that the new roots reject. It cannot be asked what it holds, so
// the client remembers what it has been given.

const (
	restartAgent = "restart the Consul agent on this node"
	// maxCachedLeaves is a bound, since each allocation may bring a new token.
	maxCachedLeaves = 1000
)

var errOldCluster = errors.New("the Consul agent's cache is from before the cluster was rebuilt")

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

// noteCached remembers the outcome of a request to the agent.
func (c *Client) noteCached(request Request, leaf identity.Leaf, err error) {
	key := cacheKey{request.Spec.Service, request.Token}
	switch roots, _ := c.roots.get(); {
	case errors.Is(err, errOldCluster), err == nil && (roots == nil || rejects(roots, leaf)):
		c.cached.put(key, nil)
		c.health.cache.wake.Notify()
	case err == nil:
		c.cached.put(key, roots.Active())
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
func (c *Client) checkCache(ctx context.Context) error {
	for {
		roots, _ := c.roots.get()
		if roots == nil {
			return nil
		}
		key, found := c.cached.suspect(roots)
		if !found {
			return nil
		}
		leaf, err := c.issueFromAgent(ctx, Request{
			Spec: identity.Spec{Service: key.service}, Token: key.token,
			Unwanted: func(leaf identity.Leaf) bool { return rejects(roots, leaf) },
		})
		if err == nil && rejects(roots, leaf) {
			roots, err = c.ConfirmRoots(ctx) // ours may be the ones that lag
		}
		switch {
		case errors.Is(err, errOldCluster):
			return permanent(err)
		case Permanent(err), UnknownToken(err):
			c.cached.forget(key)
		case err != nil:
			return c.health.cache.unchanged()
		case !rejects(roots, leaf):
			c.cached.put(key, roots.Active())
		case !strings.EqualFold(leaf.Certificate().URIs[0].Host, roots.TrustDomain()):
			return permanent(errfix.With(errOldCluster, restartAgent))
		default:
			return permanent(errfix.With(fmt.Errorf("the Consul agent's cache is stale, as after a snapshot restore: "+
				"Consul's roots reject its certificate for service %q", key.service), restartAgent))
		}
	}
}

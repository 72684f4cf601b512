package consultest

import (
	"crypto"
	"crypto/x509"
	"errors"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const (
	// longestRefresh is how long a refresh lasts unless a request's wait ends it.
	longestRefresh = 10 * time.Minute
	// backgroundRetry is the pause after a failed background renewal.
	backgroundRetry = 100 * time.Millisecond
)

type cacheKey struct{ service, token string }

type signedLeaf struct {
	key        crypto.Signer
	chain      []*x509.Certificate
	index      uint64
	rootsIndex uint64
	signedAt   time.Time
}

// cacheEntry is guarded by the agent's mutex.
type cacheEntry struct {
	leaf *signedLeaf
	// err is the outcome of the last refresh.
	err error
	// refreshed is closed when the running refresh ends, and nil if there is none.
	refreshed chan struct{}
	// replaceAt is when a change of root makes the leaf due.
	replaceAt time.Time
	// watchedUntil is when the fetch of the last blocking query gives up.
	watchedUntil time.Time
	forgotten    bool
}

// ForgetLeaves empties the cache, as a restart of the agent does.
func (a *Agent) ForgetLeaves() {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, entry := range a.cache {
		entry.forgotten = true
	}
	clear(a.cache)
}

func (a *Agent) entryFor(service, token string) *cacheEntry {
	a.mu.Lock()
	defer a.mu.Unlock()
	key := cacheKey{service, token}
	if a.release.sharesLeaves {
		key.token = ""
	}
	if a.cache[key] == nil {
		a.cache[key] = new(cacheEntry)
	}
	return a.cache[key]
}

// refresh is one attempt to replace an entry's leaf. It signs with the token of
// the request that began it, and goes on if that request ends.
type refresh struct {
	entry          *cacheEntry
	service, token string
	lasts          time.Duration
	// revalidate replaces a leaf from an old root at once, and waits for nothing.
	revalidate bool
}

// startRefresh returns a channel that is closed when r, or the refresh that is
// already running, has ended. The caller holds a.mu.
func (a *Agent) startRefresh(r refresh) <-chan struct{} {
	if r.entry.refreshed != nil {
		return r.entry.refreshed
	}
	if !a.release.refreshEndsWithWait {
		r.lasts = longestRefresh
	}
	done := make(chan struct{})
	r.entry.refreshed = done
	go func() {
		defer close(done)
		due := a.awaitDue(r)
		a.mu.Lock()
		defer a.mu.Unlock()
		r.entry.refreshed, r.entry.err = nil, nil
		if a.t.Context().Err() != nil || r.entry.forgotten {
			return
		}
		if due {
			r.entry.err = a.replaceLeaf(r)
		}
		if a.release.renewsUnasked && r.entry.leaf != nil {
			go a.refreshAgain(r, r.entry.err != nil)
		}
	}()
	return done
}

func (a *Agent) refreshAgain(r refresh, failed bool) {
	if failed && !wait.Sleep(a.t.Context(), backgroundRetry) {
		return
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.startRefresh(r)
}

// awaitDue reports whether the leaf became due while the refresh lasted. It
// misses a restore, whose roots have a lower index, as the real cache does.
func (a *Agent) awaitDue(r refresh) bool {
	a.mu.Lock()
	leaf, replaceAt, drawDelay := r.entry.leaf, r.entry.replaceAt, a.rotationDelay
	a.mu.Unlock()
	if leaf == nil {
		return true
	}
	cert := leaf.chain[0]
	due := cert.NotBefore.Add(cert.NotAfter.Sub(cert.NotBefore) * 6 / 10)
	if !replaceAt.IsZero() && replaceAt.Before(due) {
		due = replaceAt
	}
	ends := time.After(r.lasts)
	for seen := leaf.rootsIndex; time.Now().Before(due); {
		state, changed := a.CA.watch()
		if r.revalidate {
			return state.rootsIndex > seen
		}
		if state.rootsIndex > seen {
			// Each refresh draws anew, and the next one inherits the last draw.
			seen, replaceAt = state.rootsIndex, time.Now().Add(drawDelay())
			a.mu.Lock()
			r.entry.replaceAt = replaceAt
			a.mu.Unlock()
			if replaceAt.Before(due) {
				due = replaceAt
			}
		}
		select {
		case <-a.t.Context().Done():
			return false
		case <-ends:
			return false
		case <-changed:
		case <-time.After(time.Until(due)):
		}
	}
	return true
}

// replaceLeaf has the servers sign. The caller holds a.mu.
func (a *Agent) replaceLeaf(r refresh) error {
	if a.faults.OldTrustDomain {
		return errors.New("SPIFFE ID in CSR from a different trust domain: old.consul, we are new.consul")
	}
	turn, err := a.admitSigning(r.token, r.service)
	if errors.Is(err, errRateLimit) && r.entry.leaf != nil {
		// The agent keeps the leaf that it has, and tries again later.
		r.entry.replaceAt = time.Now().Add(a.rotationDelay() + backgroundRetry)
		return nil
	}
	if err != nil {
		return err
	}
	leaf := &signedLeaf{key: a.CA.newKey(), rootsIndex: a.CA.Snapshot().rootsIndex, signedAt: turn}
	leaf.chain, leaf.index = a.CA.sign(leaf.key.Public(), identity.Spec{Service: r.service}, 0)
	r.entry.leaf, r.entry.replaceAt = leaf, time.Time{}
	return nil
}

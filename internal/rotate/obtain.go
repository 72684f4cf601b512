package rotate

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const (
	firstStartRetry   = 100 * time.Millisecond
	longestStartRetry = 2 * time.Second
)

// Issuer gets leaves for one task. Each call is one attempt, under a deadline.
type Issuer interface {
	// Mints reports whether each leaf is newly signed for a new key. If not, it
	// comes from the Consul agent's cache.
	Mints() bool
	// Want returns what the task's certificate must name.
	Want(ctx context.Context, trustDomain string) (identity.Spec, error)
	Issue(ctx context.Context, request Request) (identity.Leaf, error)
}

// Request asks for one leaf.
type Request struct {
	Spec identity.Spec
	// Unwanted tells a caching issuer to wait briefly for another leaf.
	Unwanted func(identity.Leaf) bool
	// Urgent means that a task's start is waiting.
	Urgent bool
}

// RefusedError is an Issuer's word that asking again will not help until
// someone acts.
type RefusedError struct {
	Err error
	// Patience is how long a start should keep asking all the same.
	Patience time.Duration
}

func (e *RefusedError) Error() string { return e.Err.Error() }

func (e *RefusedError) Unwrap() error { return e.Err }

var errNothingNewer = errors.New("no certificate newer than the current one was offered")

const staleAgentAdvice = "the Consul agent's cache is stale, as after a snapshot restore or a rebuilt cluster; restart the Consul agent on this node"

// First obtains a task's first set. It tries until ctx ends or the issuer
// refuses, passing each setback to report, and then returns the latest cause.
func (n *Node) First(ctx context.Context, issuer Issuer, report func(error)) (*identity.Bundle, error) {
	began := time.Now()
	var cause error
	for failures := 1; ; failures++ {
		bundle, err := n.obtain(ctx, issuer, nil, true)
		if err == nil {
			return bundle, nil
		}
		// An attempt that our own deadline cut short says less than the one before.
		if ctx.Err() == nil || cause == nil {
			cause = err
		}
		if refused, ok := errors.AsType[*RefusedError](err); ok && time.Since(began) >= refused.Patience {
			return nil, err
		}
		if ctx.Err() == nil {
			report(err)
		}
		if !wait.Sleep(ctx, wait.Backoff(failures, firstStartRetry, longestStartRetry)) {
			return nil, cause
		}
	}
}

// obtain makes one attempt at a set that may replace current, which may be nil.
func (n *Node) obtain(ctx context.Context, issuer Issuer, current *identity.Bundle, urgent bool) (*identity.Bundle, error) {
	roots, err := n.ca.Roots(ctx)
	if err != nil {
		return nil, err
	}
	want, err := issuer.Want(ctx, roots.TrustDomain())
	if err != nil {
		return nil, err
	}
	judge := func(leaf identity.Leaf, roots *identity.Roots, confirmed bool) (*identity.Bundle, identity.Verdict, error) {
		now := n.now()
		bundle, err := identity.Check(leaf, roots, want, now)
		if _, unchained := errors.AsType[*identity.ChainError](err); unchained && !confirmed {
			return nil, identity.Confirm, err
		}
		if err != nil {
			return nil, identity.Keep, err
		}
		return bundle, identity.Decide(current, bundle, identity.Evidence{RootsConfirmed: confirmed, JustSigned: issuer.Mints()}, now), nil
	}

	cachedRoots := roots
	leaf, err := issuer.Issue(ctx, Request{Spec: want, Urgent: urgent, Unwanted: func(leaf identity.Leaf) bool {
		bundle, verdict, _ := judge(leaf, cachedRoots, true)
		// A start does not wait for an agent to replace a leaf that will do.
		return verdict != identity.Replace && (bundle == nil || !urgent) || n.now().After(lifePoint(bundle, agentRenewsBy))
	}})
	if err != nil {
		return nil, err
	}

	bundle, verdict, err := judge(leaf, roots, false)
	if verdict == identity.Confirm {
		if roots, err = n.ca.ConfirmRoots(ctx); err != nil {
			return nil, err
		}
		bundle, verdict, err = judge(leaf, roots, true)
	}
	if _, unchained := errors.AsType[*identity.ChainError](err); unchained && !issuer.Mints() {
		return nil, fmt.Errorf("refused Consul's certificate: %w: %s", err, staleAgentAdvice)
	}
	switch {
	case err != nil:
		return nil, fmt.Errorf("refused Consul's certificate: %w", err)
	case verdict != identity.Replace:
		return nil, errNothingNewer
	}
	return bundle, nil
}

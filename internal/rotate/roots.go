package rotate

import (
	"context"
	"fmt"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// followRoots acts on roots that the watch reported, once a consistent read
// bears them out.
func (r *renewer) followRoots(ctx context.Context) error {
	current, reported := r.current(), r.node.reportedRoots()
	r.tried = reported
	if current == nil || reported == nil || reported == r.followed {
		return nil
	}
	// Roots that are like ours are news only if they undo a change that we await.
	if reported.Equal(current.Roots()) && (r.reissueAt.IsZero() || !current.FromActiveKey()) {
		return nil
	}
	roots, err := r.node.ca.ConfirmRoots(ctx)
	if err != nil {
		return fmt.Errorf("confirm a change of Consul's CA roots: %w", err)
	}

	now := r.node.now()
	bundle, err := identity.Assemble(current.Leaf(), roots)
	switch {
	case roots.Equal(current.Roots()):
		if current.FromActiveKey() {
			r.reissueAt = time.Time{}
		}
	case err != nil || identity.Decide(current, bundle, identity.Evidence{RootsConfirmed: true}, now) != identity.Replace:
		// Our leaf fails against these roots, so they can come only with a new one.
		r.reissueBy(wait.RandomDelay(r.node.window))
	default:
		if err := r.adopt(bundle); err != nil {
			return err
		}
		r.task.Logger.Info("CA roots changed", "roots", roots.Count())
		switch {
		case bundle.FromActiveKey():
			r.reissueAt = time.Time{}
		case acceptedEverywhere(roots, current.Roots(), now):
			r.reissueBy(wait.RandomDelay(r.node.window))
		default:
			// Peers get one window to learn the root before they meet it.
			r.learnedBy = time.Now().Add(r.node.window)
			r.reissueAt = r.learnedBy.Add(wait.RandomDelay(r.node.window))
		}
	}
	r.followed = reported
	return nil
}

// acceptedEverywhere reports whether peers that have not heard of the change from
// before accept a leaf under the active root. A root is cross-signed by the last
// one alone, so while a third is listed some peer may have loaded only that.
func acceptedEverywhere(roots, before *identity.Roots, now time.Time) bool {
	return before.Contains(roots.Active()) || roots.BridgedFrom(before, now) && roots.Count() <= 2
}

// reissueBy never postpones, so that a run of changes cannot starve renewal.
func (r *renewer) reissueBy(delay time.Duration) {
	if at := time.Now().Add(delay); r.reissueAt.IsZero() || at.Before(r.reissueAt) {
		r.reissueAt = at
	}
}

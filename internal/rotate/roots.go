package rotate

import (
	"context"
	"fmt"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
)

// followRoots acts on roots that the watch reported, once a consistent read
// confirms them.
func (r *renewer) followRoots(ctx context.Context) error {
	current := r.Record.Current()
	reported, _ := r.manager.reportedRoots()
	r.tried = reported
	if current == nil || reported == nil || reported == r.followed {
		return nil
	}
	// Ignore unchanged roots, unless a reissue is pending: the CA may have been rolled back.
	if reported.Equal(current.Roots()) && (r.schedule.reissueAt.IsZero() || !current.FromActiveKey()) {
		return nil
	}
	roots, err := r.issuer.ConfirmRoots(ctx)
	if err != nil {
		return fmt.Errorf("confirm a change of %s's CA roots: %w", r.issuer.Name(), err)
	}

	now := r.manager.now()
	bundle, err := identity.Assemble(current.Leaf(), roots)
	switch {
	case roots.Equal(current.Roots()):
		if current.FromActiveKey() {
			r.on(keyIsCurrent, facts{})
		}
	case err != nil || identity.Decide(current, bundle, identity.Evidence{RootsConfirmed: true}, now) != identity.Replace:
		// The leaf does not verify against these roots, so they must wait for a new one.
		r.on(keyChanged, facts{})
	default:
		if err := r.replace(bundle); err != nil {
			return err
		}
		r.Logger.Info("CA roots changed", "roots", roots.Count())
		r.on(changeOfRoots(current, bundle, now), facts{})
	}
	r.followed = reported
	return nil
}

// changeOfRoots classifies new roots beside an unchanged leaf. A root is
// cross-signed only by the one before it, so while a third is listed, some peer
// may have loaded only that third.
func changeOfRoots(before, after *identity.Bundle, now time.Time) event {
	switch old, roots := before.Roots(), after.Roots(); {
	case after.FromActiveKey():
		return keyIsCurrent
	case old.Contains(roots.Active()), roots.BridgedFrom(old, now) && roots.Count() <= 2:
		return keyChanged
	}
	return rootUnknownToPeers
}

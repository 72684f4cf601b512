package rotate

import (
	"context"
	"errors"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
)

// catchUpTimeout is short, since the start can go on with the set that it has.
const catchUpTimeout = 3 * time.Second

// CatchUp makes one attempt, before Prepare, to replace a stored set that is out
// of date. A program that keeps exiting may never live to see Run do so.
func (r *Rotator) CatchUp(ctx context.Context) {
	stored := r.current()
	if !r.isOutOfDate(stored) {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, catchUpTimeout)
	defer cancel()
	bundle, err := r.node.obtain(ctx, r.task.Issuer, stored, true)
	if err == nil {
		err = r.adopt(bundle)
	}
	if err != nil && !errors.Is(err, errNothingNewer) {
		r.task.Logger.Warn("starting with the stored certificate, which is due for renewal", "error", err)
	}
}

func (r *Rotator) isOutOfDate(bundle *identity.Bundle) bool {
	if !r.node.now().Before(renewalTime(bundle, r.task.Issuer.Mints(), r.Status().LastRenewal)) {
		return true
	}
	roots, age := r.node.reportedRootsAndAge()
	if roots == nil {
		return false
	}
	reopened, err := identity.Assemble(bundle.Leaf(), roots)
	if err != nil || reopened.ValidAt(r.node.now()) != nil {
		return true
	}
	// A leaf that still verifies waits its turn, so that peers can learn the new root.
	return age >= 2*r.node.window && (!roots.Equal(bundle.Roots()) || !reopened.FromActiveKey())
}

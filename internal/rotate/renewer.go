package rotate

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
)

// renewer decides which bundle is current. Only the goroutine in run touches it.
type renewer struct {
	*Rotator

	schedule schedule
	// followed are the reported roots that need no more work, and tried are those
	// that were last looked at.
	followed, tried *identity.Roots
	// retriedUnder are the last roots under which a leaf had to be signed again.
	retriedUnder *identity.Roots

	streak failureStreak
	warned int // how many of expiryWarnings have passed
}

func (r *renewer) run(ctx context.Context) {
	if current := r.Record.Current(); current != nil && !current.FromActiveKey() {
		r.on(keyChanged, facts{})
	}
	if r.Forbidden != nil {
		r.reportFailure(issuer.Refuse(r.Forbidden))
	}
	timer := time.NewTimer(0)
	defer timer.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-timer.C:
		case <-r.wake:
			failures := r.streak.failures
			if roots, _ := r.manager.reportedRoots(); roots != r.tried {
				failures = 0
			}
			r.on(woken, facts{failures: failures})
		case result := <-r.requests:
			result <- r.renewOnRequest(ctx)
		}
		if !time.Now().Before(r.schedule.notBefore) {
			r.step(ctx)
		}
		timer.Reset(r.plan())
	}
}

// on moves the schedule on, with the facts that every event needs.
func (r *renewer) on(e event, f facts) {
	f.now, f.window, f.random = time.Now(), r.manager.window, rand.Float64()
	r.schedule = r.schedule.next(e, f)
}

// step does the work that is due.
func (r *renewer) step(ctx context.Context) {
	err := r.followRoots(ctx)
	if r.Forbidden != nil {
		r.on(forbidden, facts{})
		r.warnOfExpiry()
		return
	}
	// Roots that cannot be confirmed must not hold up a leaf that is due.
	if r.untilDue() <= 0 {
		err = cmp.Or(r.renew(ctx), err)
	}
	if errors.Is(err, issuer.ErrNothingNewer) {
		var retryAfter time.Duration
		if retryAfter, err = r.issuer.RetryAfter(r.Record.Current(), r.manager.now(), r.schedule.lateBy(time.Now())); err == nil {
			r.on(nothingNewer, facts{retryAfter: retryAfter})
		}
	}
	switch {
	case ctx.Err() != nil:
	case err != nil:
		timeLeft := r.reportFailure(err)
		r.on(attemptFailed, facts{failures: r.streak.failures, timeLeft: timeLeft})
	case r.endStreak(&r.streak):
		r.warned = 0
		r.inform("Certificate renewal works again; the certificate is valid until " + timestamp(r.Record.Current().NotAfter()))
	}
}

// plan records when the next leaf will be asked for, and returns how long to sleep.
func (r *renewer) plan() time.Duration {
	held := time.Until(r.schedule.notBefore)
	if r.Forbidden != nil {
		return held
	}
	delay := max(r.untilDue(), held, 0)
	if next := r.manager.now().Add(delay); next.Sub(r.Record.Status().NextRenewal).Abs() > time.Second {
		r.Record.SetNextRenewal(next)
	}
	if r.streak.failures > 0 {
		return max(held, 0)
	}
	return delay
}

func (r *renewer) untilDue() time.Duration {
	current := r.Record.Current()
	if current == nil {
		return 0
	}
	renewAt := r.renewAt(current)
	return r.schedule.untilDue(time.Now(), renewAt.Sub(r.manager.now()), current.NotAfter().Sub(renewAt))
}

func (r *renewer) renew(ctx context.Context) error {
	previous := r.Record.Current()
	bundle, err := r.fetch(ctx, previous, false)
	if err == nil {
		err = r.replace(bundle)
	}
	if err != nil {
		return err
	}
	r.warnOfMissingNames(previous, bundle)
	if previous != nil && previous.Leaf().Fingerprint() == bundle.Leaf().Fingerprint() && !bundle.FromActiveKey() {
		r.on(onlyRootsRenewed, facts{})
		return issuer.ErrNothingNewer
	}
	r.on(renewed, facts{})
	if !bundle.FromActiveKey() {
		r.planReissue(previous, bundle)
	}
	r.Logger.Info("certificate renewed", "serial", bundle.Serial(), "expires", timestamp(bundle.NotAfter()))
	return nil
}

// planReissue follows up a new leaf that is from an earlier signing key, as one that
// was signed just before a rotation is. An issuer that signs on demand is asked only once
// more under the same roots, so that a CA which misreports its key is not asked for ever.
func (r *renewer) planReissue(previous, bundle *identity.Bundle) {
	switch {
	case previous == nil, !r.issuer.Capabilities().OnDemand:
		r.on(keyChanged, facts{})
	case !bundle.Roots().Equal(r.retriedUnder):
		r.retriedUnder = bundle.Roots()
		r.on(changeOfRoots(previous, bundle, r.manager.now()), facts{})
	}
}

func (r *renewer) renewOnRequest(ctx context.Context) error {
	if r.Forbidden != nil {
		return r.Forbidden
	}
	err := r.renew(ctx)
	if errors.Is(err, issuer.ErrNothingNewer) {
		return r.issuer.Explain(err, r.Record.Current())
	}
	return err
}

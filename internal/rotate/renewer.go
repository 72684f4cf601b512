package rotate

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const (
	firstRetry   = 500 * time.Millisecond
	longestRetry = time.Minute
	// renewalGap is the least time between two renewals that nobody asked for.
	renewalGap = time.Second

	// After a root change an agent replaces its leaves at random within 30 s.
	agentPatience = 40 * time.Second
	agentPoll     = 500 * time.Millisecond
)

// renewer decides which set is current. Only the goroutine in run touches it.
type renewer struct {
	*Rotator

	// followed are the reported roots that need no more work, and tried those
	// that were last looked at.
	followed, tried *identity.Roots
	// reissueAt is when a change of signing key makes a new leaf due.
	reissueAt time.Time
	// learnedBy is when peers will have loaded a root that they need for it.
	learnedBy time.Time
	// notBefore holds back the next attempt.
	notBefore time.Time

	trouble trouble
	warned  int // how many of expiryWarnings have passed
}

func (r *renewer) run(ctx context.Context) {
	if bundle := r.current(); bundle != nil && !bundle.FromActiveKey() {
		r.reissueAt = time.Now().Add(wait.RandomDelay(r.node.window))
	}
	if r.task.Forbidden != nil {
		r.failed(&RefusedError{Err: r.task.Forbidden})
	}
	timer := time.NewTimer(0)
	defer timer.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-timer.C:
		case <-r.wake:
			if r.trouble.failures == 0 || r.node.reportedRoots() != r.tried {
				r.notBefore = time.Time{}
			} else if soon := time.Now().Add(wait.RandomDelay(r.node.window)); soon.Before(r.notBefore) {
				r.notBefore = soon
			}
		case result := <-r.requests:
			result <- r.renewOnRequest(ctx)
		}
		if !time.Now().Before(r.notBefore) {
			r.step(ctx)
		}
		timer.Reset(r.plan())
	}
}

// step does the work that is due, and sets notBefore if some of it remains.
func (r *renewer) step(ctx context.Context) {
	err := r.followRoots(ctx)
	if r.task.Forbidden != nil {
		r.notBefore = time.Now().Add(longestRetry)
		r.warnOfExpiry()
		return
	}
	// Roots that cannot be confirmed must not hold up a leaf that is due.
	if r.untilDue() <= 0 {
		if renewal := r.renew(ctx); renewal != nil {
			err = renewal
		}
	}
	if errors.Is(err, errNothingNewer) {
		err = r.awaitAgent()
	}
	switch {
	case ctx.Err() != nil:
	case err != nil:
		r.failed(err)
	case r.resolve(&r.trouble):
		r.warned = 0
		r.inform("Certificate renewal works again; the certificate is valid until " + timestamp(r.current().NotAfter()))
	}
}

// plan records when the next leaf will be asked for, and returns how long to sleep.
func (r *renewer) plan() time.Duration {
	held := time.Until(r.notBefore)
	if r.task.Forbidden != nil {
		return held
	}
	wait := max(r.untilDue(), held, 0)
	if next := r.node.now().Add(wait); next.Sub(r.Status().NextRenewal).Abs() > time.Second {
		r.note(func(rec *state.Record) { rec.Status.NextRenewal = next })
	}
	if r.trouble.failures > 0 {
		return max(held, 0)
	}
	return wait
}

func (r *renewer) untilDue() time.Duration {
	bundle := r.current()
	if bundle == nil {
		return 0
	}
	due := renewalTime(bundle, r.task.Issuer.Mints(), r.Status().LastRenewal)
	wait := due.Sub(r.node.now())
	if learning := time.Until(r.learnedBy); learning > max(wait, 0) {
		// Peers may have a quarter of the margin, however many changes come.
		wait = min(learning, wait+bundle.NotAfter().Sub(due)/4)
	}
	if !r.reissueAt.IsZero() {
		wait = min(wait, time.Until(r.reissueAt))
	}
	return wait
}

func (r *renewer) renew(ctx context.Context) error {
	previous := r.current()
	bundle, err := r.node.obtain(ctx, r.task.Issuer, previous, false)
	if err != nil {
		return err
	}
	if err := r.adopt(bundle); err != nil {
		return err
	}
	if warning := NamesWarning(previous, bundle); warning != "" {
		r.warn(warning)
	}
	if previous != nil && previous.Leaf().Fingerprint() == bundle.Leaf().Fingerprint() && !bundle.FromActiveKey() {
		r.reissueBy(0) // only the roots were new
		return errNothingNewer
	}
	r.reissueAt, r.notBefore = time.Time{}, time.Now().Add(renewalGap)
	if !bundle.FromActiveKey() && !r.task.Issuer.Mints() {
		r.reissueBy(wait.RandomDelay(r.node.window))
	}
	r.task.Logger.Info("certificate renewed", "serial", bundle.Serial(), "expires", timestamp(bundle.NotAfter()))
	return nil
}

// awaitAgent handles an issuer that has nothing newer. That is no failure while
// an agent is within its own schedule.
func (r *renewer) awaitAgent() error {
	bundle := r.current()
	if r.task.Issuer.Mints() {
		return errNothingNewer
	}
	if !r.reissueAt.IsZero() && time.Until(r.reissueAt) <= 0 {
		if time.Since(r.reissueAt) > agentPatience {
			return fmt.Errorf("the certificate on offer is not from the CA's active key: %s", staleAgentAdvice)
		}
		r.notBefore = time.Now().Add(agentPoll + wait.RandomDelay(agentPoll))
		return nil
	}
	left := lifePoint(bundle, agentRenewsBy).Add(agentPatience).Sub(r.node.now())
	if left <= 0 {
		return errors.New("the Consul agent has not replaced a certificate that is overdue; check that it reaches its servers")
	}
	r.notBefore = time.Now().Add(max(min(lifetime(bundle)/20, left-agentPatience/2), renewalGap))
	if !r.reissueAt.IsZero() && r.reissueAt.Before(r.notBefore) {
		r.notBefore = r.reissueAt
	}
	return nil
}

func (r *renewer) renewOnRequest(ctx context.Context) error {
	if r.task.Forbidden != nil {
		return r.task.Forbidden
	}
	err := r.renew(ctx)
	if errors.Is(err, errNothingNewer) && !r.task.Issuer.Mints() {
		bundle := r.current()
		return fmt.Errorf(`the Consul agent has no newer certificate and cannot be made to sign one: it replaces this one between %s and %s, `+
			`or when it is restarted; issuer = "servers" renews on request`,
			timestamp(lifePoint(bundle, agentRenewsFrom)), timestamp(lifePoint(bundle, agentRenewsBy)))
	}
	return err
}

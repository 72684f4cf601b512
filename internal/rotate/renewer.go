package rotate

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/pace"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/record"
)

const (
	firstRetry   = 500 * time.Millisecond
	longestRetry = time.Minute
	// shortestGrace is how long renewal may fail before anyone is told: more
	// than a leader election takes.
	shortestGrace = 10 * time.Second
	// renewalGap is the least time between two renewals that nobody asked for.
	renewalGap = time.Second

	// After a root change an agent replaces its leaves at random within 30 s.
	agentPatience = 40 * time.Second
	agentPoll     = 500 * time.Millisecond
)

// expiryWarnings are the parts of a leaf's life at which a failing renewal is
// announced again.
var expiryWarnings = [...]float64{0.95, 0.99, 1}

// renewer decides which set is current. Only the goroutine in run touches it.
type renewer struct {
	*Rotator

	// followed are the reported roots that need no more work, and tried those
	// that were last looked at.
	followed, tried *identity.Roots
	// reissueAt is when a change of signing key makes a new leaf due.
	reissueAt time.Time
	// notBefore holds back the next attempt.
	notBefore time.Time

	trouble trouble
	warned  int // how many of expiryWarnings have passed
}

func (r *renewer) run(ctx context.Context) {
	if set := r.current(); set != nil && !set.FromActiveKey() {
		r.reissueAt = time.Now().Add(pace.Within(r.node.window))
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
			} else if soon := time.Now().Add(pace.Within(r.node.window)); soon.Before(r.notBefore) {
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
		r.note(func(rec *record.Record) { rec.Status.NextRenewal = next })
	}
	if r.trouble.failures > 0 {
		return max(held, 0)
	}
	return wait
}

func (r *renewer) untilDue() time.Duration {
	set := r.current()
	if set == nil {
		return 0
	}
	wait := renewalTime(set, r.task.Issuer.Mints(), r.Status().LastRenewal).Sub(r.node.now())
	if !r.reissueAt.IsZero() {
		wait = min(wait, time.Until(r.reissueAt))
	}
	return wait
}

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
	set, err := identity.Reopen(current.Leaf(), roots)
	switch {
	case roots.Equal(current.Roots()):
		if current.FromActiveKey() {
			r.reissueAt = time.Time{}
		}
	case err != nil || identity.Decide(current, set, identity.Evidence{RootsConfirmed: true}, now) != identity.Replace:
		// Our leaf fails against these roots, so they can come only with a new one.
		r.reissueBy(pace.Within(r.node.window))
	default:
		if err := r.adopt(set); err != nil {
			return err
		}
		r.task.Logger.Info("CA roots changed", "roots", len(roots.Certificates()))
		switch {
		case set.FromActiveKey():
			r.reissueAt = time.Time{}
		case roots.BridgedFrom(current.Roots(), now):
			r.reissueBy(pace.Within(r.node.window))
		default:
			// Peers get one window to learn the root before they meet it.
			r.reissueAt = time.Now().Add(r.node.window + pace.Within(r.node.window))
		}
	}
	r.followed = reported
	return nil
}

// reissueBy never postpones, so that a run of changes cannot starve renewal.
func (r *renewer) reissueBy(delay time.Duration) {
	if at := time.Now().Add(delay); r.reissueAt.IsZero() || at.Before(r.reissueAt) {
		r.reissueAt = at
	}
}

func (r *renewer) renew(ctx context.Context) error {
	previous := r.current()
	set, err := r.node.obtain(ctx, r.task.Issuer, previous, false)
	if err != nil {
		return err
	}
	if err := r.adopt(set); err != nil {
		return err
	}
	if previous != nil && previous.Leaf().Fingerprint() == set.Leaf().Fingerprint() && !set.FromActiveKey() {
		r.reissueBy(0) // only the roots were new
		return errNothingNewer
	}
	r.reissueAt, r.notBefore = time.Time{}, time.Now().Add(renewalGap)
	if !set.FromActiveKey() && !r.task.Issuer.Mints() {
		r.reissueBy(pace.Within(r.node.window))
	}
	r.task.Logger.Info("certificate renewed", "serial", set.Serial(), "expires", timestamp(set.NotAfter()))
	return nil
}

// awaitAgent handles an issuer that has nothing newer. That is no failure while
// an agent is within its own schedule.
func (r *renewer) awaitAgent() error {
	set := r.current()
	if r.task.Issuer.Mints() {
		return errNothingNewer
	}
	if !r.reissueAt.IsZero() && time.Until(r.reissueAt) <= 0 {
		if time.Since(r.reissueAt) > agentPatience {
			return fmt.Errorf("the certificate on offer is not from the CA's active key: %s", staleAgentAdvice)
		}
		r.notBefore = time.Now().Add(agentPoll + pace.Within(agentPoll))
		return nil
	}
	left := lifePoint(set, agentRenewsBy).Add(agentPatience).Sub(r.node.now())
	if left <= 0 {
		return errors.New("the Consul agent has not replaced a certificate that is overdue; check that it reaches its servers")
	}
	r.notBefore = time.Now().Add(max(min(lifetime(set)/20, left-agentPatience/2), renewalGap))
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
		set := r.current()
		return fmt.Errorf(`the Consul agent has no newer certificate and cannot be made to sign one: it replaces this one between %s and %s, `+
			`or when it is restarted; issuer = "servers" renews on request`,
			timestamp(lifePoint(set, agentRenewsFrom)), timestamp(lifePoint(set, agentRenewsBy)))
	}
	return err
}

// failed backs off, faster as expiry nears, and tells the user what is worth an event.
func (r *renewer) failed(cause error) {
	set := r.current()
	// A fleet's window is sized to Consul's signing limit, so refusals within
	// two of them are expected.
	grace, longest := max(shortestGrace, 2*r.node.window), longestRetry
	outlook := "The task keeps running."
	if set != nil {
		left := set.NotAfter().Sub(r.node.now())
		grace = min(grace, left/4)
		if left > 0 {
			longest = min(longest, max(left/10, firstRetry))
		}
		outlook = "The task keeps running; its certificate's expiry is " + timestamp(set.NotAfter()) + "."
	}
	if _, refused := errors.AsType[*RefusedError](cause); refused {
		grace = 0
	}

	if r.fail(&r.trouble, cause, grace, func(s *record.Status) { s.Renewals.Failed++ }) {
		r.warned = r.warningsPassed()
		r.warn(fmt.Sprintf("Certificate renewal is failing: %v. %s", cause, outlook))
	}
	r.warnOfExpiry()
	if r.task.Forbidden == nil {
		r.notBefore = time.Now().Add(pace.Backoff(r.trouble.failures, firstRetry, longest))
	}
}

func (r *renewer) warnOfExpiry() {
	passed := r.warningsPassed()
	if !r.trouble.announced || passed <= r.warned {
		return
	}
	r.warned = passed
	expiry := r.current().NotAfter()
	if passed == len(expiryWarnings) {
		r.warn(fmt.Sprintf("Certificate expired at %s; the task keeps running, but peers will refuse it: %v", timestamp(expiry), r.trouble.cause))
		return
	}
	r.warn(fmt.Sprintf("Certificate expires in %s and is not being renewed: %v", expiry.Sub(r.node.now()).Round(time.Second), r.trouble.cause))
}

func (r *renewer) warningsPassed() int {
	set, passed := r.current(), 0
	for _, part := range expiryWarnings {
		if set != nil && !r.node.now().Before(lifePoint(set, part)) {
			passed++
		}
	}
	return passed
}

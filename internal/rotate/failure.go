package rotate

import (
	"fmt"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
)

// minGracePeriod is how long renewal may fail before anyone is told. It is longer
// than a leader election.
const minGracePeriod = 10 * time.Second

// expiryWarnings are the fractions of a leaf's lifetime at which a failing renewal
// is announced again.
var expiryWarnings = [...]float64{0.95, 0.99, 1}

// failureStreak is a run of failures of one kind of attempt. However long it is,
// it causes two events: one when it is announced, and one when it ends.
type failureStreak struct {
	cause     error
	since     time.Time
	failures  int
	announced bool
}

// addFailure reports whether this is the failure to announce, which is the first
// after the streak has lasted for the grace period.
func (r *Rotator) addFailure(streak *failureStreak, attempt state.Attempt, cause error, grace time.Duration) (announce bool) {
	if streak.failures++; streak.failures == 1 {
		streak.since = time.Now()
	}
	announce = !streak.announced && time.Since(streak.since) >= grace
	streak.cause, streak.announced = cause, streak.announced || announce
	r.Record.AddFailure(attempt, cause, r.manager.now(), announce)
	if !announce {
		r.Logger.Debug("attempt failed", "failures", streak.failures, "error", cause)
	}
	return announce
}

// endStreak reports whether the streak had been announced.
func (r *Rotator) endStreak(streak *failureStreak) (announced bool) {
	if announced, *streak = streak.announced, (failureStreak{}); announced {
		r.Record.EndFailure()
	}
	return announced
}

// reportFailure records a failed renewal, and tells the user if it is worth an
// event. It returns the time until the leaf expires.
func (r *renewer) reportFailure(cause error) (timeLeft time.Duration) {
	// A fleet's window is sized to the CA's signing limit, so refusals within two
	// windows are expected.
	grace, outlook := max(minGracePeriod, 2*r.manager.window), "The task keeps running."
	if current := r.Record.Current(); current != nil {
		timeLeft = current.NotAfter().Sub(r.manager.now())
		grace, outlook = min(grace, timeLeft/4), "The task keeps running; its certificate's expiry is "+timestamp(current.NotAfter())+"."
	}
	if issuer.IsRefused(cause) {
		grace = 0
	}
	if r.addFailure(&r.streak, state.Renewing, cause, grace) {
		r.warned = r.warningsPassed()
		r.warn(fmt.Sprintf("Certificate renewal is failing: %v. %s", cause, outlook))
	}
	r.warnOfExpiry()
	return timeLeft
}

func (r *renewer) warnOfExpiry() {
	passed := r.warningsPassed()
	if !r.streak.announced || passed <= r.warned {
		return
	}
	r.warned = passed
	expiry := r.Record.Current().NotAfter()
	if passed == len(expiryWarnings) {
		r.warn(fmt.Sprintf("Certificate expired at %s; the task keeps running, but peers will refuse it: %v", timestamp(expiry), r.streak.cause))
		return
	}
	r.warn(fmt.Sprintf("Certificate expires in %s and is not being renewed: %v", expiry.Sub(r.manager.now()).Round(time.Second), r.streak.cause))
}

func (r *renewer) warningsPassed() (passed int) {
	for _, fraction := range expiryWarnings {
		if current := r.Record.Current(); current != nil && !r.manager.now().Before(current.LifePoint(fraction)) {
			passed++
		}
	}
	return passed
}

// warn tells both the job's owner and the operator.
func (r *Rotator) warn(message string) {
	r.Logger.Warn(message)
	r.Event(message)
}

func (r *Rotator) inform(message string) {
	r.Logger.Info(message)
	r.Event(message)
}

func timestamp(t time.Time) string { return t.UTC().Format(time.RFC3339) }

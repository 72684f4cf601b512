package rotate

import (
	"errors"
	"fmt"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// shortestGrace is how long renewal may fail before anyone is told: more than a
// leader election takes.
const shortestGrace = 10 * time.Second

// expiryWarnings are the parts of a leaf's life at which a failing renewal is
// announced again.
var expiryWarnings = [...]float64{0.95, 0.99, 1}

// failed backs off, faster as expiry nears, and tells the user what is worth an event.
func (r *renewer) failed(cause error) {
	bundle := r.current()
	// A fleet's window is sized to Consul's signing limit, so refusals within
	// two of them are expected.
	grace, longest := max(shortestGrace, 2*r.node.window), longestRetry
	outlook := "The task keeps running."
	if bundle != nil {
		left := bundle.NotAfter().Sub(r.node.now())
		grace = min(grace, left/4)
		if left > 0 {
			longest = min(longest, max(left/10, firstRetry))
		}
		outlook = "The task keeps running; its certificate's expiry is " + timestamp(bundle.NotAfter()) + "."
	}
	if _, refused := errors.AsType[*RefusedError](cause); refused {
		grace = 0
	}

	if r.fail(&r.trouble, cause, grace, func(s *state.Status) { s.Renewals.Failed++ }) {
		r.warned = r.warningsPassed()
		r.warn(fmt.Sprintf("Certificate renewal is failing: %v. %s", cause, outlook))
	}
	r.warnOfExpiry()
	if r.task.Forbidden == nil {
		r.notBefore = time.Now().Add(wait.Backoff(r.trouble.failures, firstRetry, longest))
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
	bundle, passed := r.current(), 0
	for _, part := range expiryWarnings {
		if bundle != nil && !r.node.now().Before(lifePoint(bundle, part)) {
			passed++
		}
	}
	return passed
}

package consulagent

import (
	"errors"
	"fmt"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const (
	// An agent replaces a leaf at a random point between these fractions of its
	// lifetime, and serves the same leaf until then.
	renewsFrom = 0.6
	renewsBy   = 0.9

	// GracePeriod covers the 30 s over which an agent replaces its leaves after a
	// change of root. PollInterval is how often it is asked meanwhile.
	GracePeriod  = 40 * time.Second
	PollInterval = 500 * time.Millisecond

	staleCache = "the Consul agent's cache is stale, as after a snapshot restore or a rebuilt cluster; " + consul.RestartAgent
)

// Schedule follows the agent's own schedule.
type Schedule struct{}

// RenewAt returns a time just after the agent may first have a new leaf.
func (Schedule) RenewAt(current *identity.Bundle, _ time.Time) time.Time {
	return current.LifePoint(renewsFrom + 0.05*current.Jitter())
}

// RetryAfter counts nothing as a failure while the agent is within its schedule.
func (Schedule) RetryAfter(current *identity.Bundle, now time.Time, lateBy time.Duration) (time.Duration, error) {
	left := current.LifePoint(renewsBy).Add(GracePeriod).Sub(now)
	switch {
	case lateBy > GracePeriod:
		return 0, errors.New("the certificate on offer is not from the CA's active key: " + staleCache)
	case lateBy >= 0:
		return PollInterval + wait.RandomDelay(PollInterval), nil
	case left <= 0:
		return 0, errors.New("the Consul agent has not replaced a certificate that is overdue; check that it reaches its servers")
	}
	return max(min(current.Lifetime()/20, left-GracePeriod/2), time.Second), nil
}

// Explain names the agent's cache as the likely cause.
func (Schedule) Explain(err error, current *identity.Bundle) error {
	switch {
	case errors.As(err, new(*identity.ChainError)):
		return fmt.Errorf("%w: %s", err, staleCache)
	case errors.Is(err, issuer.ErrNothingNewer) && current != nil:
		return errfix.Reword(err, fmt.Sprintf(`the Consul agent has no newer certificate and cannot be made to sign one: `+
			`it replaces this one between %s and %s, or when it is restarted; issuer = "servers" renews on request`,
			current.LifePoint(renewsFrom).UTC().Format(time.RFC3339), current.LifePoint(renewsBy).UTC().Format(time.RFC3339)))
	}
	return err
}

// IsStale reports whether the agent should be given a moment to replace a cached
// leaf. A start does not wait for the replacement of one that is still usable.
func IsStale(leaf identity.Leaf, roots *identity.Roots, request issuer.Request, now time.Time) bool {
	offered, err := identity.Check(leaf, roots, request.Spec, now)
	if err != nil || now.After(offered.LifePoint(renewsBy)) {
		return true
	}
	// This only decides whether to wait, so the roots can count as confirmed.
	return !request.Urgent && identity.Decide(request.Current, offered, identity.Evidence{RootsConfirmed: true}, now) != identity.Replace
}

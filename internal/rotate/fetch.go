package rotate

import (
	"context"
	"errors"
	"fmt"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
)

// fetch makes one attempt at a bundle that may replace current, which may be nil.
func (r *Rotator) fetch(ctx context.Context, current *identity.Bundle, urgent bool) (*identity.Bundle, error) {
	roots, err := r.issuer.Roots(ctx)
	if err != nil {
		return nil, err
	}
	request := issuer.Request{Current: current, Urgent: urgent}
	if request.Credential, err = r.Grant.Credential(r.Record.Tokens().Consul); err != nil {
		return nil, err
	}
	datacenter, err := r.issuer.Datacenter(ctx, request.Token)
	if err != nil {
		return nil, err
	}
	if request.Spec, err = r.Grant.Spec(datacenter, roots.TrustDomain()); err != nil {
		return nil, issuer.Refuse(err)
	}
	leaf, err := r.issuer.Issue(ctx, request)
	if err != nil {
		return nil, err
	}

	// The second pass, if one is needed, has confirmed roots.
	evidence := identity.Evidence{JustSigned: r.issuer.Capabilities().OnDemand}
	for ; ; evidence.RootsConfirmed = true {
		now := r.manager.now()
		bundle, err := identity.Check(leaf, roots, request.Spec, now)
		if err != nil && (evidence.RootsConfirmed || !errors.As(err, new(*identity.ChainError))) {
			return nil, fmt.Errorf("refused %s's certificate: %w", r.issuer.Name(), r.issuer.Explain(err, current))
		}
		if err == nil {
			switch identity.Decide(current, bundle, evidence, now) {
			case identity.Replace:
				return bundle, nil
			case identity.Keep:
				return nil, issuer.ErrNothingNewer
			}
		}
		if roots, err = r.issuer.ConfirmRoots(ctx); err != nil {
			return nil, err
		}
	}
}

// warnOfMissingNames is silent if previous, which may be nil, lacked them too.
func (r *Rotator) warnOfMissingNames(previous, bundle *identity.Bundle) {
	if missing := bundle.MissingNames(); len(missing) > 0 && (previous == nil || len(previous.MissingNames()) == 0) {
		r.warn(fmt.Sprintf("%s's CA refused the automatic DNS names %q, so the certificate lacks them; "+
			"allow them in the CA if clients verify this service by host name", r.issuer.Name(), missing))
	}
}

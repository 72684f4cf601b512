package consulserver

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/discover"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

// serverTimeout bounds the try at one server. It is longer than the 7 s for which a
// server waits for a leader.
const serverTimeout = 10 * time.Second

var errNoServerLeft = errors.New("every server has been tried")

func (s *signer) signNewKey(ctx context.Context, request issuer.Request) (identity.Leaf, error) {
	roots, err := s.Roots(ctx)
	if err != nil {
		return identity.Leaf{}, err
	}
	datacenter, err := s.Datacenter(ctx, request.Token)
	if err != nil {
		return identity.Leaf{}, err
	}
	csr := &signingRequest{Request: request, roots: roots, id: identity.ServiceID(roots.TrustDomain(), datacenter, request.Spec.Service)}
	// A request without a well-formed URI crashes some servers.
	if parsed, err := identity.ParseID(csr.id.URI()); err != nil || parsed != csr.id || csr.id.Service == "" {
		return identity.Leaf{}, issuer.Refuse(fmt.Errorf("%q is not a service's identity", csr.id))
	}
	leaf, err := s.signWithFallback(ctx, csr)
	if namesRefused(err) {
		return identity.Leaf{}, issuer.Refuse(errfix.With(fmt.Errorf("the CA refuses a name or an address: %w", err),
			"allow it in Consul's CA, or remove it from dns_names or ip_addresses"))
	}
	return leaf, consul.ExplainDenial(err, request)
}

// signWithFallback asks again with fewer optional names while the CA refuses.
func (s *signer) signWithFallback(ctx context.Context, csr *signingRequest) (identity.Leaf, error) {
	leaf, refusal := s.signAtAnyServer(ctx, csr)
	if !caFailed(refusal) {
		return leaf, refusal
	}
	fallback, err := leaf, refusal
	for _, want := range csr.Spec.Fallbacks() {
		reduced := &signingRequest{Request: csr.Request, id: csr.id, roots: csr.roots}
		reduced.Spec = want
		if fallback, err = s.signAtAnyServer(ctx, reduced); !caFailed(err) {
			break
		}
	}
	if err != nil || namesRefused(refusal) {
		return fallback, err
	}
	// The CA gave no reason, as over gRPC, and may only have been down for a
	// moment. That must not cost the task its names.
	if leaf, err = s.signAtAnyServer(ctx, csr); caFailed(err) {
		return fallback, nil
	}
	return leaf, err
}

// caFailed reports whether the request reached the CA, which did not sign it.
// The texts are those of Consul's Vault and AWS providers, and of its gRPC API.
func caFailed(err error) bool {
	return namesRefused(err) || err != nil &&
		(strings.Contains(err.Error(), "error issuing cert") || strings.Contains(err.Error(), "failed to sign leaf certificate"))
}

// namesRefused reports whether the CA is known to object to a name or address.
func namesRefused(err error) bool {
	return errors.Is(err, errNameConstraint) || err != nil && strings.Contains(err.Error(), "not allowed by this role")
}

// signAtAnyServer tries each known server once, then any that a fresh list adds.
func (s *signer) signAtAnyServer(ctx context.Context, csr *signingRequest) (leaf identity.Leaf, err error) {
	var tried []discover.Server
	var spent time.Duration // at servers, not in the queue
	for refreshed := false; spent < consul.RequestTimeout; {
		if !s.servers.hasBeyond(tried) {
			if refreshed {
				break
			}
			refreshed = true
			if err := s.discover(ctx, csr.Token); err != nil && len(tried) == 0 {
				return identity.Leaf{}, err
			}
			continue
		}
		var address string
		err = s.Sign(ctx, csr.Urgent, func(ctx context.Context) (err error) {
			// Chosen only now, since the list may have changed in the queue.
			if address = s.servers.take(tried); address == "" {
				return errNoServerLeft
			}
			defer func(began time.Time) { spent += time.Since(began) }(time.Now())
			leaf, err = s.signAt(ctx, address, csr)
			s.Count(ctx, "sign", err)
			return err
		})
		switch {
		case err == nil, !consul.IsTransient(err), caFailed(err), ctx.Err() != nil:
			return leaf, err // the leader decided, so another server would say the same
		case address != "":
			s.servers.drop(address)
			tried = append(tried, discover.Server{Address: address, Err: err})
		}
	}
	return identity.Leaf{}, discover.Failures(tried)
}

func (s *signer) signAt(ctx context.Context, address string, csr *signingRequest) (identity.Leaf, error) {
	if err := csr.prepare(); err != nil {
		return identity.Leaf{}, issuer.Refuse(err)
	}
	ctx, cancel := context.WithTimeout(ctx, serverTimeout)
	defer cancel()
	tlsConfig, err := s.finder().TLSConfig(csr.id.Datacenter)
	if err != nil {
		return identity.Leaf{}, err
	}
	send := s.signOverRPC
	if s.Settings.Transport == config.TransportGRPC {
		send = s.signOverGRPC
	}
	chainPEM, err := send(ctx, address, tlsConfig, csr)
	if err != nil {
		return identity.Leaf{}, err
	}
	leaf, err := csr.check(chainPEM)
	if err != nil && !errors.Is(err, errNameConstraint) {
		err = fmt.Errorf("the server did not sign what was asked for: %w", err)
	}
	return leaf, err
}

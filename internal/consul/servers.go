package consul

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/discover"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

// serverTimeout bounds the try at one server. It outlasts the 7 s for which a
// server waits for a leader.
const serverTimeout = 10 * time.Second

var errNoServerLeft = errors.New("every server has been tried")

func (c *Client) issueFromServers(ctx context.Context, request Request) (identity.Leaf, error) {
	roots, err := c.Roots(ctx)
	if err != nil {
		return identity.Leaf{}, err
	}
	datacenter, err := c.Datacenter(ctx, request.Token)
	if err != nil {
		return identity.Leaf{}, err
	}
	s := &signing{Request: request, roots: roots, id: identity.ServiceID(roots.TrustDomain(), datacenter, request.Spec.Service)}
	// A request without a well-formed URI crashes some servers.
	if parsed, err := identity.ParseID(s.id.URI()); err != nil || parsed != s.id || s.id.Service == "" {
		return identity.Leaf{}, permanent(fmt.Errorf("%q is not a service's identity", s.id))
	}
	leaf, err := c.signWithFallback(ctx, s)
	if namesRefused(err) {
		return identity.Leaf{}, permanent(errfix.With(fmt.Errorf("the CA refuses a name or an address: %w", err),
			"allow it in Consul's CA, or remove it from dns_names or ip_addresses"))
	}
	return leaf, explainDenial(err, request)
}

// signWithFallback asks again with fewer optional names while the CA refuses.
func (c *Client) signWithFallback(ctx context.Context, s *signing) (identity.Leaf, error) {
	leaf, refusal := c.signAtAnyServer(ctx, s)
	if !caFailed(refusal) {
		return leaf, refusal
	}
	fallback, err := leaf, refusal
	for _, want := range s.Spec.Fallbacks() {
		reduced := &signing{Request: s.Request, id: s.id, roots: s.roots}
		reduced.Spec = want
		if fallback, err = c.signAtAnyServer(ctx, reduced); !caFailed(err) {
			break
		}
	}
	if err != nil || namesRefused(refusal) {
		return fallback, err
	}
	// The CA gave no reason, as over gRPC, and may only have been down for a
	// moment. That must not cost the task its names.
	if leaf, err = c.signAtAnyServer(ctx, s); caFailed(err) {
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
func (c *Client) signAtAnyServer(ctx context.Context, s *signing) (leaf identity.Leaf, err error) {
	var tried []discover.Server
	var spent time.Duration // at servers, not in the queue
	for refreshed := false; spent < requestTimeout; {
		if !c.servers.hasBeyond(tried) {
			if refreshed {
				break
			}
			refreshed = true
			if err := c.discover(ctx, s.Token); err != nil && len(tried) == 0 {
				return identity.Leaf{}, err
			}
			continue
		}
		var address string
		err = c.sign(ctx, s.Urgent, func(ctx context.Context) (err error) {
			// Chosen only now, since the list may have changed in the queue.
			if address = c.servers.take(tried); address == "" {
				return errNoServerLeft
			}
			defer func(began time.Time) { spent += time.Since(began) }(time.Now())
			leaf, err = c.signAt(ctx, address, s)
			c.count(ctx, "sign", err)
			return err
		})
		switch {
		case err == nil, kindOf(err) != kindPassing, caFailed(err), ctx.Err() != nil:
			return leaf, err // the leader decided, so another server would say the same
		case address != "":
			c.servers.drop(address)
			tried = append(tried, discover.Server{Address: address, Err: err})
		}
	}
	return identity.Leaf{}, discover.Failures(tried)
}

func (c *Client) signAt(ctx context.Context, address string, s *signing) (identity.Leaf, error) {
	if err := s.prepare(); err != nil {
		return identity.Leaf{}, permanent(err)
	}
	ctx, cancel := context.WithTimeout(ctx, serverTimeout)
	defer cancel()
	tlsConfig, err := c.finder().TLSConfig(s.id.Datacenter)
	if err != nil {
		return identity.Leaf{}, err
	}
	send := c.signOverRPC
	if c.options.Settings.Transport == config.TransportGRPC {
		send = c.signOverGRPC
	}
	chainPEM, err := send(ctx, address, tlsConfig, s)
	if err != nil {
		return identity.Leaf{}, err
	}
	leaf, err := s.check(chainPEM)
	if err != nil && !errors.Is(err, errNameConstraint) {
		err = fmt.Errorf("the server did not sign what was asked for: %w", err)
	}
	return leaf, err
}

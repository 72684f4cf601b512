package consul

import (
	"context"
	"crypto"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"net/url"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/discover"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
)

// serverTimeout bounds the try at one server. It outlasts the 7 s for which a
// server waits for a leader.
const serverTimeout = 10 * time.Second

var errNoServerLeft = errors.New("every server has been tried")

// signing is one request for a signature, and what its answer must match.
type signing struct {
	Request
	id    identity.ID
	roots *identity.Roots
	key   crypto.Signer
	csr   string
}

func (c *Client) issueFromServers(ctx context.Context, request Request) (identity.Leaf, error) {
	roots, err := c.Roots(ctx)
	if err != nil {
		return identity.Leaf{}, err
	}
	datacenter, err := c.Datacenter(ctx, request.Token)
	if err != nil {
		return identity.Leaf{}, err
	}
	s := &signing{Request: request, roots: roots, id: identity.ServiceID(roots.TrustDomain(), datacenter, request.Want.Service)}
	// A request without a well-formed URI crashes some servers.
	if parsed, err := identity.ParseID(s.id.URI()); err != nil || parsed != s.id || s.id.Service == "" {
		return identity.Leaf{}, permanent(fmt.Errorf("%q is not a service's identity", s.id))
	}
	leaf, err := c.signAtAnyServer(ctx, s)
	return leaf, explainDenial(err, request)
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
		case err == nil, kindOf(err) != kindPassing, ctx.Err() != nil:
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
	if err != nil {
		return identity.Leaf{}, fmt.Errorf("the server did not sign what was asked for: %w", err)
	}
	return leaf, nil
}

// prepare makes a new key and the request to sign it, once. It waits for the
// signing's turn, so that a long queue costs no work.
func (s *signing) prepare() (err error) {
	if s.csr != "" {
		return nil
	}
	if s.key, err = s.Want.KeyType.Generate(); err != nil {
		return err
	}
	template := &x509.CertificateRequest{URIs: []*url.URL{s.id.URI()}, DNSNames: s.Want.DNSNames}
	for _, address := range s.Want.IPAddresses {
		template.IPAddresses = append(template.IPAddresses, address.AsSlice())
	}
	der, err := x509.CreateCertificateRequest(rand.Reader, template, s.key)
	if err != nil {
		return fmt.Errorf("make the signing request: %w", err)
	}
	s.csr = string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: der}))
	return nil
}

// check holds the answer against the request. Dates and chain are left to the
// caller, whose roots may be newer by now.
func (s *signing) check(chainPEM string) (identity.Leaf, error) {
	chain, err := identity.ParseCertificates([]byte(chainPEM))
	if err != nil {
		return identity.Leaf{}, err
	}
	leaf := identity.Leaf{Key: s.key, Chain: chain}
	set, err := identity.Reopen(leaf, s.roots)
	switch {
	case err != nil:
		return identity.Leaf{}, err
	case set.ID() != s.id:
		return identity.Leaf{}, fmt.Errorf("the certificate names %q, not %q", set.ID(), s.id)
	case chain[0].IsCA:
		return identity.Leaf{}, errors.New("the certificate is that of a CA")
	}
	return leaf, set.Names(s.Want)
}

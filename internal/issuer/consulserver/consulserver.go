// Package consulserver is the issuer that makes each key itself, and has
// Consul's servers sign it over their RPC or gRPC port.
package consulserver

import (
	"context"
	"fmt"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/discover"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
)

// backdating is how long before its signing a Consul leaf becomes valid.
const backdating = time.Minute

type signer struct {
	*consul.Client
	Schedule

	servers     serverList
	discoveries consul.Flights[string, struct{}]
}

// New returns the servers issuer, which is also an issuer.ServerDialer.
func New(options issuer.Options) issuer.Issuer {
	s := &signer{Client: consul.New(options)}
	s.servers.check = s.AddCheck(&consul.Check{Name: "the search for Consul's servers", Run: s.checkServers, Required: true})
	if err := discover.ClearTextRisk(s.Settings); err != nil {
		s.Logger.Warn(err.Error())
	}
	return s
}

func (*signer) Capabilities() issuer.Capabilities {
	return issuer.Capabilities{Names: true, OnDemand: true}
}

func (s *signer) Issue(ctx context.Context, request issuer.Request) (identity.Leaf, error) {
	if err := consul.CheckCredential(request.Credential); err != nil {
		return identity.Leaf{}, err
	}
	leaf, err := s.signNewKey(ctx, request)
	s.RecheckTokenAfter(err)
	if err != nil {
		err = fmt.Errorf("have Consul's servers sign a certificate for service %q: %w", request.Spec.Service, err)
	}
	return leaf, err
}

// Schedule renews each leaf at about half of its lifetime.
type Schedule struct{}

// RenewAt counts from the signing, by whichever clock is later. Otherwise a short
// leaf, or any leaf on a node whose clock is ahead, would be due on arrival.
func (Schedule) RenewAt(current *identity.Bundle, obtained time.Time) time.Time {
	signed := current.Certificate().NotBefore.Add(min(backdating, current.Lifetime()))
	if obtained.After(signed) && obtained.Before(current.NotAfter()) {
		signed = obtained
	}
	return signed.Add(time.Duration((0.45 + 0.1*current.Jitter()) * float64(current.NotAfter().Sub(signed))))
}

// RetryAfter fails, since a leaf that was just signed should always be newer.
func (Schedule) RetryAfter(*identity.Bundle, time.Time, time.Duration) (time.Duration, error) {
	return 0, issuer.ErrNothingNewer
}

// Explain has nothing to add.
func (Schedule) Explain(err error, _ *identity.Bundle) error { return err }

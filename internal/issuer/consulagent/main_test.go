package consulagent

import (
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer/issuertest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestMain(m *testing.M) { issuertest.Main(m) }

// running is an issuer whose Watch lasts as long as the test.
type running struct {
	*agent
	reports issuertest.Reports
}

func run(t *testing.T, options issuer.Options) running {
	c := newAgent(options)
	return running{c, issuertest.Watch(t, c)}
}

func newAgent(options issuer.Options) *agent { return New(options).(*agent) }

// kind sorts a failure by what can be done about it.
type kind string

const (
	kindTransient    kind = ""
	kindPermanent    kind = "permanent"
	kindUnknownToken kind = "unknown token"
	kindRateLimited  kind = "rate limited"
)

func kindOf(err error) kind {
	switch {
	case consul.IsRateLimited(err):
		return kindRateLimited
	case consul.IsUnknownToken(err):
		return kindUnknownToken
	case issuer.IsRefused(err):
		return kindPermanent
	}
	return kindTransient
}

// is returns a test for staleness that only the given leaf meets.
func is(old identity.Leaf) func(identity.Leaf) bool {
	return func(leaf identity.Leaf) bool { return leaf.Fingerprint() == old.Fingerprint() }
}

func mustFetch(t *testing.T, c *agent, a *consultest.Agent, request issuer.Request, isStale func(identity.Leaf) bool) *identity.Bundle {
	t.Helper()
	leaf, err := c.fetch(t.Context(), request, isStale)
	testkit.Must(t, err)
	bundle, err := identity.Check(leaf, a.CA.Roots(), request.Spec, time.Now())
	testkit.Must(t, err)
	return bundle
}

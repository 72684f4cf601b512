package consulserver

import (
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer/issuertest"
)

func TestMain(m *testing.M) { issuertest.Main(m) }

// running is an issuer whose Watch lasts as long as the test.
type running struct {
	*signer
	reports issuertest.Reports
}

func run(t *testing.T, options issuer.Options) running {
	c := newSigner(options)
	return running{c, issuertest.Watch(t, c)}
}

func newSigner(options issuer.Options) *signer { return New(options).(*signer) }

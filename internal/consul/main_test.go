package consul

import (
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer/issuertest"
)

func TestMain(m *testing.M) { issuertest.Main(m) }

// running is a client whose Watch lasts as long as the test.
type running struct {
	*Client
	reports issuertest.Reports
}

func run(t *testing.T, options issuer.Options) running {
	c := New(options)
	return running{c, issuertest.Watch(t, c)}
}

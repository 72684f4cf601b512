package issuer_test

import (
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer/consulagent"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer/consulserver"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer/issuertest"
)

func TestMain(m *testing.M) { issuertest.Main(m) }

// running is an issuer whose Watch lasts as long as the test.
type running struct {
	issuer.Issuer
	reports issuertest.Reports
}

func run(t *testing.T, options issuer.Options) running {
	c := New(options)
	return running{c, issuertest.Watch(t, c)}
}

func New(options issuer.Options) issuer.Issuer {
	if options.Issuer == config.IssuerServers {
		return consulserver.New(options)
	}
	return consulagent.New(options)
}

package deliver

import (
	"context"
	"crypto/x509"
	"fmt"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/handshake"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
)

// Check is a program's reload_check.
type Check struct {
	// Timeout is how long the program may take to serve a published bundle.
	Timeout time.Duration
	// Served returns the leaf that the program serves to a caller with this bundle.
	Served func(context.Context, *identity.Bundle) (*x509.Certificate, error)
	// StartedAt is set for a program that starts and stops apart from the bundle's own
	// task. It returns the zero time while that is not running.
	StartedAt func(context.Context) time.Time
}

// NewCheck returns nil without a block. netns is empty for the host's network.
func NewCheck(block *config.ReloadCheck, netns string) *Check {
	if block == nil {
		return nil
	}
	return &Check{Timeout: block.Timeout, Served: func(ctx context.Context, bundle *identity.Bundle) (*x509.Certificate, error) {
		// The handshake is finished, as the task itself, since programs log one that is not.
		request := handshake.Request{NetNS: netns, Address: block.Address, Certificate: bundle.TLS()}
		if names := bundle.Certificate().DNSNames; len(names) > 0 {
			request.ServerName = names[0] // some programs choose a certificate by it
		}
		result := handshake.Do(ctx, request)
		if len(result.Chain) == 0 {
			return nil, fmt.Errorf("no TLS handshake at %s: %w", block.Address, result.Err)
		}
		return result.Chain[0], nil
	}}
}

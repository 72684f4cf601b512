// Package issuer defines how the driver gets certificates. Each implementation
// is a package beneath this one. Code outside those asks what an issuer can do,
// never which one it is.
package issuer

import (
	"context"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/discover"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
)

// Issuer is a node's source of roots and leaves. It is safe for concurrent use.
// Checking a leaf and retrying are left to the caller.
type Issuer interface {
	Schedule
	// Name is what messages call it, such as "Consul".
	Name() string
	Capabilities() Capabilities

	// Watch reports the roots and the health, first and at each change, until ctx
	// ends. The other methods work without it.
	Watch(ctx context.Context, onRoots func(*identity.Roots), onHealth func(Health))
	// Roots may answer from a cache.
	Roots(ctx context.Context) (*identity.Roots, error)
	// ConfirmRoots answers from a consistent read that began after the call.
	ConfirmRoots(ctx context.Context) (*identity.Roots, error)

	// Datacenter returns the datacenter for a service's DNS names. It may be empty
	// without Capabilities.Names.
	Datacenter(ctx context.Context, token string) (string, error)
	// Issue makes one attempt to get a leaf, with a timeout of its own.
	Issue(ctx context.Context, request Request) (identity.Leaf, error)
}

// Schedule is what an issuer knows about when it has new leaves. It does no I/O.
type Schedule interface {
	// RenewAt returns when to ask for the leaf after current.
	RenewAt(current *identity.Bundle, obtained time.Time) time.Time
	// RetryAfter is called when Issue offered nothing newer than current. It
	// returns when to ask again, or an error if there should be a new leaf by now.
	// lateBy is negative unless a change of signing key has made a new leaf due.
	RetryAfter(current *identity.Bundle, now time.Time, lateBy time.Duration) (time.Duration, error)
	// Explain adds the issuer's advice to the reason that its leaf was not taken.
	Explain(err error, current *identity.Bundle) error
}

// ServerDialer is an Issuer that connects to servers itself.
type ServerDialer interface {
	// Servers returns the addresses in use, sorted, or none while no server answers.
	Servers() []string
	// ProbeServers finds the servers and tries each one.
	ProbeServers(ctx context.Context) ([]discover.Server, error)
}

// Capabilities says what an issuer can do beyond naming a service.
type Capabilities struct {
	// Names means that it signs the DNS names, addresses and key type requested.
	Names bool
	// OnDemand means that each request gets a new key and leaf, never a cached one.
	OnDemand bool
}

// Options configure an issuer. Creating one contacts nothing and reads no file.
type Options struct {
	config.Plugin

	// Logger and OnRequest may be nil.
	Logger hclog.Logger
	// OnRequest is called, from any goroutine, after each request that was not
	// cancelled. The operation becomes a metric's label.
	OnRequest func(operation string, err error)
}

// Credential is the token for a request.
type Credential struct {
	// Token is sent as it is, and must not be empty.
	Token string
	// PluginToken says that Token is the plugin's, and not the task's.
	PluginToken bool
}

// Request asks for one leaf.
type Request struct {
	Credential

	Spec identity.Spec
	// Current is the bundle to be replaced, if there is one.
	Current *identity.Bundle
	// Urgent means that a task's start is waiting. It goes ahead of renewals.
	Urgent bool
}

// Health says whether a certificate could be issued now.
type Health struct {
	// Unavailable is why no task could get one, and Impaired why some could not.
	Unavailable, Impaired error
	// TrustDomain is the last one seen, if any.
	TrustDomain string
}

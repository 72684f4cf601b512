// Package issuertest helps to test issuers against the fake Consul.
package issuertest

import (
	"context"
	"flag"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const (
	// Secret is the token of every request.
	Secret = "7d1c3a52-secret-token"
	// ServerName is the name in the certificate of Consul's servers.
	ServerName = "server.dc1.consul"

	timeout = time.Minute
)

// Main runs more tests at once than there are cores, since most wait for timers.
func Main(m *testing.M) {
	if err := flag.Set("test.parallel", "16"); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

// OptionsFor returns the options of an issuer beside the agent.
func OptionsFor(a *consultest.Agent) issuer.Options { return optionsAt("http://" + a.Addr) }

// OptionsForHandler is OptionsFor with an agent that the test plays itself.
func OptionsForHandler(t *testing.T, agent http.HandlerFunc) issuer.Options {
	server := httptest.NewServer(agent)
	t.Cleanup(server.Close)
	return optionsAt(server.URL)
}

func optionsAt(address string) (options issuer.Options) {
	options.Consul.Address, options.Consul.Domain, options.Consul.Transport = address, "consul", config.TransportRPC
	return options
}

// Start returns the request of a task that is starting.
func Start(service string) issuer.Request {
	return issuer.Request{Spec: identity.Spec{Service: service}, Credential: issuer.Credential{Token: Secret}, Urgent: true}
}

// MustIssue returns a bundle that passes the driver's checks.
func MustIssue(t *testing.T, c issuer.Issuer, a *consultest.Agent, request issuer.Request) *identity.Bundle {
	t.Helper()
	leaf, err := c.Issue(t.Context(), request)
	testkit.Must(t, err)
	bundle, err := identity.Check(leaf, a.CA.Roots(), request.Spec, time.Now())
	testkit.Must(t, err)
	return bundle
}

// WantError checks that err holds each part, and no secret.
func WantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	if err == nil {
		t.Fatalf("no error, want one with %q", parts)
	}
	for _, part := range parts {
		if !strings.Contains(err.Error(), part) {
			t.Errorf("error %q lacks %q", err, part)
		}
	}
	if strings.Contains(err.Error(), Secret) || strings.Contains(err.Error(), "PRIVATE KEY") {
		t.Errorf("error %q holds a secret", err)
	}
}

// WantFix checks the fix that err carries as a field.
func WantFix(t *testing.T, err error, part string) {
	t.Helper()
	WantError(t, err)
	if problem, fix := errfix.Split(err); !strings.Contains(fix, part) {
		t.Errorf("%q has the fix %q, want one with %q", problem, fix, part)
	}
}

// Health is an issuer's health as text.
type Health struct {
	Ready                                           bool
	Reason, Fix, Impaired, ImpairedFix, TrustDomain string
}

// Healthy reports whether every task could get a certificate.
func Healthy(health Health) bool { return health.Ready && health.Impaired == "" }

// Impaired reports whether only some could.
func Impaired(health Health) bool { return health.Impaired != "" }

// Unready reports whether none could.
func Unready(health Health) bool { return !health.Ready }

// Watcher is an issuer, or the client that it is built on.
type Watcher interface {
	Watch(context.Context, func(*identity.Roots), func(issuer.Health))
}

// Reports receives what a watch reports.
type Reports struct {
	Roots  chan *identity.Roots
	Health chan Health
}

// Watch runs c's watch until the test ends.
func Watch(t *testing.T, c Watcher) Reports {
	r := Reports{Roots: make(chan *identity.Roots, 100), Health: make(chan Health, 100)}
	Background(t, func(ctx context.Context) {
		c.Watch(ctx, func(roots *identity.Roots) { r.Roots <- roots }, func(reported issuer.Health) {
			health := Health{Ready: reported.Unavailable == nil, TrustDomain: reported.TrustDomain}
			health.Reason, health.Fix = errfix.Texts(reported.Unavailable)
			health.Impaired, health.ImpairedFix = errfix.Texts(reported.Impaired)
			r.Health <- health
		})
	})
	return r
}

// WaitFor returns the first report of health that is as wanted.
func (r Reports) WaitFor(t *testing.T, wanted func(Health) bool) Health {
	t.Helper()
	for {
		if health := Next(t, r.Health); wanted(health) {
			return health
		}
	}
}

// WaitUnhealthy waits for a reason that holds part.
func (r Reports) WaitUnhealthy(t *testing.T, part string) {
	t.Helper()
	r.WaitFor(t, func(health Health) bool { return !health.Ready && strings.Contains(health.Reason, part) })
}

// WaitReady waits until a task could get a certificate.
func (r Reports) WaitReady(t *testing.T) {
	t.Helper()
	r.WaitFor(t, func(health Health) bool { return health.Ready })
}

// Background runs work until the test ends.
func Background(t *testing.T, work func(context.Context)) {
	var done sync.WaitGroup
	done.Go(func() { work(t.Context()) })
	t.Cleanup(done.Wait)
}

// Next returns the next value, or fails the test after a minute.
func Next[T any](t *testing.T, values <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-values:
	case <-time.After(timeout):
		t.Fatalf("no %T within %s", value, timeout)
	}
	return value
}

// Eventually waits up to a minute for done.
func Eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	if !wait.Poll(timeout, done) {
		t.Fatalf("gave up waiting for %s", what)
	}
}

// OnEachRelease runs a test with a new agent of each release.
func OnEachRelease(t *testing.T, test func(*testing.T, *consultest.Agent)) {
	t.Parallel()
	consultest.OnEachRelease(t, test)
}

package consul

import (
	"context"
	"flag"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

const (
	secret   = "7d1c3a52-secret-token"
	patience = time.Minute
)

// Most of these tests wait for timers, so more can run at once than there are cores.
func TestMain(m *testing.M) {
	if err := flag.Set("test.parallel", "16"); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

func agentOptions(a *consultest.Agent) Options {
	return Options{
		Issuer:   config.IssuerAgent,
		Settings: config.Consul{Endpoint: config.Endpoint{Address: "http://" + a.Addr}, Domain: "consul", Transport: config.TransportRPC},
	}
}

func start(service string) Request {
	return Request{Spec: identity.Spec{Service: service}, Token: secret, Urgent: true}
}

// mustIssue returns a set that passes the driver's checks.
func mustIssue(t *testing.T, c *Client, a *consultest.Agent, request Request) *identity.Bundle {
	t.Helper()
	leaf, err := c.Issue(t.Context(), request)
	if err != nil {
		t.Fatal(err)
	}
	bundle, err := identity.Check(leaf, a.CA.Roots(), request.Spec, time.Now())
	if err != nil {
		t.Fatal(err)
	}
	return bundle
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	if err == nil {
		t.Fatalf("no error, want one with %q", parts)
	}
	for _, part := range parts {
		if !strings.Contains(err.Error(), part) {
			t.Errorf("error %q lacks %q", err, part)
		}
	}
	if strings.Contains(err.Error(), secret) || strings.Contains(err.Error(), "PRIVATE KEY") {
		t.Errorf("error %q holds a secret", err)
	}
}

// running is a client whose Run lasts as long as the test.
type running struct {
	*Client
	roots  chan *identity.Roots
	health chan Health
}

func run(t *testing.T, options Options) running {
	r := running{roots: make(chan *identity.Roots, 100), health: make(chan Health, 100)}
	options.OnRoots = func(roots *identity.Roots) { r.roots <- roots }
	options.OnHealth = func(health Health) { r.health <- health }
	r.Client = New(options)
	background(t, r.Run)
	return r
}

func background(t *testing.T, work func(context.Context)) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		work(t.Context())
	}()
	t.Cleanup(func() { <-done })
}

func next[T any](t *testing.T, values <-chan T) T {
	t.Helper()
	select {
	case value := <-values:
		return value
	case <-time.After(patience):
		t.Fatalf("no %T within %s", *new(T), patience)
		panic("unreachable")
	}
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// onEachRelease runs a test with a new agent of each release.
func onEachRelease(t *testing.T, test func(*testing.T, *consultest.Agent)) {
	t.Parallel()
	consultest.OnEachRelease(t, test)
}

// waitUnhealthy returns the first reason that holds part.
func (r running) waitUnhealthy(t *testing.T, part string) string {
	t.Helper()
	for {
		if health := next(t, r.health); !health.Ready && strings.Contains(health.Reason, part) {
			return health.Reason
		}
	}
}

// waitFor returns the first verdict that is as wanted.
func (r running) waitFor(t *testing.T, wanted func(Health) bool) Health {
	t.Helper()
	for {
		if health := next(t, r.health); wanted(health) {
			return health
		}
	}
}

func flawless(health Health) bool { return health.Ready && health.Impaired == "" }

func impaired(health Health) bool { return health.Impaired != "" }

func unready(health Health) bool { return !health.Ready }

// wantFix holds part against the fix that err carries as a field.
func wantFix(t *testing.T, err error, part string) {
	t.Helper()
	wantError(t, err)
	if problem, fix := errfix.Split(err); !strings.Contains(fix, part) {
		t.Errorf("%q has the fix %q, want one with %q", problem, fix, part)
	}
}

func (r running) waitReady(t *testing.T) {
	t.Helper()
	eventually(t, "a ready verdict", func() bool { return next(t, r.health).Ready })
}

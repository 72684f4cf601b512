package consul

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consulapi"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
)

func TestStartDoesNotWaitForAnOldWatch(t *testing.T) {
	onEachRelease(t, func(t *testing.T, a *consultest.Agent) {
		a.SetFaults(consultest.Faults{HangAfterWatch: true})
		watching := start("web")
		watching.Unwanted = func(identity.Leaf) bool { return true }
		before := mustIssue(t, New(agentOptions(a)), a, watching)

		after := mustIssue(t, New(agentOptions(a)), a, start("web"))
		if after.Fingerprint() != before.Fingerprint() {
			t.Error("the restarted plugin did not get the cached leaf")
		}
		for _, request := range a.Requests("leaf") {
			if !request.Query.Has("index") || !request.Query.Has("wait") {
				t.Errorf("a request had the query %v, want an index and a wait", request.Query)
			}
		}
	})
}

func TestUnwantedLeafIsAskedForAgainAtItsIndex(t *testing.T) {
	onEachRelease(t, func(t *testing.T, a *consultest.Agent) {
		c, request := New(agentOptions(a)), start("web")
		old := mustIssue(t, c, a, request)
		a.SetFaults(consultest.Faults{NoLeader: true})
		a.CA.Rotate(true)
		if mustIssue(t, c, a, request).FromActiveKey() {
			t.Fatal("the cache renewed a leaf without a leader")
		}
		request.Unwanted = func(leaf identity.Leaf) bool { return leaf.Fingerprint() == old.Leaf().Fingerprint() }
		_, err := c.Issue(t.Context(), request)
		wantError(t, err, "No cluster leader")

		a.SetFaults(consultest.Faults{})
		if !mustIssue(t, c, a, request).FromActiveKey() {
			t.Error("the unwanted leaf came back")
		}
	})
}

func TestAgentFailuresNameTheirCause(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		faults  consultest.Faults
		service string
		token   string
		want    string
		kind    kind
	}{
		"cut short":     {faults: consultest.Faults{LeafReply: consultest.CutShort}, want: "cut short"},
		"oversized":     {faults: consultest.Faults{LeafReply: consultest.Oversized}, want: "limit of 1 MiB"},
		"not JSON":      {faults: consultest.Faults{LeafReply: consultest.NotJSON}, want: "not JSON"},
		"no leader":     {faults: consultest.Faults{NoLeader: true}, want: "No cluster leader"},
		"no CA":         {faults: consultest.Faults{EmptyRoots: true}, want: "CA is not set up"},
		"429":           {faults: consultest.Faults{TooManyRequests: true}, want: "http_max_conns_per_client", kind: kindRateLimited},
		"Connect off":   {faults: consultest.Faults{ConnectOff: true}, want: "connect { enabled = true }", kind: kindPermanent},
		"denied":        {service: "db", want: `service "db" { policy = "write" }`, kind: kindPermanent},
		"anonymous":     {token: consulapi.Anonymous, want: "the task has no Consul token", kind: kindPermanent},
		"unknown token": {token: secret + "-deleted", want: "ACL not found", kind: kindUnknownToken},
		"two lines":     {token: secret + "\nmore", want: "line break", kind: kindPermanent},
	} {
		t.Run(name, func(t *testing.T) {
			onEachRelease(t, func(t *testing.T, a *consultest.Agent) {
				a.Grant(secret, "web")
				a.SetFaults(tc.faults)
				request := start("web")
				if tc.service != "" {
					request.Spec.Service = tc.service
				}
				if tc.token != "" {
					request.Token = tc.token
				}
				_, err := New(agentOptions(a)).Issue(t.Context(), request)
				wantError(t, err, tc.want)
				if kindOf(err) != tc.kind {
					t.Errorf("%q is of kind %d, want %d", err, kindOf(err), tc.kind)
				}
			})
		})
	}
}

func TestRepliesOfAnotherShapeAreRefused(t *testing.T) {
	t.Parallel()
	for body, want := range map[string]string{
		`[]`:                "not as Consul sends it",
		`{"CertPEM": 7}`:    "not as Consul sends it",
		`null`:              "no PEM certificate",
		`{"CertPEM": "---`:  "cut short",
		`{"CertPEM": "no"}`: "no PEM certificate",
	} {
		c := clientOf(t, func(w http.ResponseWriter, r *http.Request) {
			if r.Method == http.MethodPost {
				fmt.Fprint(w, `[{"Segment": "web", "Allow": true}]`)
			} else {
				fmt.Fprint(w, body)
			}
		})
		_, err := c.Issue(t.Context(), start("web"))
		wantError(t, err, want)
	}
}

func clientOf(t *testing.T, agent http.HandlerFunc) *Client {
	server := httptest.NewServer(agent)
	t.Cleanup(server.Close)
	return New(Options{Settings: config.Consul{Endpoint: config.Endpoint{Address: server.URL}}})
}

func TestEmptyTokenIsNeverSent(t *testing.T) {
	t.Parallel()
	a := consultest.NewAgent(t)
	options, request := agentOptions(a), start("web")
	options.Settings.Token, request.Token = secret, ""
	_, err := New(options).Issue(t.Context(), request)
	wantError(t, err, "no Consul token")
	if sent := a.Requests(""); len(sent) > 0 {
		t.Errorf("sent %v", sent)
	}
}

func TestCallersShareARequestOnlyWithTheSameServiceAndToken(t *testing.T) {
	onEachRelease(t, func(t *testing.T, a *consultest.Agent) {
		a.SetFaults(consultest.Faults{LeafDelay: 2 * time.Second})
		c := New(agentOptions(a))
		var wg sync.WaitGroup
		for i := range 60 {
			request := Request{Spec: identity.Spec{Service: "web"}, Token: secret}
			switch i % 3 {
			case 1:
				request.Token = "another"
			case 2:
				request.Spec.Service = "db"
			}
			wg.Go(func() {
				if _, err := c.Issue(t.Context(), request); err != nil {
					t.Error(err)
				}
			})
		}
		wg.Wait()
		if got := len(a.Requests("leaf")); got != 3 {
			t.Errorf("60 callers of 3 kinds made %d requests", got)
		}
	})
}

func TestStartIsServedWhileEverySlotIsHung(t *testing.T) {
	onEachRelease(t, func(t *testing.T, a *consultest.Agent) {
		a.SetFaults(consultest.Faults{LeafDelay: time.Hour})
		c := New(agentOptions(a))
		for i := range signSlots {
			background(t, func(ctx context.Context) { _, _ = c.Issue(ctx, start(fmt.Sprint("web", i))) })
		}
		eventually(t, "the requests to hang", func() bool { return len(a.Requests("leaf")) == signSlots })
		a.SetFaults(consultest.Faults{})
		eventually(t, "the hung requests to be too old to join", func() bool {
			c.leaves.mu.Lock()
			defer c.leaves.mu.Unlock()
			return time.Since(c.leaves.open[leafQuery{"web0", secret, firstIndex, true}].sent) > urgentShareWindow
		})

		ctx, cancel := context.WithTimeout(t.Context(), requestTimeout/2)
		defer cancel()
		if _, err := c.Issue(ctx, start("web0")); err != nil {
			t.Errorf("a start waited for the hung requests: %v", err)
		}
	})
}

func TestManyStartsStayWithinTheConnectionLimit(t *testing.T) {
	t.Parallel()
	for _, issuer := range []config.Issuer{config.IssuerAgent, config.IssuerServers} {
		t.Run(string(issuer), func(t *testing.T) {
			t.Parallel()
			a := consultest.NewAgent(t)
			a.AddServer(consultest.ServerOptions{})
			a.SetFaults(consultest.Faults{LeafDelay: 10 * time.Millisecond})
			options := agentOptions(a)
			options.Issuer = issuer
			c := run(t, options)
			var wg sync.WaitGroup
			for i := range 250 {
				wg.Go(func() {
					if _, err := c.ConfirmRoots(t.Context()); err != nil {
						t.Error(err)
					}
					if _, err := c.Issue(t.Context(), start(fmt.Sprint("service", i))); err != nil {
						t.Error(err)
					}
				})
			}
			wg.Wait()
			if peak := a.PeakConnections(); peak > consulapi.MaxConnections || peak < 2 {
				t.Errorf("at most %d connections were open, want 2 to %d", peak, consulapi.MaxConnections)
			}
		})
	}
}

func TestRotationTakesNoLongerForManyServices(t *testing.T) {
	const (
		services = 150
		// spread stands for the agent's 30 s.
		spread = 5 * time.Second
		// Were each renewal to hold its slot while it waits, one round would take this.
		oneHeldRound = services * replacementWait / (signSlots - startSlots)
	)
	onEachRelease(t, func(t *testing.T, a *consultest.Agent) {
		var draws atomic.Int64
		a.SetRotationDelay(func() time.Duration { return spread - time.Duration(draws.Add(1)%10)*spread/10 })
		c, requests := New(agentOptions(a)), make([]Request, services)
		for i := range requests {
			requests[i] = start(fmt.Sprint("web", i))
			old := mustIssue(t, c, a, requests[i]).Leaf().Fingerprint()
			requests[i].Urgent, requests[i].Unwanted = false, func(leaf identity.Leaf) bool { return leaf.Fingerprint() == old }
		}

		a.CA.Rotate(true)
		ctx, cancel := context.WithTimeout(t.Context(), oneHeldRound/2)
		defer cancel()
		began := time.Now()
		var late atomic.Int64
		var wg sync.WaitGroup
		for _, request := range requests {
			wg.Go(func() {
				for {
					if leaf, err := c.Issue(ctx, request); err != nil {
						late.Add(1)
						return
					} else if !request.Unwanted(leaf) {
						return
					}
				}
			})
		}
		wg.Wait()
		t.Logf("%d services took %s", services, time.Since(began))
		if late.Load() > 0 || draws.Load() != services {
			t.Errorf("%d of %d services got no new leaf, and the agent drew %d delays", late.Load(), services, draws.Load())
		}
		// Consul 1.7 would hold a connection for each request that was left with it.
		if peak := a.PeakConnections(); peak > services/3 {
			t.Errorf("the agent held %d connections at once", peak)
		}
	})
}

package consulagent

import (
	"context"
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consulapi"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer/issuertest"
)

func TestStartDoesNotWaitForAnOldWatch(t *testing.T) {
	issuertest.OnEachRelease(t, func(t *testing.T, a *consultest.Agent) {
		a.SetFaults(consultest.Faults{HangAfterWatch: true})
		before := mustFetch(t, newAgent(issuertest.OptionsFor(a)), a, issuertest.Start("web"), func(identity.Leaf) bool { return true })

		after := issuertest.MustIssue(t, newAgent(issuertest.OptionsFor(a)), a, issuertest.Start("web"))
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

func TestStaleLeafIsAskedForAgainAtItsIndex(t *testing.T) {
	issuertest.OnEachRelease(t, func(t *testing.T, a *consultest.Agent) {
		c, request := newAgent(issuertest.OptionsFor(a)), issuertest.Start("web")
		old := issuertest.MustIssue(t, c, a, request)
		a.SetFaults(consultest.Faults{NoLeader: true})
		a.CA.Rotate(true)
		if issuertest.MustIssue(t, c, a, request).FromActiveKey() {
			t.Fatal("the cache renewed a leaf without a leader")
		}
		_, err := c.fetch(t.Context(), request, is(old.Leaf()))
		issuertest.WantError(t, err, "No cluster leader")

		a.SetFaults(consultest.Faults{})
		if !mustFetch(t, c, a, request, is(old.Leaf())).FromActiveKey() {
			t.Error("the stale leaf came back")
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
		"unknown token": {token: issuertest.Secret + "-deleted", want: "ACL not found", kind: kindUnknownToken},
		"two lines":     {token: issuertest.Secret + "\nmore", want: "line break", kind: kindPermanent},
	} {
		t.Run(name, func(t *testing.T) {
			issuertest.OnEachRelease(t, func(t *testing.T, a *consultest.Agent) {
				a.Grant(issuertest.Secret, "web")
				a.SetFaults(tc.faults)
				request := issuertest.Start("web")
				if tc.service != "" {
					request.Spec.Service = tc.service
				}
				if tc.token != "" {
					request.Token = tc.token
				}
				_, err := newAgent(issuertest.OptionsFor(a)).Issue(t.Context(), request)
				issuertest.WantError(t, err, tc.want)
				if kindOf(err) != tc.kind {
					t.Errorf("%q is of kind %q, want %q", err, kindOf(err), tc.kind)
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
		c := newAgent(issuertest.OptionsForHandler(t, func(w http.ResponseWriter, r *http.Request) {
			if r.Method == http.MethodPost {
				fmt.Fprint(w, `[{"Segment": "web", "Allow": true}]`)
			} else {
				fmt.Fprint(w, body)
			}
		}))
		_, err := c.Issue(t.Context(), issuertest.Start("web"))
		issuertest.WantError(t, err, want)
	}
}

func TestEmptyTokenIsNeverSent(t *testing.T) {
	t.Parallel()
	a := consultest.NewAgent(t)
	options, request := issuertest.OptionsFor(a), issuertest.Start("web")
	options.Consul.Token, request.Token = issuertest.Secret, ""
	_, err := newAgent(options).Issue(t.Context(), request)
	issuertest.WantError(t, err, "no Consul token")
	if sent := a.Requests(""); len(sent) > 0 {
		t.Errorf("sent %v", sent)
	}
}

func TestCallersShareARequestOnlyWithTheSameServiceAndToken(t *testing.T) {
	issuertest.OnEachRelease(t, func(t *testing.T, a *consultest.Agent) {
		a.SetFaults(consultest.Faults{LeafDelay: 2 * time.Second})
		c := newAgent(issuertest.OptionsFor(a))
		var wg sync.WaitGroup
		for i := range 60 {
			request := issuertest.Start("web")
			request.Urgent = false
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
	issuertest.OnEachRelease(t, func(t *testing.T, a *consultest.Agent) {
		a.SetFaults(consultest.Faults{LeafDelay: time.Hour})
		c := newAgent(issuertest.OptionsFor(a))
		for i := range consul.SignSlots {
			issuertest.Background(t, func(ctx context.Context) { _, _ = c.Issue(ctx, issuertest.Start(fmt.Sprint("web", i))) })
		}
		issuertest.Eventually(t, "the requests to hang", func() bool { return len(a.Requests("leaf")) == consul.SignSlots })
		a.SetFaults(consultest.Faults{})
		sent := time.Now()
		issuertest.Eventually(t, "the hung requests to be too old to join", func() bool { return time.Since(sent) > urgentShareWindow })

		ctx, cancel := context.WithTimeout(t.Context(), consul.RequestTimeout/2)
		defer cancel()
		if _, err := c.Issue(ctx, issuertest.Start("web0")); err != nil {
			t.Errorf("a start waited for the hung requests: %v", err)
		}
	})
}

func TestRotationTakesNoLongerForManyServices(t *testing.T) {
	const (
		services = 150
		// spread stands for the agent's 30 s.
		spread = 5 * time.Second
		// Were each renewal to hold its slot while it waits, one round would take this.
		oneHeldRound = services * replacementWait / (consul.SignSlots - consul.StartSlots)
	)
	issuertest.OnEachRelease(t, func(t *testing.T, a *consultest.Agent) {
		var draws atomic.Int64
		a.SetRotationDelay(func() time.Duration { return spread - time.Duration(draws.Add(1)%10)*spread/10 })
		c, requests := newAgent(issuertest.OptionsFor(a)), make([]issuer.Request, services)
		for i := range requests {
			requests[i] = issuertest.Start(fmt.Sprint("web", i))
			requests[i].Current = issuertest.MustIssue(t, c, a, requests[i])
			requests[i].Urgent = false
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
					if leaf, err := c.fetch(ctx, request, is(request.Current.Leaf())); err != nil {
						late.Add(1)
						return
					} else if !is(request.Current.Leaf())(leaf) {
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

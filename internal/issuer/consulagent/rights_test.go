package consulagent

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consulapi"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer/issuertest"
)

func TestCachedLeafGoesOnlyToATokenWithTheRight(t *testing.T) {
	issuertest.OnEachRelease(t, func(t *testing.T, a *consultest.Agent) {
		c := newAgent(issuertest.OptionsFor(a))
		for _, token := range []string{issuertest.Secret, "deleted", "stripped"} {
			a.Grant(token, "db")
			request := issuertest.Start("db")
			request.Token = token
			issuertest.MustIssue(t, c, a, request)
		}
		a.Grant("web's", "web")
		a.Grant("stripped")
		a.Revoke("deleted")

		fetched := len(a.Requests("leaf"))
		for token, want := range map[string]kind{
			consulapi.Anonymous: kindPermanent,
			"web's":             kindPermanent,
			"stripped":          kindPermanent,
			"deleted":           kindUnknownToken,
			"made up":           kindUnknownToken,
		} {
			for _, urgent := range []bool{true, false} {
				request := issuertest.Start("db")
				request.Token, request.Urgent = token, urgent
				if leaf, err := c.Issue(t.Context(), request); leaf.Key != nil || kindOf(err) != want {
					t.Errorf("token %q (start: %t) got a key: %t, and the error %v", token, urgent, leaf.Key != nil, err)
				}
			}
		}
		if more := len(a.Requests("leaf")) - fetched; more > 0 {
			t.Errorf("%d leaves were asked for with tokens that lack the right", more)
		}
	})
}

func TestCallerWithoutTheRightCannotJoinARequest(t *testing.T) {
	issuertest.OnEachRelease(t, func(t *testing.T, a *consultest.Agent) {
		a.Grant(issuertest.Secret, "db")
		a.SetFaults(consultest.Faults{LeafDelay: firstWait / 4})
		c, renewal := newAgent(issuertest.OptionsFor(a)), issuertest.Start("db")
		renewal.Urgent = false
		var wg sync.WaitGroup
		defer wg.Wait()
		wg.Go(func() { _, _ = c.Issue(t.Context(), renewal) })
		issuertest.Eventually(t, "the first request", func() bool { return len(a.Requests("leaf")) == 1 })

		a.Revoke(issuertest.Secret)
		if _, err := c.Issue(t.Context(), renewal); !consul.IsUnknownToken(err) {
			t.Errorf("a token that was deleted meanwhile got the error %v", err)
		}
	})
}

func TestCheckAddsOneRequestToAStart(t *testing.T) {
	for name, acls := range map[string]bool{"ACLs on": true, "ACLs off": false} {
		t.Run(name, func(t *testing.T) {
			issuertest.OnEachRelease(t, func(t *testing.T, a *consultest.Agent) {
				if acls {
					a.Grant(issuertest.Secret, "web")
				}
				c := newAgent(issuertest.OptionsFor(a))
				if err := c.checkACLs(t.Context()); err != nil { // as Run does at once
					t.Fatal(err)
				}
				before := len(a.Requests(""))
				issuertest.MustIssue(t, c, a, issuertest.Start("web"))
				if sent := a.Requests("")[before:]; len(sent) != 2 || sent[0].Token != issuertest.Secret {
					t.Errorf("the start sent %+v, want the check and the request for the leaf", sent)
				}
			})
		})
	}
}

// An agent that cannot reach its servers denies, which must not fail a job for good.
func TestDenialDuringAnOutageIsRetried(t *testing.T) {
	issuertest.OnEachRelease(t, func(t *testing.T, a *consultest.Agent) {
		a.Grant(issuertest.Secret, "web")
		c := newAgent(issuertest.OptionsFor(a))
		issuertest.MustIssue(t, c, a, issuertest.Start("web"))
		a.SetFaults(consultest.Faults{NoServers: true})
		_, err := c.Issue(t.Context(), issuertest.Start("web"))
		issuertest.WantError(t, err, "No known Consul servers")
		if kindOf(err) != kindTransient {
			t.Errorf("%q is of kind %q", err, kindOf(err))
		}
	})
}

func TestAgentWithoutACLsIsRefusedIfItsServersHaveThem(t *testing.T) {
	issuertest.OnEachRelease(t, func(t *testing.T, a *consultest.Agent) {
		a.Grant(issuertest.Secret, "db")
		issuertest.MustIssue(t, newAgent(issuertest.OptionsFor(a)), a, issuertest.Start("db"))
		a.SetFaults(consultest.Faults{AgentWithoutACLs: true})

		c, tokenless := run(t, issuertest.OptionsFor(a)), issuertest.Start("db")
		tokenless.Token = consulapi.Anonymous
		_, err := c.Issue(t.Context(), tokenless)
		issuertest.WantError(t, err, "acl { enabled = true }")
		c.reports.WaitUnhealthy(t, "acl { enabled = true }")

		a.SetFaults(consultest.Faults{})
		c.reports.WaitReady(t)
		issuertest.MustIssue(t, c, a, issuertest.Start("db"))
	})
}

func TestWithoutACLsACachedLeafIsServedThroughAnOutage(t *testing.T) {
	issuertest.OnEachRelease(t, func(t *testing.T, a *consultest.Agent) {
		c := newAgent(issuertest.OptionsFor(a))
		issuertest.MustIssue(t, c, a, issuertest.Start("web"))
		a.SetFaults(consultest.Faults{NoServers: true})
		issuertest.MustIssue(t, c, a, issuertest.Start("web"))

		// This one has never seen that the servers have no ACLs.
		_, err := newAgent(issuertest.OptionsFor(a)).Issue(t.Context(), issuertest.Start("web"))
		issuertest.WantError(t, err, "No known Consul servers")
	})
}

func TestNoLeafIsTakenUnlessTheCheckSaysYes(t *testing.T) {
	t.Parallel()
	for _, reply := range []struct {
		status int
		body   string
	}{
		{http.StatusOK, ``},
		{http.StatusOK, `null`},
		{http.StatusOK, `[]`},
		{http.StatusOK, `{"Allow": true}`},
		{http.StatusOK, `[{"Segment": "web"}]`},
		{http.StatusOK, `[{"Segment": "db", "Allow": true}]`},
		{http.StatusUnauthorized, "Authorization Required"},
		{http.StatusForbidden, "Endpoint is blocked by agent configuration"},
		{http.StatusNotFound, ""},
		{http.StatusInternalServerError, "ACL support disabled"},
	} {
		c := newAgent(issuertest.OptionsForHandler(t, func(w http.ResponseWriter, r *http.Request) {
			switch {
			case r.Method == http.MethodPost:
				w.WriteHeader(reply.status)
				fmt.Fprint(w, reply.body)
			case strings.Contains(r.URL.Path, "/leaf/"):
				t.Errorf("a leaf was asked for after the reply %+v", reply)
			default:
				writeEmptyReply(w)
			}
		}))
		_, err := c.Issue(t.Context(), issuertest.Start("web"))
		issuertest.WantError(t, err)
	}
}

func writeEmptyReply(w http.ResponseWriter) {
	w.Header().Set("X-Consul-Index", "1")
	w.Header().Set("X-Consul-LastContact", "0")
	fmt.Fprint(w, "null")
}

// From Consul 1.16 a caller may be given the refusal of another caller's token.
func TestRefusalOfAnotherCallersTokenFailsNoTask(t *testing.T) {
	t.Parallel()
	a := consultest.NewAgent(t)
	a.Grant(issuertest.Secret, "web")
	a.Grant("deleted", "web")
	draws := make(chan struct{}, 100)
	a.SetRotationDelay(func() time.Duration {
		if draws <- struct{}{}; len(draws) == 1 {
			return replacementWait / 2
		}
		return 0
	})
	c, request := newAgent(issuertest.OptionsFor(a)), issuertest.Start("web")
	old := issuertest.MustIssue(t, c, a, request).Leaf()
	a.CA.Rotate(true)

	other := request
	other.Token, other.Urgent = "deleted", false
	issuertest.Background(t, func(ctx context.Context) { _, _ = c.fetch(ctx, other, is(old)) })
	issuertest.Eventually(t, "a refresh with the other token", func() bool { return len(draws) > 0 })
	a.Revoke("deleted")
	if !mustFetch(t, c, a, request, is(old)).FromActiveKey() {
		t.Error("the leaf was not replaced")
	}
}

package consul

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consulapi"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
)

func TestCachedLeafGoesOnlyToATokenWithTheRight(t *testing.T) {
	onEachRelease(t, func(t *testing.T, a *consultest.Agent) {
		c := New(agentOptions(a))
		for _, token := range []string{secret, "deleted", "stripped"} {
			a.Grant(token, "db")
			request := start("db")
			request.Token = token
			mustIssue(t, c, a, request)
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
				request := start("db")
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
	onEachRelease(t, func(t *testing.T, a *consultest.Agent) {
		a.Grant(secret, "db")
		a.SetFaults(consultest.Faults{LeafDelay: firstWait / 4})
		c, renewal := New(agentOptions(a)), start("db")
		renewal.Urgent = false
		var wg sync.WaitGroup
		defer wg.Wait()
		wg.Go(func() { _, _ = c.Issue(t.Context(), renewal) })
		eventually(t, "the first request", func() bool { return len(a.Requests("leaf")) == 1 })

		a.Revoke(secret)
		if _, err := c.Issue(t.Context(), renewal); !UnknownToken(err) {
			t.Errorf("a token that was deleted meanwhile got the error %v", err)
		}
	})
}

func TestCheckAddsOneRequestToAStart(t *testing.T) {
	for name, acls := range map[string]bool{"ACLs on": true, "ACLs off": false} {
		t.Run(name, func(t *testing.T) {
			onEachRelease(t, func(t *testing.T, a *consultest.Agent) {
				if acls {
					a.Grant(secret, "web")
				}
				c := New(agentOptions(a))
				if err := c.checkACLs(t.Context()); err != nil { // as Run does at once
					t.Fatal(err)
				}
				before := len(a.Requests(""))
				mustIssue(t, c, a, start("web"))
				if sent := a.Requests("")[before:]; len(sent) != 2 || sent[0].Token != secret {
					t.Errorf("the start sent %+v, want the check and the request for the leaf", sent)
				}
			})
		})
	}
}

// An agent that cannot reach its servers denies, which must not fail a job for good.
func TestDenialDuringAnOutageIsRetried(t *testing.T) {
	onEachRelease(t, func(t *testing.T, a *consultest.Agent) {
		a.Grant(secret, "web")
		c := New(agentOptions(a))
		mustIssue(t, c, a, start("web"))
		a.SetFaults(consultest.Faults{NoServers: true})
		_, err := c.Issue(t.Context(), start("web"))
		wantError(t, err, "No known Consul servers")
		if kindOf(err) != kindPassing {
			t.Errorf("%q is of kind %d", err, kindOf(err))
		}
	})
}

func TestAgentWithoutACLsIsRefusedIfItsServersHaveThem(t *testing.T) {
	onEachRelease(t, func(t *testing.T, a *consultest.Agent) {
		a.Grant(secret, "db")
		mustIssue(t, New(agentOptions(a)), a, start("db"))
		a.SetFaults(consultest.Faults{AgentWithoutACLs: true})

		c, tokenless := run(t, agentOptions(a)), start("db")
		tokenless.Token = consulapi.Anonymous
		_, err := c.Issue(t.Context(), tokenless)
		wantError(t, err, "acl { enabled = true }")
		c.waitUnhealthy(t, "acl { enabled = true }")

		a.SetFaults(consultest.Faults{})
		c.waitReady(t)
		mustIssue(t, c.Client, a, start("db"))
	})
}

func TestWithoutACLsACachedLeafIsServedThroughAnOutage(t *testing.T) {
	onEachRelease(t, func(t *testing.T, a *consultest.Agent) {
		c := New(agentOptions(a))
		mustIssue(t, c, a, start("web"))
		a.SetFaults(consultest.Faults{NoServers: true})
		mustIssue(t, c, a, start("web"))

		// This one has never seen that the servers have no ACLs.
		_, err := New(agentOptions(a)).Issue(t.Context(), start("web"))
		wantError(t, err, "No known Consul servers")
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
		c := clientOf(t, func(w http.ResponseWriter, r *http.Request) {
			switch {
			case r.Method == http.MethodPost:
				w.WriteHeader(reply.status)
				fmt.Fprint(w, reply.body)
			case strings.Contains(r.URL.Path, "/leaf/"):
				t.Errorf("a leaf was asked for after the reply %+v", reply)
			default:
				writeEmptyReply(w)
			}
		})
		_, err := c.Issue(t.Context(), start("web"))
		wantError(t, err)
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
	a.Grant(secret, "web")
	a.Grant("deleted", "web")
	draws := make(chan struct{}, 100)
	a.SetRotationDelay(func() time.Duration {
		if draws <- struct{}{}; len(draws) == 1 {
			return replacementWait / 2
		}
		return 0
	})
	c, request := New(agentOptions(a)), start("web")
	old := mustIssue(t, c, a, request).Leaf()
	a.CA.Rotate(true)
	request.Unwanted = func(leaf identity.Leaf) bool { return leaf.Fingerprint() == old.Fingerprint() }

	other := request
	other.Token, other.Urgent = "deleted", false
	background(t, func(ctx context.Context) { _, _ = c.Issue(ctx, other) })
	eventually(t, "a refresh with the other token", func() bool { return len(draws) > 0 })
	a.Revoke("deleted")
	if !mustIssue(t, c, a, request).FromActiveKey() {
		t.Error("the leaf was not replaced")
	}
}

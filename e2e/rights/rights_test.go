package rights

import (
	"fmt"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	consul "github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/endpoint"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer/consulagent"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

const (
	noToken = "the task has no Consul token"
	denied  = "the task's Consul token lacks service:write"
	unknown = "the task's token is unknown to Consul"
)

// The steps share a cluster, and the waits for Consul's timers overlap.
func TestOnlyATokenWithTheRightGetsAKey(t *testing.T) {
	c := cluster.Start(t, cluster.Config{ConsulACL: true, Proxy: true, Client: cluster.NomadConfig{Plugin: `rotation_window = "1s"`}})
	cache := &relay{leaves: map[string]*httptest.ResponseRecorder{}}
	c.Proxy.Intercept(cache.intercept)
	// Unlike the server behind the relay, a client agent has a cache of tokens.
	agent := c.AddConsul(t, cluster.ConsulConfig{ACL: true})
	agent.WaitReady(t)
	direct := c.AddNomad(t, cluster.NomadConfig{Consul: agent})
	direct.WaitReady(t)

	gone := c.ServiceToken(t, "db")
	runTask(t, c, direct, "before-deletion", gone.SecretID).WaitRunning(t)
	deleteToken(t, c, gone)
	deleted := time.Now()

	var owner *cluster.Task
	ownersToken := c.ServiceToken(t, "db")
	sent := cache.during(func() {
		owner = runTask(t, c, c.Client, "owner", ownersToken.SecretID)
		owner.WaitRunning(t)
	})
	t.Run("a start makes one request beside that for the leaf", func(t *testing.T) {
		if len(sent) != 2 || !strings.HasSuffix(sent[1], "/leaf/db") {
			t.Errorf("it requested %q", sent)
		}
	})
	t.Run("the relay gives the key to anyone", func(t *testing.T) {
		client, err := consul.NewClient(&consul.Config{Address: c.Proxy.Addr, Scheme: "http", Token: "anonymous"})
		testkit.Must(t, err)
		leaf, _, err := client.Agent().ConnectCALeaf("db", nil)
		testkit.Must(t, err)
		if leaf.PrivateKeyPEM == "" || !strings.Contains(owner.ReadFile(t, "secrets/tls/cert.pem"), strings.TrimSpace(leaf.CertPEM)) {
			t.Error("it gave another leaf than the owner's, or no key")
		}
	})
	t.Run("start", func(t *testing.T) { startsAreChecked(t, c) })
	t.Run("renewal", func(t *testing.T) { renewalsAreChecked(t, c, owner) })
	t.Run("a token deleted 40 s ago, with no relay", func(t *testing.T) {
		cluster.Within(t, max(40*time.Second-time.Since(deleted), time.Second), "the agent to forget the token", func() error { return forgot(agent, gone) })
		wantNoKey(t, runTask(t, c, direct, "after-deletion", gone.SecretID), unknown)
	})
	t.Run("an agent that joins late refuses no valid token", func(t *testing.T) { lateAgentRefusesNoValidToken(t, c, c.ServiceToken(t, "db")) })
	t.Run("an agent without ACLs", func(t *testing.T) { agentWithoutACLsIsRefused(t, c, ownersToken) })

	fresh := c.ServiceToken(t, "db")
	c.ConsulServers[0].Kill(t)
	t.Run("a restart needs no Consul", func(t *testing.T) {
		before := owner.Certificate(t)
		sent := cache.during(func() { owner.Restart(t) })
		if len(sent) > 0 || !owner.Certificate(t).Leaf.Equal(before.Leaf) {
			t.Errorf("the restart requested %q, or changed the certificate", sent)
		}
	})
	t.Run("an outage is no refusal", func(t *testing.T) {
		// The agent now denies each token that it has not seen, and gives no reason.
		if err := issue(t, agent, fresh.SecretID); err == nil || issuer.IsRefused(err) {
			t.Errorf("got %v, want an error that is retried", err)
		}
	})
}

func startsAreChecked(t *testing.T, c *cluster.Cluster) {
	gone := c.ServiceToken(t, "db")
	deleteToken(t, c, gone)
	refused := []struct {
		id, token, reason string
		task              *cluster.Task
	}{
		{id: "no-token", reason: noToken},
		{id: "other-service", token: c.ServiceToken(t, "web").SecretID, reason: denied},
		{id: "read-only", token: c.PolicyToken(t, `service "db" { policy = "read" }`).SecretID, reason: denied},
		{id: "deleted", token: gone.SecretID, reason: unknown},
	}
	for i, tc := range refused {
		refused[i].task = runTask(t, c, c.Client, tc.id, tc.token)
	}
	runTask(t, c, c.Client, "by-prefix", c.PolicyToken(t, `service_prefix "d" { policy = "write" }`).SecretID).WaitRunning(t)
	for _, tc := range refused {
		t.Run(tc.id, func(t *testing.T) { wantNoKey(t, tc.task, tc.reason) })
	}
}

// renewalsAreChecked has the owner bring a new leaf into the relay's cache, while
// two tasks that have lost their right are asking for one too.
func renewalsAreChecked(t *testing.T, c *cluster.Cluster, owner *cluster.Task) {
	gone, stripped := c.ServiceToken(t, "db"), c.ServiceToken(t, "db")
	losers := map[string]*cluster.Task{
		unknown: runTask(t, c, c.Client, "loses-token", gone.SecretID),
		denied:  runTask(t, c, c.Client, "loses-right", stripped.SecretID),
	}
	for _, task := range losers {
		task.WaitRunning(t)
	}
	deleteToken(t, c, gone)
	stripped.ServiceIdentities = nil
	_, _, err := c.Consul.ACL().TokenUpdate(stripped, nil)
	testkit.Must(t, err)

	old := owner.Certificate(t)
	c.RotateCA(t)
	owner.WaitNewCertificate(t, old)
	for reason, task := range losers {
		cmd := task.Client.Command(t, c.PluginBinary(t), "renew", "-state-dir", task.Client.StateDir, task.AllocID)
		if out, err := cmd.CombinedOutput(); err == nil || !strings.Contains(string(out), reason) {
			t.Errorf("renew printed %q (%v), want %q", out, err, reason)
		}
		if !task.Certificate(t).Leaf.Equal(old.Leaf) {
			t.Errorf("the task got the new key, though %s", reason)
			continue
		}
		task.WaitEvent(t, reason)
		task.WaitRunning(t)
	}
}

// Such an agent says that ACLs are off, and still passes tokens to its servers.
func agentWithoutACLsIsRefused(t *testing.T, c *cluster.Cluster, token *consul.ACLToken) {
	agent := c.AddConsul(t, cluster.ConsulConfig{})
	agent.WaitReady(t)
	_, _, err := agent.API.Agent().ConnectCALeaf("db", &consul.QueryOptions{Token: token.SecretID})
	testkit.Must(t, err)
	if err := issue(t, agent, token.SecretID); !issuer.IsNodeFault(err) || !strings.Contains(err.Error(), "acl { enabled = true }") {
		t.Errorf("got %v, want the advice to turn ACLs on", err)
	}
}

// An agent that was asked before it had a server keeps denying for a while after it has one.
func lateAgentRefusesNoValidToken(t *testing.T, c *cluster.Cluster, token *consul.ACLToken) {
	agent := c.AddConsul(t, cluster.ConsulConfig{ACL: true, NoJoin: true})
	agent.WaitFor(t, "the agent to miss its servers", func() error {
		if err := issue(t, agent, token.SecretID); err == nil || !strings.Contains(err.Error(), "No known Consul servers") {
			return fmt.Errorf("the error is %w", err)
		}
		return nil
	})
	testkit.Must(t, c.Consul.Agent().Join(agent.SerfAddr, false))
	cluster.Eventually(t, "a leaf", func() error {
		err := issue(t, agent, token.SecretID)
		if issuer.IsRefused(err) {
			return cluster.GiveUp(err)
		}
		return err
	})
}

// issue asks for db's leaf as the plugin does.
func issue(t *testing.T, agent *cluster.ConsulAgent, token string) error {
	client := consulagent.New(issuer.Options{Plugin: config.Plugin{Consul: config.Consul{Endpoint: endpoint.Endpoint{Address: "http://" + agent.HTTPAddr}}}})
	_, err := client.Issue(t.Context(), issuer.Request{Spec: identity.Spec{Service: "db"}, Credential: issuer.Credential{Token: token}})
	return err
}

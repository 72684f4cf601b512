package protocol

import (
	"fmt"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
)

// TestUnderACLs has a cluster of its own, with ACLs in both products.
func TestUnderACLs(t *testing.T) {
	c := cluster.Start(t, cluster.Config{ConsulACL: true, NoNomad: true})
	f := newFront(t, c, c.ConsulAgent)
	c.AddNomad(t, cluster.NomadConfig{Server: true, ACL: true, Consul: f.agent()})

	t.Run("a hidden entry is warned of, and the switch that it blocks is rolled back", func(t *testing.T) { hiddenEntry(t, f) })
	c.Server.WaitReady(t)
	client := c.AddNomad(t, cluster.NomadConfig{ACL: true, Plugin: `
consul {
  token = "@CONSUL_TOKEN@"
}
allow {
  namespace = "default"
  job       = "*"
  services  = ["web"]
}`})
	t.Run("a filtered list of jobs prunes only what is named", func(t *testing.T) { filteredJobs(t, f) })
	client.WaitReady(t)
	t.Run("a leaf job leaves nothing in Consul", func(t *testing.T) { nothingLeftBehind(t, f) })
}

func hiddenEntry(t *testing.T, f *front) {
	f.put(t, allHTTP, router, `{"Kind":"service-resolver","Name":"b","Failover":{"*":{"Service":"c"}}}`)
	start := f.entries(t)
	token := f.cluster.PolicyToken(t, `
service "b" { policy = "write" }
service "c" { policy = "write" }`)
	limited := f.operator(t, "CONSUL_HTTP_TOKEN="+token.SecretID)

	const warning = "An entry that it cannot read can still pin a protocol"
	if output := limited.run(0, "explain b", warning); strings.Contains(output, "service-router") {
		t.Fatal("the token was meant not to see the router")
	}
	limited.run(1, "set -apply b c tcp", warning, `discovery chain "a"`, "Rolling back", "None of this command's changes remain")
	f.wantContent(t, "after the refusal", start)

	if output := f.operator(t).run(0, "explain b", `service-router "a"`); strings.Contains(output, warning) {
		t.Error("a management token is warned too")
	}
	reader := f.cluster.PolicyToken(t, `service_prefix "" { policy = "read" }`)
	f.operator(t, "CONSUL_HTTP_TOKEN="+reader.SecretID).run(1, "set -apply a b c tcp", `needs service:write on "a"`)
	f.operator(t, "CONSUL_HTTP_TOKEN=aaaaaaaa-bbbb-cccc-dddd-eeeeeeeeeeee").run(1, "explain b", "ACL not found", "CONSUL_HTTP_TOKEN")
	f.wantContent(t, "after the denials", start)
}

func filteredJobs(t *testing.T, f *front) {
	c := f.cluster
	addNamespace(t, c, "team")
	mustRegister(t, c, gatewayJob(t, c, "team", "hidden", "http"))
	f.put(t, gatewayEntry("stale", "http", "test-upstream"))
	start := f.entries(t)

	if _, err := c.Nomad.ACLPolicies().Upsert(&nomad.ACLPolicy{Name: "default", Rules: `namespace "default" { policy = "read" }`}, nil); err != nil {
		t.Fatal(err)
	}
	token, _, err := c.Nomad.ACLTokens().Create(&nomad.ACLToken{Type: "client", Policies: []string{"default"}}, nil)
	if err != nil {
		t.Fatal(err)
	}
	limited := f.operator(t, "NOMAD_TOKEN="+token.SecretID)
	limited.run(1, "prune -apply", `"hidden", "stale"`, "management token")
	f.operator(t, "NOMAD_TOKEN=").run(1, "prune -apply", "the search was incomplete")
	f.wantUntouched(t, "after prunes in doubt", start)

	f.operator(t).run(0, "prune", `Keep ingress-gateway "hidden"`, `Delete ingress-gateway "stale"`)
	limited.run(0, "prune -apply stale")
	delete(start, "ingress-gateway/stale")
	f.wantUntouched(t, "after pruning by name", start)
}

func nothingLeftBehind(t *testing.T, f *front) {
	c := f.cluster
	// Nomad's agents register themselves, each in its own time.
	cluster.Eventually(t, "Nomad's agents are in the catalog", func() error {
		services, _, err := c.Consul.Catalog().Services(nil)
		if err == nil && (len(services["nomad"]) < 3 || len(services["nomad-client"]) < 1) {
			return fmt.Errorf("the catalog has %v", services)
		}
		return err
	})
	startEntries, startRecords := f.entries(t), tokensAndCatalog(t, c)
	check := func(when string) {
		t.Helper()
		f.wantUntouched(t, when, startEntries)
		if diff := cmp.Diff(startRecords, tokensAndCatalog(t, c)); diff != "" {
			t.Fatalf("tokens and catalog %s (-before +after):\n%s", when, diff)
		}
	}
	for run := range 2 {
		job := c.Run(t, `
job "web" {
  datacenters = ["dc1"]
  group "web" {
    task "web" {
      driver = "leaf"
      config {
        service = "web"
      }
    }
  }
}`)
		task := job.Task(t, "web")
		task.WaitRunning(t)
		task.Certificate(t)
		check(fmt.Sprintf("during run %d", run))
		job.Stop(t)
		if err := c.Purge(job.Namespace, job.ID); err != nil {
			t.Fatal(err)
		}
		check(fmt.Sprintf("after purge %d", run))
	}
}

func tokensAndCatalog(t *testing.T, c *cluster.Cluster) map[string]bool {
	t.Helper()
	records := map[string]bool{}
	tokens, _, err := c.Consul.ACL().TokenList(nil)
	if err != nil {
		t.Fatal(err)
	}
	for _, token := range tokens {
		records[fmt.Sprintf("token %s at %d", token.AccessorID, token.ModifyIndex)] = true
	}
	nodes, _, err := c.Consul.Catalog().Nodes(nil)
	if err != nil {
		t.Fatal(err)
	}
	for _, node := range nodes {
		listing, _, err := c.Consul.Catalog().Node(node.Node, nil)
		if err != nil {
			t.Fatal(err)
		}
		for id, service := range listing.Services {
			records[fmt.Sprintf("service %s as %s on %s", service.Service, id, node.Node)] = true
		}
	}
	return records
}

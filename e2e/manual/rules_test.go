package manual

import (
	"fmt"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

const (
	noRule = "no allow rule grants"

	periodic      = "periodic {\ncron = \"0 0 1 1 *\"\n}\n"
	parameterized = "parameterized {}\n"
)

// launch has Nomad start a periodic or parameterized job, and returns that launch.
func launch(t *testing.T, c *cluster.Cluster, parent *cluster.Job, kind string, dispatchFlags ...string) *cluster.Job {
	t.Helper()
	id := parent.ID
	if strings.Contains(kind, parameterized) {
		out := c.NomadCLI(t, append(append([]string{"job", "dispatch", "-detach", "-namespace", parent.Namespace}, dispatchFlags...), id)...)
		_, err := fmt.Sscanf(out, "Dispatched Job ID = %s", &id)
		testkit.Must(t, err)
	}
	if strings.Contains(kind, periodic) {
		return c.Adopt(t, parent.Namespace, id).Force(t)
	}
	return c.Adopt(t, parent.Namespace, id)
}

func TestCoreOneRuleCoversAJobsLaunches(t *testing.T) {
	c := share(t)
	n := addNode(t, c, cluster.NomadConfig{Plugin: "issuer = \"servers\"\nrequire_rule = true\n"})
	kinds := map[string]string{"cron": periodic, "report": parameterized, "both": periodic + parameterized}
	parents := map[string]*cluster.Job{}

	// The rules are those that the refusals suggest.
	for id, kind := range kinds {
		parents[id] = n.run(t, job{id: id, service: id, more: kind}.hcl())
		rule := fmt.Sprintf(`allow { namespace = "default" job = %q services = [%[1]q] }`, id)
		refusal := wantRefusal(t, launch(t, c, parents[id], kind).Task(t, "task"), noRule, rule)
		_, suggested, _ := strings.Cut(refusal, "allow {")
		n.client.Config.Plugin += "allow {" + suggested + "\n"
	}
	n.client.Restart(t)

	launches := map[*cluster.Job]string{}
	for id, kind := range kinds {
		launches[launch(t, c, parents[id], kind)] = id
	}
	if n.client.Version.AtLeast(1, 5) {
		launches[launch(t, c, parents["report"], parameterized, "-id-prefix-template", "order/17")] = "report"
	}
	for launched, service := range launches {
		wantCertificate(t, launched.Task(t, "task"), service)
	}

	var others []*cluster.Job
	for _, id := range []string{"cron2", "cron/other", "cron/periodic-report", "cron/dispatch-mail"} {
		others = append(others, n.run(t, job{id: id, service: "cron"}.hcl()))
	}
	for id, kind := range map[string]string{"cron-b": periodic, "cron/c": parameterized, "cron/dispatch-d": parameterized} {
		others = append(others, launch(t, c, n.run(t, job{id: id, service: "cron", more: kind}.hcl()), kind))
	}
	for _, other := range others {
		wantRefusal(t, other.Task(t, "task"), noRule)
	}

	// A plugin that takes a launch over renews it under the same rule.
	n.client.KillPlugin(t)
	for launched := range launches {
		n.renew(t, launched.Task(t, "task"))
	}
}

func TestPluginReferencesRuleGrantsWhatItSays(t *testing.T) {
	c := share(t)
	addNamespace(t, c, "prod")
	addNamespace(t, c, "Prod")
	n := addNode(t, c, cluster.NomadConfig{Plugin: settings(t, codeBlock(t, "docs/plugin.md", "require_rule = true"))})
	own := func(id, config string) job { return job{namespace: "prod", id: id, service: id, config: config} }
	wantOutcomes(t, n, map[string]outcome{
		"its own service, name and address": {own("shop", "dns_names = [\"SHOP.prod.example.com\"]\nip_addresses = [\"10.20.1.2\"]"), ""},
		"another job's service":             {job{namespace: "prod", id: "thief", service: "shop"}, noRule},
		"another job's name":                {own("cart", `dns_names = ["shop.prod.example.com"]`), noRule},
		"an address out of range":           {own("till", `ip_addresses = ["10.21.0.1"]`), noRule},
		"another namespace":                 {job{id: "shop", service: "shop"}, noRule},
		"a namespace in another case":       {job{namespace: "Prod", id: "shop", service: "shop"}, noRule},
		"a service in another case":         {job{namespace: "prod", id: "db", service: "DB"}, noRule},
		"a star in the job's ID":            {job{namespace: "prod", id: "sh*", service: "shop"}, noRule},
		"a placeholder of two labels":       {own("db.eu", `dns_names = ["db.eu.prod.example.com"]`), noRule},
		"a placeholder in upper case":       {own("DB", `dns_names = ["db.prod.example.com"]`), noRule},
	})
}

func TestNamesThatRulesCanAndCannotGrant(t *testing.T) {
	c := share(t)
	n := addNode(t, c, cluster.NomadConfig{Plugin: `
		issuer = "servers"
		consul { domain = "mesh" }
		allow { namespace = "*" job = "*" dns_names = ["*"] }
		allow { namespace = "*" job = "spelled" dns_names = ["localhost", "client.global.nomad"] }`})
	named := func(names ...string) job {
		return job{config: `dns_names = ["` + strings.Join(names, `", "`) + `"]`}
	}
	spelled := named("localhost", "client.global.nomad")
	spelled.id = "spelled"
	const reserved = "belongs to Consul itself"
	wantOutcomes(t, n, map[string]outcome{
		"a star matches dots":         {named("a.b.example.com"), ""},
		"names spelled out":           {spelled, ""},
		"an own name with _":          {job{service: "my_db", config: `dns_names = ["my_db.service.mesh"]`}, ""},
		"localhost by a star":         {named("localhost"), noRule},
		"a Nomad client by a star":    {named("client.global.nomad"), noRule},
		"a server in Consul's domain": {named("server.dc1.mesh"), reserved},
		"a peering name":              {named("server.dc1.peering.example.com"), reserved},
		"under the trust domain":      {named("db." + c.Roots(t).TrustDomain), reserved},
	})
	for service, want := range map[string]string{
		"web":    "[web.service.mesh web.service.dc1.mesh]",
		"Web":    "[]",
		"v1.web": "[]",
		"my_api": "[my_api.service.mesh my_api.service.dc1.mesh]",
	} {
		equal(t, "the names of "+service, fmt.Sprint(job{service: service}.start(t, n).Certificate(t).Leaf.DNSNames), want)
	}
}

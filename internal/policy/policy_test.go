package policy

import (
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/hashicorp/hcl"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/sandbox"
)

const (
	servers     = `issuer = "servers" `
	anyJob      = `allow { namespace = "*" job = "*" `
	trustDomain = "11111111-2222-3333-4444-555555555555.consul"
)

var web = nomad.Task{Namespace: "prod", JobID: "web"}

func pluginConfig(t testing.TB, text string) config.Plugin {
	t.Helper()
	var raw map[string]any
	if err := hcl.Decode(&raw, text); err != nil {
		t.Fatalf("%s: %v", text, err)
	}
	p, err := config.DecodePlugin(raw, func(string) string { return "" })
	if err != nil {
		t.Fatalf("%s: %v", text, err)
	}
	return p
}

func asks(service string, names ...string) config.Task {
	task := config.Task{Service: service, KeyType: identity.EC256}
	for _, name := range names {
		if address, err := netip.ParseAddr(name); err == nil {
			task.IPAddresses = append(task.IPAddresses, address)
		} else {
			task.DNSNames = append(task.DNSNames, name)
		}
	}
	return task
}

func authorize(p config.Plugin, job nomad.Task, task config.Task) (Grant, error) {
	return Authorize(p, issuer.Capabilities{Names: p.Issuer == config.IssuerServers}, job, task)
}

func decide(p config.Plugin, job nomad.Task, task config.Task) (identity.Spec, error) {
	grant, err := authorize(p, job, task)
	if err != nil {
		return identity.Spec{}, err
	}
	return grant.Spec("DC1", trustDomain)
}

func wantError(t *testing.T, subject any, err error, want string) {
	t.Helper()
	if want == "" && err != nil || want != "" && (err == nil || !strings.Contains(err.Error(), want)) {
		t.Errorf("%+v\n got: %v\nwant: %q", subject, err, want)
	}
}

func TestPluginTokenNeedsARuleForThisJobAndService(t *testing.T) {
	const rules = `allow { namespace = "prod" job = "web*" services = ["{job}", "shared-*"] } `
	withToken := pluginConfig(t, rules+`consul { token = "t" }`)
	for _, c := range []struct {
		job     nomad.Task
		service string
		want    bool
	}{
		{web, "web", true},
		{web, "shared-cache", true},
		{nomad.Task{Namespace: "prod", JobID: "web/dispatch-1-a", ParentJobID: "web"}, "web", true},
		{web, "db", false},
		{web, "Web", false},
		{nomad.Task{Namespace: "dev", JobID: "web"}, "web", false},
		{nomad.Task{Namespace: "prod", JobID: "my-web"}, "my-web", false},
		{nomad.Task{Namespace: "prod", JobID: "web*"}, "web-admin", false},
		{nomad.Task{Namespace: "prod", JobID: "web."}, "webs", false},
		{nomad.Task{Namespace: "prod", JobID: "web/dispatch-1-a"}, "web", false},
	} {
		grant, err := authorize(withToken, c.job, asks(c.service))
		if err != nil || grant.usePluginToken != c.want {
			t.Errorf("%+v: got %v, %v", c, grant.usePluginToken, err)
		}
	}
	if grant, _ := authorize(pluginConfig(t, rules), web, asks("web")); grant.usePluginToken {
		t.Error("chose the token of a plugin that has none")
	}
	if grant, _ := authorize(pluginConfig(t, anyJob+`services = ["*"] } consul { token = "t" }`), nomad.Task{}, asks("web")); grant.usePluginToken {
		t.Error("a rule matched a job that Nomad did not name")
	}
}

func TestNamesInTheCertificate(t *testing.T) {
	for _, c := range []struct {
		plugin string
		task   config.Task
		want   []string
	}{
		{``, asks("web"), nil},
		{servers, asks("web"), []string{"web.service.consul", "web.service.dc1.consul"}},
		{servers, asks("web", "web.service.dc1.consul"), []string{"web.service.consul", "web.service.dc1.consul"}},
		{servers, asks("server"), []string{"server.service.consul", "server.service.dc1.consul"}},
		{servers, asks("Web"), nil},
		{servers, asks("my_api"), []string{"my_api.service.consul", "my_api.service.dc1.consul"}},
		{servers, asks("v1.web"), nil},
		{
			servers + `consul { domain = "mesh" }` + anyJob + `dns_names = ["*"] }`,
			asks("web", "a.b"), []string{"web.service.mesh", "web.service.dc1.mesh", "a.b"},
		},
	} {
		got, err := decide(pluginConfig(t, c.plugin), web, c.task)
		if err != nil || got.Service != c.task.Service || !slices.Equal(got.DNSNames, c.want) {
			t.Errorf("%+v: got %+v, %v", c, got, err)
		}
	}
}

func TestOwnNameIsOptionalUnlessTheJobListsIt(t *testing.T) {
	got, err := decide(pluginConfig(t, servers), web, asks("web", "web.service.consul"))
	if err != nil || !slices.Equal(got.OptionalNames, []string{"web.service.dc1.consul"}) {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestWhatRulesGrant(t *testing.T) {
	const refused = "no allow rule"
	for _, c := range []struct {
		rule, jobID string
		task        config.Task
		want        string
	}{
		{`dns_names = ["{job}.example.com"]`, "web", asks("x", "web.example.com"), ""},
		{`dns_names = ["{job}.example.com"]`, "web", asks("x", "db.example.com"), refused},
		{`dns_names = ["{job}.example.com"]`, "*", asks("x", "db.example.com"), refused},
		{`dns_names = ["{job}.example.com"]`, "db.prod", asks("x", "db.prod.example.com"), refused},
		{`dns_names = ["{job}.example.com"]`, "DB", asks("x", "db.example.com"), refused},
		{`dns_names = ["{job}.example.com"]`, "{service}", asks("db", "db.example.com"), refused},
		{`dns_names = ["x{job}.example.com"]`, "a.b", asks("x", "x.example.com"), refused},
		{`dns_names = ["{service}.example.com"]`, "web", asks("db", "db.example.com"), ""},
		{`dns_names = ["{service}.example.com"]`, "web", asks("db.prod", "db.prod.example.com"), refused},
		{`dns_names = ["{service}.example.com"] services = ["web"]`, "web", asks("db", "db.example.com"), refused},
		{`dns_names = ["*.example.com"]`, "web", asks("x", "a.b.example.com"), ""},
		{`dns_names = ["*.example.com"]`, "web", asks("x", "example.com"), refused},
		{`dns_names = ["*.example.com"]`, "web", asks("x", "a.example.com.evil"), refused},
		{`dns_names = ["a*b*c"]`, "web", asks("x", "x-b-c"), refused},
		{`dns_names = ["ab*ba"]`, "web", asks("x", "aba"), refused},
		{`dns_names = ["*"]`, "web", asks("x", "server.global.nomad"), refused},
		{`dns_names = ["*"]`, "web", asks("x", "localhost"), refused},
		{`dns_names = ["localhost"]`, "web", asks("x", "localhost"), ""},
		{`services = ["*"]`, "web", asks("web", "db.service.consul"), refused},
		{`services = ["*"]`, "web", asks("web", "web.service.dc2.consul"), refused},
		{`services = ["*"]`, "web", asks("web", "127.0.0.1"), refused},
		{`ip_ranges = ["10.0.0.0/8"]`, "web", asks("x", "10.1.2.3"), ""},
		{`ip_ranges = ["10.0.0.0/8"]`, "web", asks("x", "10.1.2.3", "11.0.0.1"), refused},
	} {
		_, err := decide(pluginConfig(t, servers+anyJob+c.rule+" }"), nomad.Task{Namespace: "prod", JobID: c.jobID}, c.task)
		wantError(t, c, err, c.want)
	}
}

func TestNoRuleGrantsConsulsOwnNames(t *testing.T) {
	p := pluginConfig(t, servers+`consul { domain = "mesh.corp" }`+anyJob+`services = ["*"] dns_names = ["*"] }`)
	for _, name := range []string{
		"server.dc1.mesh.corp", "server.dc2.mesh.corp", "node1.server.dc1.mesh.corp", "server.dc1.consul", "SERVER.dc1.Consul.",
		"server.dc1.peering.other.example", "db.default.dc1.internal." + trustDomain,
		"consul.service.consul", "consul.service.dc1.mesh.corp", "leader.consul.service.consul",
	} {
		_, err := decide(p, web, asks("web", name))
		wantError(t, name, err, "belongs to Consul itself")
	}
	_, err := decide(p, web, asks("web", "*.service.consul"))
	wantError(t, "a wildcard", err, "is a wildcard")
	_, err = decide(p, web, asks("consul"))
	wantError(t, "the service consul", err, "belongs to Consul itself")

	grant, _ := authorize(p, web, asks("server"))
	_, err = grant.Spec("service", trustDomain)
	wantError(t, `the service "server" in the datacenter "service"`, err, "belongs to Consul itself")
	_, err = grant.Spec("", trustDomain)
	wantError(t, "an unknown datacenter", err, "datacenter, which is not known")
}

func TestTheRuleInARefusalAllowsTheJob(t *testing.T) {
	const base = servers + "require_rule = true "
	job := nomad.Task{Namespace: "prod", JobID: `my "job"/periodic-1`, ParentJobID: `my "job"`}
	task := asks("web", "a.example.com", "localhost", "10.0.0.5", "fd00::5")
	_, err := decide(pluginConfig(t, base), job, task)
	if err == nil {
		t.Fatal("allowed with no rule")
	}
	_, rule, _ := strings.Cut(err.Error(), "config: ")
	mended := pluginConfig(t, base+rule)
	if got, err := decide(mended, job, task); err != nil || len(got.DNSNames) != 4 || len(got.IPAddresses) != 2 {
		t.Errorf("with %s: got %+v, %v", rule, got, err)
	}
	_, err = decide(mended, web, task)
	wantError(t, "another job", err, "no allow rule grants")
	_, err = decide(mended, nomad.Task{Namespace: "prod", JobID: "*"}, task)
	wantError(t, "a job whose ID would widen the rule", err, "rename the job")
	_, err = decide(mended, nomad.Task{}, task)
	wantError(t, "an old Nomad", err, "upgrade the client")
}

func TestKeysThatTheNodeCannotHonour(t *testing.T) {
	for _, c := range []struct {
		plugin string
		task   config.Task
		want   string
	}{
		{``, asks("web", "web.service.consul"), `dns_names: this node's certificates come from Consul's agent`},
		{``, asks("web", "10.0.0.1"), `remove ip_addresses`},
		{``, config.Task{Service: "web", KeyType: identity.RSA2048}, `remove key_type`},
		{servers, config.Task{Service: "web", KeyType: identity.RSA2048}, ``},
		{`allow_commands = false`, config.Task{Service: "web", Command: "app"}, `allow_commands = true`},
		{`allow_commands = false`, asks("web"), ``},
		{``, opens("/"), `unveil_by_task`},
		{`sandbox = "none"`, opens("/"), `remove unveil`},
		{`unveil_by_task = true`, opens("/"), ``},
	} {
		_, err := decide(pluginConfig(t, c.plugin), web, c.task)
		wantError(t, c, err, c.want)
	}
}

func opens(path string) config.Task {
	return config.Task{Service: "web", Unveil: []sandbox.Unveil{{Path: path, Read: true}}}
}

func TestRuleOpensAPathToItsJobsAlone(t *testing.T) {
	const rule = `allow { namespace = "prod" job = "web" unveil = ["r:/srv/www"] }`
	_, err := decide(pluginConfig(t, ``), web, opens("/srv/www"))
	wantError(t, "no rule", err, rule)

	p, writes := pluginConfig(t, rule), opens("/srv/www")
	writes.Unveil[0].Write = true
	other := nomad.Task{Namespace: "prod", JobID: "other"}
	for _, c := range []struct {
		job  nomad.Task
		task config.Task
		want string
	}{
		{web, opens("/srv/www"), ""}, {web, opens("/srv/www/link"), ""},
		{web, opens("/srv"), `unveil = ["r:/srv"]`}, {web, opens("/srv/www2"), "no allow rule"}, {web, writes, `"rw:/srv/www"`},
		{other, opens("/srv/www"), `job = "other"`},
	} {
		_, err := decide(p, c.job, c.task)
		wantError(t, c, err, c.want)
	}
	// The task's own entry could be a link that leads out of the rule's path.
	if got := Unveiled(p, web, opens("/srv/www/link")); !slices.Equal(got, opens("/srv/www").Unveil) {
		t.Errorf("the job gets %v, want the rule's path alone", got)
	}
	if got := Unveiled(p, other, asks("web")); len(got) > 0 {
		t.Errorf("another job gets %v", got)
	}
}

func TestOwnStandsForTheAllocationsAddressesAlone(t *testing.T) {
	const rule = `allow { namespace = "prod" job = "web" ip_ranges = ["{own}"] }`
	job := web
	job.Addresses = asks("", "10.0.0.5", "fd00::5").IPAddresses
	_, err := decide(pluginConfig(t, servers), job, asks("web", "10.0.0.5", "fd00::5"))
	wantError(t, "no rule", err, rule)

	p := pluginConfig(t, servers+rule)
	for address, want := range map[string]string{"10.0.0.5": "", "fd00::5": "", "10.0.0.6": `["10.0.0.6/32"]`, "127.0.0.1": "no allow rule"} {
		_, err := decide(p, job, asks("web", address))
		wantError(t, address, err, want)
	}
}

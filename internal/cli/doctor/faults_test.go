package doctor

import (
	"context"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"strings"
	"time"

	"github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/control"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/cgroup"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// A fault is one thing broken, and the advice that its check should give.
type fault struct {
	name        string
	check       string
	outcome     Outcome
	detail, fix string
	cause       func(*fixture)
}

const (
	binary  = "data/plugins/" + nomad.PluginName
	servers = `issuer = "servers"`
	rejoin  = "nomad { rejoin = true }"
)

func rule(job string, services ...string) string {
	return fmt.Sprintf("allow { namespace = \"*\", job = %q, services = [\"%s\"] }\n", job, strings.Join(services, `", "`))
}

func file(name, text string) func(*fixture) { return func(n *fixture) { n.write(name, text, 0o644) } }
func block(body string) func(*fixture)      { return func(n *fixture) { n.plugin(body) } }

func configFaults() []fault {
	return []fault{
		{"no such path", "config", Fail, "no such file", "pass -config", func(n *fixture) { n.must(os.RemoveAll(n.path("etc"))) }},
		{"no files", "config", Fail, "holds no .hcl or .json", "pass -config", func(n *fixture) {
			n.must(os.RemoveAll(n.path("etc")))
			n.write("etc/nomad.conf", "", 0o644)
		}},
		{"syntax", "config", Fail, "x.hcl: At 2:", "correct the file", file("etc/x.hcl", "client {\n  enabled = yes\n}")},
		{"byte order mark", "config", Fail, "encoding of", "without a byte order mark", file("etc/x.hcl", "\ufeffregion = \"global\"")},
		{"UTF-16", "config", Fail, "encoding of", "UTF-8", file("etc/x.json", "\xff\xfe{\x00}\x00")},
		{"bare CR", "config", Fail, "encoding of", "line ends", file("etc/x.hcl", "# a comment\rregion = \"eu\"\r")},
		{"server only", "config", Fail, "runs no client", "enabled = true", file("etc/client.hcl", "server { enabled = true }")},
		{"denied", "config", Fail, "driver.denylist", "let leaf through", file("etc/x.hcl", `client { options { "driver.denylist" = "java, leaf" } }`)},
		{"not allowed", "config", Fail, "driver.allowlist", "let leaf through", file("etc/x.hcl", `client { options = { "driver.allowlist" = "docker" } }`)},
		{"unknown key", "config", Fail, `x.hcl: Nomad has no key "plugins_dir"`, "put that nomad on PATH", file("etc/x.hcl", `plugins_dir = "/opt"`)},
		{"unknown client key", "config", Fail, `"client.plugin_dir"`, "correct the file", file("etc/x.json", `{"client": [{"plugin_dir": "/opt"}]}`)},
		{"refused by Nomad", "config", Fail, "refuses it: Invalid node pool", "correct the file", func(n *fixture) {
			n.host.NomadValidate = func(context.Context, []string) (string, error) { return "Invalid node pool", nil }
		}},

		{"outside config", "plugin block", Fail, "ignores consul,", "move it into config", file("etc/x.json",
			`{"plugin": {"nomad-driver-leaf": {"config": {"issuer": "agent"}, "consul": {"token": "s3cret"}}}}`)},
		{"inner key twice", "plugin block", Fail, "allow.job is set twice", "keep one", block(`allow = [{ namespace = "a", job = "a", job = "*", services = ["a"] }]`)},
		{"template", "plugin block", Fail, "consul.token: the client reads the value as a template", `"$${"`, block(`consul { token = "${s3cret}" }`)},
		{"misspelt key", "plugin block", Fail, `leaf.hcl: plugin config: "isuer"`, "the keys here are issuer,", block(`isuer = "agent"`)},
		{"no unit", "plugin block", Fail, "start_timeout: 60 has no unit", `write "60s"`, block(`start_timeout = 60`)},
		{"replaced", "plugin block", Warn, "leaf.hcl replaces all of that in", "merge", file("etc/a.hcl", `plugin "nomad-driver-leaf" { config { require_rule = true } }`)},

		{"missing", "plugin file", Fail, "does not exist", "copy or link", func(n *fixture) { n.must(os.Remove(n.path(binary))) }},
		{"block named for the driver", "plugin file", Fail, `block is named "leaf"`, `name both "nomad-driver-leaf"`, func(n *fixture) { n.namedPlugin("leaf", "") }},
		{"named as downloaded", "plugin file", Fail, "_linux_amd64", "name both", func(n *fixture) { n.must(os.Rename(n.path(binary), n.path(binary+"_linux_amd64"))) }},
		{"dangling link", "plugin file", Fail, "is a link to gone", "correct the link", func(n *fixture) {
			n.must(os.Remove(n.path(binary)))
			n.must(os.Symlink("gone", n.path(binary)))
		}},
		{"another's broken link", "plugin file", Fail, "plugins/other", "remove or correct", func(n *fixture) { n.must(os.Symlink("gone", n.path("data/plugins/other"))) }},
		{"not executable", "plugin file", Fail, "not executable", "chmod 0755", file(binary, "")},
		{"writable by all", "plugin file", Fail, "any user can rewrite", "chmod 0755", func(n *fixture) { n.write(binary, "", 0o777) }},
		{"noexec", "plugin file", Fail, "noexec", "elsewhere", func(n *fixture) { n.host.NoExec = func(string) bool { return true } }},
		{"no data_dir", "plugin file", Fail, "no absolute", "set data_dir", file("etc/client.hcl", "client { enabled = true }")},
	}
}

func nomadFaults() []fault {
	denied := func(n *fixture) { n.replies["/v1/agent/self"] = reply(403, "Permission denied") }
	return []fault{
		{"too old", "nomad", Fail, "1.2.6", "1.3 or later", func(n *fixture) { n.nomadVersion("1.2.6") }},
		{"rules cannot match", "nomad", Fail, "no allow rule can match", "1.6 or later", func(n *fixture) {
			n.nomadVersion("1.5.0")
			n.plugin(rule("*", "web"))
		}},
		{"down", "nomad", Warn, "sibling reloads", "start the Nomad client", func(n *fixture) { n.replies["/v1/agent/self"] = reply(502, "") }},
		{"down under rejoin", "nomad", Fail, "rejoin", "start the Nomad client", func(n *fixture) {
			n.replies["/v1/agent/self"] = reply(502, "")
			n.plugin(rejoin)
		}},
		{"a server", "nomad", Warn, "not the client", `nomad { address = "http://127.0.0.1:14646" }`, func(n *fixture) {
			n.replies["/v1/agent/self"] = reply(200, "{}")
			n.write("etc/x.hcl", `ports { http = 14646 }`, 0o644)
		}},
		{"no token file", "nomad", Warn, "read token_file", "token_file", func(n *fixture) { n.plugin(fmt.Sprintf("nomad { token_file = %q }", n.path("none"))) }},
		{"ACLs", "nomad", Warn, "agent:read", "NOMAD_TOKEN", denied},
		{"too old behind ACLs", "nomad", Fail, "1.1.0 on PATH", "1.3 or later", func(n *fixture) {
			denied(n)
			n.host.NomadVersion = func(context.Context) (string, error) { return "1.1.0", nil }
		}},

		{"down", "driver", Fail, "no plugin is running", "restart the Nomad client", func(n *fixture) { n.pluginDown = true }},
		{"not listed", "driver", Fail, "list no leaf driver", "restart", func(n *fixture) { n.replies["/v1/node/n1"] = reply(200, "{}") }},
		{"unhealthy", "driver", Fail, "no Consul", "what else fails", func(n *fixture) {
			n.replies["/v1/node/n1"] = reply(200, `{"Drivers": {"leaf": {"HealthDescription": "no Consul"}}}`)
		}},
		{"unhealthy behind ACLs", "driver", Fail, "not healthy: the disk is full", "free some space", func(n *fixture) {
			denied(n)
			n.report.Health = control.Health{Reason: "the disk is full; free some space", Fix: "free some space"}
		}},
		{"impaired", "driver", Fail, "some tasks cannot start or renew: the cache is stale", "restart the agent", func(n *fixture) {
			n.report.Health = control.Health{Ready: true, Impaired: "the cache is stale; restart the agent", ImpairedFix: "restart the agent"}
		}},
		{"first release behind ACLs", "driver", Warn, "too old to tell", "finish an upgrade", func(n *fixture) {
			denied(n)
			n.report = nil
		}},

		{"not in force", "settings", Fail, "for allow, require_rule", "restart the Nomad client", func(n *fixture) {
			n.applySettings()
			n.plugin("require_rule = true\n" + rule("*", "web"))
		}},
		{"first release", "settings", Warn, "too old to report its settings", "finish an upgrade", func(n *fixture) { n.report = nil }},

		{"the client's", "environment", Warn, "holds a token in NOMAD_TOKEN", "token_file", func(n *fixture) {
			n.clientEnv = maps.Clone(n.env)
			n.clientEnv["NOMAD_TOKEN"] = "s3cret"
		}},
		{"the shell's", "environment", Warn, "if it has this shell's", "token_file", func(n *fixture) { n.env["CONSUL_HTTP_TOKEN"], n.pluginDown = "s3cret", true }},

		{"token file", "secret files", Warn, "token has mode 0644", "chmod 0600", func(n *fixture) {
			n.write("token", "s3cret", 0o644)
			n.plugin(fmt.Sprintf("nomad { token_file = %q }", n.path("token")))
		}},
		{"token in the block", "secret files", Warn, "leaf.hcl has mode 0644", "chmod 0600", block(`consul { token = "s3cret" }`)},

		{"under another name", "nomad servers", Fail, "no Nomad server is listed", `nomad { server_service_name = "eu" }`, func(n *fixture) {
			n.plugin(rejoin)
			n.write("etc/x.hcl", `consul { server_service_name = "eu" }`, 0o644)
		}},
		{"not registered", "nomad servers", Fail, "no Nomad server is listed", "server_service_name", block(rejoin)},
		{"down", "nomad servers", Fail, "none is reachable", "advertise { rpc }", func(n *fixture) {
			n.plugin(rejoin)
			server := n.consul.AddServer(consultest.ServerOptions{})
			n.registerNomadServer("rpc", server.RPCAddr)
			server.Stop()
		}},
		{"hangs up", "nomad servers", Fail, "none is reachable", "if Nomad uses TLS", func(n *fixture) {
			n.plugin(rejoin)
			n.registerNomadServer("rpc", n.consul.AddServer(consultest.ServerOptions{}).RPCAddr)
		}},
	}
}

func (n *fixture) registerNomadServer(tag, address string) {
	parsed := netip.MustParseAddrPort(address)
	n.consul.Register(api.CatalogService{
		ServiceID: "_nomad-server-1", ServiceName: "nomad", ServiceTags: []string{tag}, Address: parsed.Addr().String(), ServicePort: int(parsed.Port()),
	})
}

func consulFaults() []fault {
	const year = 365 * 24 * time.Hour
	return []fault{
		{"down", "consul", Fail, "no such file", "start the Consul agent", func(n *fixture) { n.env["CONSUL_HTTP_ADDR"] = "unix://" + n.path("none") }},
		{"only Nomad knows where", "consul", Fail, "no such file", `consul { address = "http://127.0.0.1:18500" }`, func(n *fixture) {
			n.env["CONSUL_HTTP_ADDR"] = "unix://" + n.path("none")
			n.write("etc/x.hcl", `consul { address = "127.0.0.1:18500" }`, 0o644)
		}},
		{"unknown CA", "consul", Fail, "certificate", "ca_file", func(n *fixture) {
			server := httptest.NewTLSServer(http.NotFoundHandler())
			n.t.Cleanup(server.Close)
			n.env["CONSUL_HTTP_ADDR"] = server.URL
		}},
		{"no leader", "consul", Fail, "No cluster leader", "have a leader", func(n *fixture) {
			n.replies["/v1/status/leader"] = reply(200, `""`)
			n.consul.SetFaults(consultest.Faults{NoLeader: true})
		}},

		{"Connect off", "connect ca", Fail, "(Connect) is off", "connect { enabled = true }", func(n *fixture) { n.consul.SetFaults(consultest.Faults{ConnectOff: true}) }},
		{"no CA", "connect ca", Fail, "not set up", "log of Consul's leader", func(n *fixture) { n.consul.SetFaults(consultest.Faults{EmptyRoots: true}) }},
		{"root expired", "connect ca", Fail, "expired on", "rotate", func(n *fixture) { n.shiftClock(100 * year) }},
		{"root expiring", "connect ca", Warn, "expires on", "rotate", func(n *fixture) {
			n.shiftClock(time.Until(n.consul.CA.Roots().Active().NotAfter) - time.Hour)
		}},

		{"no file", "token", Fail, "no such file", "correct token_file", func(n *fixture) { n.env["CONSUL_HTTP_TOKEN_FILE"] = n.path("token") }},
		{"whole output saved", "token", Fail, "more than a token", "only the secret ID", func(n *fixture) {
			n.write("token", "AccessorID: a\nSecretID: s3cret\n", 0o600)
			n.env["CONSUL_HTTP_TOKEN_FILE"] = n.path("token")
		}},
		{"unknown", "token", Fail, "does not know", "SecretID", func(n *fixture) {
			n.tokenMayWrite()
			n.replies["/v1/acl/token/self"] = reply(403, "ACL not found")
		}},
		{"lacks a service", "token", Fail, "service:write on db, shop,", `service "db" { policy = "write" }`, func(n *fixture) {
			n.tokenMayWrite("web")
			n.plugin(rule("*", "web", "db") + rule("shop", "{job}"))
		}},
		{"hides upstreams", "token", Warn, "lend the plugin's token to proxies", `node_prefix ""`, func(n *fixture) {
			n.tokenMayWrite("web")
			n.plugin("allow_proxy = true\n" + rule("*", "web"))
		}},
		{"lacks a prefix", "token", Warn, "match team-*", `service_prefix "team-"`, func(n *fixture) {
			n.tokenMayWrite("team-a")
			n.plugin(rule("*", "team-{job}"))
		}},

		{"all down", "consul servers", Fail, "none is reachable", "open the route", func(n *fixture) {
			n.plugin(servers)
			n.consul.AddServer(consultest.ServerOptions{}).Stop()
		}},
		{"one down", "consul servers", Warn, "but not", "open the route", func(n *fixture) {
			n.plugin(servers)
			n.consul.AddServer(consultest.ServerOptions{})
			n.consul.AddServer(consultest.ServerOptions{}).Stop()
		}},
		{"listed without TLS", "consul servers", Warn, "clear text", "server_tls", func(n *fixture) {
			n.plugin(servers + fmt.Sprintf("\nconsul { servers = [%q] }", n.consul.AddServer(consultest.ServerOptions{}).RPCAddr))
		}},
		{"TLS", "consul servers", Fail, "use TLS", "server_tls", func(n *fixture) {
			n.plugin(servers)
			n.consul.AddServer(consultest.ServerOptions{TLS: n.consul.CA.MutualTLS("server.dc1.consul")})
		}},
		{"hidden", "consul servers", Fail, "ACLs hide", "node_prefix", func(n *fixture) {
			n.plugin(servers)
			n.tokenMayWrite()
			n.consul.Grant("s3cret")
		}},
	}
}

func hostFaults() []fault {
	serverClock := func(ahead time.Duration) func(*fixture) {
		return func(n *fixture) {
			n.registerNomadServer("http", n.serve(func(w http.ResponseWriter, _ *http.Request) {
				w.Header().Set("Date", time.Now().Add(ahead).UTC().Format(http.TimeFormat))
			}).Listener.Addr().String())
		}
	}
	return []fault{
		{"ahead of Consul", "clock", Fail, "ahead of", "NTP", func(n *fixture) { n.shiftClock(time.Hour) }},
		{"before the root", "clock", Fail, "not valid for another", "NTP", func(n *fixture) { n.shiftClock(-48 * time.Hour) }},
		{"behind a server", "clock", Fail, "behind", "NTP", serverClock(5 * time.Minute)},
		{"drifting", "clock", Warn, "behind", "NTP", serverClock(40 * time.Second)},
		{"not synchronised", "clock", Warn, "kernel", "NTP", func(n *fixture) { n.host.ClockSynchronised = false }},

		{"read-only", "cgroups", Warn, "no cgroups are writable", "read-write", func(n *fixture) { n.host.UID, n.host.Cgroups = 0, cgroup.Off }},
		{"not root", "cgroups", Warn, "not root", "as root", func(n *fixture) { n.host.UID = 1000 }},

		{"old kernel", "landlock", Fail, "has no Landlock", `sandbox = "none"`, func(n *fixture) { n.host.LandlockABI = 0 }},
		{"missing path", "landlock", Warn, "/nowhere", "correct the path", func(n *fixture) { n.plugin(fmt.Sprintf(`unveil_paths = ["r:%s"]`, n.path("nowhere"))) }},

		{"mode", "state_dir", Fail, "mode 0755", "chmod 0700", func(n *fixture) { n.must(os.Chmod(n.path("state"), 0o755)) }},
		{"owner", "state_dir", Fail, "belongs to uid", "another path", func(n *fixture) { n.host.UID++ }},
		{"link", "state_dir", Fail, "symbolic link", "directory itself", func(n *fixture) {
			n.must(os.Symlink("state", n.path("link")))
			n.plugin(fmt.Sprintf("state_dir = %q", n.path("link")))
		}},
		{"under a file", "state_dir", Fail, "not a directory", "can write", func(n *fixture) { n.plugin(fmt.Sprintf("state_dir = %q", n.path(binary+"/state"))) }},
		{"damaged record", "state_dir", Warn, "read record", "restart", file("state/tasks/1/record.json", "{")},

		{"no account", "users", Fail, "no-such-user", "create it", func(n *fixture) {
			testkit.NeedRoot(n.t, "only a root client chooses among users")
			n.plugin(`allow_users = ["nomad-70000-79999", "no-such-user"]`)
		}},
		{"missing path in a rule", "landlock", Warn, "/nowhere", "correct the path", func(n *fixture) {
			n.plugin(fmt.Sprintf(`allow { namespace = "*" job = "*" unveil = ["r:%s"] }`, n.path("nowhere")))
		}},
		{"unknown user in a rule", "users", Fail, "no-such-user", "create it", func(n *fixture) {
			testkit.NeedRoot(n.t, "only root runs tasks as other users")
			n.plugin(`allow { namespace = "*" job = "*" users = ["no-such-user"] }`)
		}},
		{"client not listed", "users", Fail, "not root", "allow_users", func(n *fixture) {
			if os.Geteuid() == 0 {
				n.t.Skip("needs a user other than root")
			}
			n.plugin(`allow_users = []`)
		}},
		{"a number", "users", Warn, `"65534"`, "account's name", func(n *fixture) {
			testkit.NeedRoot(n.t, "only a root client chooses among users")
			n.plugin(`allow_users = ["65534"]`)
		}},
		{"root", "users", Warn, "as root", `remove "0"`, func(n *fixture) {
			testkit.NeedRoot(n.t, "only a root client chooses among users")
			n.plugin(`allow_users = ["0"]`)
		}},

		{"no way to mount", "task dirs", Fail, "CAP_SYS_ADMIN", "capability", func(n *fixture) { n.host.UID, n.host.CanMount = 0, false }},
		{"blocked", "task dirs", Fail, "cannot reach", "correct data_dir", file("data/alloc", "")},
		{"noexec", "task dirs", Warn, "noexec", "alloc_dir", func(n *fixture) { n.host.NoExec = func(string) bool { return true } }},

		{"port taken", "metrics", Warn, "another program", "change metrics_address", func(n *fixture) {
			n.plugin(fmt.Sprintf("metrics_address = %q", n.serve(reply(200, "go_goroutines 1")).Listener.Addr()))
		}},
	}
}

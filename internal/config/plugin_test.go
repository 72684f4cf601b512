package config

import (
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/endpoint"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/sandbox"
)

type environment map[string]string

func (e environment) get(name string) string { return e[name] }

func TestPluginDefaults(t *testing.T) {
	want := Plugin{
		Issuer: IssuerAgent, StartTimeout: time.Minute, RotationWindow: 30 * time.Second, StateDir: DefaultStateDir(),
		AllowCommands: true, AllowUsers: []string{"nobody"}, Sandbox: SandboxLandlock, Proxy: ProxyByDefault,
		Consul: Consul{Endpoint: endpoint.Endpoint{Address: "http://127.0.0.1:8500"}, DefaultAddress: true, Transport: TransportRPC, Domain: "consul"},
		Nomad:  Nomad{Endpoint: endpoint.Endpoint{Address: "http://127.0.0.1:4646"}, DefaultAddress: true, ServerServiceName: "nomad"},
	}
	for name, raw := range map[string]map[string]any{
		"nothing":          nil,
		"keys left out":    {"issuer": nil, "allow": []any{}, "consul": nil, "nomad": map[string]any{"rejoin": nil}},
		"another's schema": {"later_key": nil, "later_blocks": []any{}},
	} {
		got, err := DecodePlugin(raw, environment{"XDG_RUNTIME_DIR": os.Getenv("XDG_RUNTIME_DIR")}.get)
		got.Environment = Environment{}
		if d := diff(want, got); err != nil || d != "" {
			t.Errorf("%s: %v\n%s", name, err, d)
		}
	}
}

func TestDefaultStateDir(t *testing.T) {
	session := environment{"XDG_RUNTIME_DIR": "/run/user/1000"}
	got := []string{defaultStateDir(0, session.get), defaultStateDir(1000, session.get), defaultStateDir(1000, environment{}.get)}
	if d := diff([]string{"/run/nomad-driver-leaf", "/run/user/1000/nomad-driver-leaf", "/tmp/nomad-driver-leaf-1000"}, got); d != "" {
		t.Error(d)
	}
}

const everyPluginKey = `
	issuer = "Servers"  start_timeout = "5s"  rotation_window = 0  state_dir = "/var/leaf/"
	allow_commands = false  allow_users = []  allow_low_ports = "true"
	sandbox = "landlock"  unveil_paths = "rx:/opt"  unveil_by_task = true
	require_rule = true  metrics_address = 9464  allow_proxy = true  default_intention_policy = "Deny"
	allow {
		namespace = "prod"  job = "web-*"  services = ["{job}"]
		dns_names = ["{service}.Example.com."]  ip_ranges = ["10.0.0.0/8", "fd00::5"]
	}
	consul {
		address = "localhost:8501"  token = " secret\r\n"
		ca_file = "ca"  cert_file = "cert"  key_file = "key"  tls_server_name = "agent"
		servers = ["10.0.0.1", "fd00::1", "[fd00::2]:1"]  transport = "gRPC"  domain = "Mesh."
		server_tls { ca_file = "sca"  cert_file = "scert"  key_file = "skey"  server_name = "server" }
	}
	nomad {
		address = "HTTPS://nomad.example.com/"  token_file = "token"
		ca_file = "nca"  cert_file = "ncert"  key_file = "nkey"  tls_server_name = "client"
		rejoin = true  server_service_name = "nomad-eu"
	}`

func TestEveryPluginKey(t *testing.T) {
	got, err := DecodePlugin(parse(t, everyPluginKey), environment{}.get)
	want := Plugin{
		Issuer: IssuerServers, StartTimeout: 5 * time.Second, StateDir: "/var/leaf", AllowLowPorts: true,
		Sandbox: SandboxLandlock, UnveilPaths: []sandbox.Unveil{{Path: "/opt", Read: true, Execute: true}}, UnveilByTask: true,
		RequireRule: true, MetricsAddress: "127.0.0.1:9464", Proxy: ProxyAllowed, DefaultIntention: "deny",
		Rules: []Rule{{
			Namespace: "prod", Job: "web-*", Services: []string{"{job}"}, DNSNames: []string{"{service}.example.com"},
			IPRanges: []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8"), netip.MustParsePrefix("fd00::5/128")},
		}},
		Consul: Consul{
			Endpoint: endpoint.Endpoint{Address: "https://localhost:8501", Token: "secret", TLS: endpoint.TLS{CAFile: "ca", CertFile: "cert", KeyFile: "key", ServerName: "agent"}},
			Servers:  []string{"10.0.0.1:8503", "[fd00::1]:8503", "[fd00::2]:1"}, Transport: TransportGRPC, Domain: "mesh",
			ServerTLS: &endpoint.TLS{CAFile: "sca", CertFile: "scert", KeyFile: "skey", ServerName: "server"},
		},
		Nomad: Nomad{
			Endpoint: endpoint.Endpoint{Address: "https://nomad.example.com:443", TokenFile: "token", TLS: endpoint.TLS{CAFile: "nca", CertFile: "ncert", KeyFile: "nkey", ServerName: "client"}},
			Rejoin:   true, ServerServiceName: "nomad-eu",
		},
	}
	if d := diff(want, got); err != nil || d != "" {
		t.Errorf("%v\n%s", err, d)
	}
}

func TestConsulBlockAndVariables(t *testing.T) {
	const local = "http://127.0.0.1:8500"
	for _, c := range []struct {
		block string
		env   environment
		want  endpoint.Endpoint
	}{
		{`address = "::1"`, nil, endpoint.Endpoint{Address: "http://[::1]:8500"}},
		{`address = "unix:///run/consul.sock"`, nil, endpoint.Endpoint{Address: "unix:///run/consul.sock"}},
		{``, environment{"CONSUL_HTTP_ADDR": "agent:1\r"}, endpoint.Endpoint{Address: "http://agent:1"}},
		{``, environment{"CONSUL_HTTP_ADDR": "http://agent:1", "CONSUL_HTTP_SSL": "1"}, endpoint.Endpoint{Address: "https://agent:1"}},
		{`address = "http://own:1"`, environment{"CONSUL_HTTP_ADDR": "agent:1", "CONSUL_HTTP_SSL": "true"}, endpoint.Endpoint{Address: "http://own:1"}},
		{``, environment{"CONSUL_CACERT": "ca"}, endpoint.Endpoint{Address: local}},
		{
			`address = "https://own:1" tls_server_name = "own"`,
			environment{"CONSUL_CAPATH": "cas", "CONSUL_CLIENT_CERT": "c", "CONSUL_CLIENT_KEY": "k", "CONSUL_TLS_SERVER_NAME": "env"},
			endpoint.Endpoint{Address: "https://own:1", TLS: endpoint.TLS{CAFile: "cas", CertFile: "c", KeyFile: "k", ServerName: "own"}},
		},
		{``, environment{"CONSUL_HTTP_TOKEN": "env"}, endpoint.Endpoint{Address: local, Token: "env"}},
		{``, environment{"CONSUL_HTTP_TOKEN": "env", "CONSUL_HTTP_TOKEN_FILE": "f"}, endpoint.Endpoint{Address: local, TokenFile: "f"}},
		{`token = "own"`, environment{"CONSUL_HTTP_TOKEN_FILE": "f"}, endpoint.Endpoint{Address: local, Token: "own"}},
		{`token_file = "own"`, environment{"CONSUL_HTTP_TOKEN": "env"}, endpoint.Endpoint{Address: local, TokenFile: "own"}},
	} {
		got, err := DecodePlugin(parse(t, "consul { "+c.block+" }"), c.env.get)
		if err != nil || got.Consul.Endpoint != c.want {
			t.Errorf("%s with %v: got %+v, %v; want %+v", c.block, c.env, got.Consul.Endpoint, err, c.want)
		}
	}
}

func TestMetricsAddress(t *testing.T) {
	for text, want := range map[string]string{
		"9464": "127.0.0.1:9464", ":9464": ":9464", "http://10.0.0.5:9464/": "10.0.0.5:9464", "[fd00::5]:9464": "[fd00::5]:9464",
	} {
		if got, err := parseListenAddress(text); got != want || err != nil {
			t.Errorf("%s: got %q, %v; want %q", text, got, err, want)
		}
	}
}

func TestEndpointsFromTheEnvironmentAlone(t *testing.T) {
	got, err := NomadFromEnv(environment{"NOMAD_ADDR": "https://n:4646", "NOMAD_TOKEN": "t", "NOMAD_CACERT": "ca"}.get)
	if want := (endpoint.Endpoint{Address: "https://n:4646", Token: "t", TLS: endpoint.TLS{CAFile: "ca"}}); err != nil || got != want {
		t.Errorf("got %+v, %v; want %+v", got, err, want)
	}
	for want, env := range map[string]environment{
		`CONSUL_HTTP_ADDR: "a b" is not a host`: {"CONSUL_HTTP_ADDR": "a b"},
		`CONSUL_HTTP_SSL: write true or false`:  {"CONSUL_HTTP_SSL": "yes"},
		`CONSUL_CLIENT_KEY: is required`:        {"CONSUL_HTTP_SSL": "true", "CONSUL_CLIENT_CERT": "c"},
	} {
		_, err := ConsulFromEnv(env.get)
		wantError(t, want, err, want)
	}
}

func TestPluginErrorsNameTheKeyAndHoldNoSecret(t *testing.T) {
	const (
		servers = `issuer = "servers" `
		rule    = `allow { namespace = "*" job = "*" `
	)
	for text, want := range map[string]string{
		`issuer = "vault"`:                                             `issuer: "vault" is not known; write one of ["agent" "servers"]`,
		rule + `users = ["{job}"] }`:                                   `users: "{job}" holds a placeholder`,
		rule + `unveil = ["r:/srv/{job}"] }`:                           `unveil: "r:/srv/{job}" holds a placeholder`,
		`sandbox = "none" ` + rule + `unveil = ["r:/srv"] }`:           `unveil: has no effect without sandbox = "landlock"`,
		servers + rule + `ip_ranges = ["own"] }`:                       `or "{own}"`,
		`start_timeout = 60`:                                           `start_timeout: 60 has no unit`,
		`start_timeout = "0s"`:                                         `start_timeout: "0s" leaves no time`,
		`state_dir = "state"`:                                          `state_dir: "state" is not an absolute path`,
		`allow_commands = "no"`:                                        `allow_commands: write true or false`,
		`allow_users = ["*"]`:                                          `allow_users: "*" is not a user`,
		`allow_users = "nobody, www"`:                                  `is not a user; list each one`,
		`metrics_address = "localhost"`:                                `metrics_address: "localhost" is not an address`,
		`sandbox = "none" unveil_paths = ["r:/a"]`:                     `unveil_paths: has no effect without sandbox = "landlock"`,
		`allow { job = "a" services = ["a"] }`:                         `allow block 1: namespace: is required`,
		`allow { namespace = "a" services = ["a"] }`:                   `allow block 1: job: is required`,
		rule + `services = "a" }`:                                      `services: write a list in brackets`,
		rule + `}`:                                                     `grants nothing`,
		rule + `services = ["{service}"] }`:                            `services: "{service}" can match no service`,
		rule + `dns_names = ["a"] }`:                                   `dns_names: has no effect without issuer = "servers"`,
		servers + rule + `dns_names = ["{jobs}.a"] }`:                  `can match no DNS name`,
		servers + rule + `ip_ranges = ["10.0.0.5/8"] }`:                `write "10.0.0.0/8" or "10.0.0.5"`,
		servers + rule + `ip_ranges = ["10.0.0.*"] }`:                  `is not a range of addresses`,
		servers + rule + `ip_ranges = ["::ffff:10.0.0.0/104"] }`:       `is not a range of addresses`,
		`allow { namespace = "a" job = "{service}" services = ["a"] }`: `job: "{service}" holds a placeholder`,
		servers + `consul { servers = ["a:0"] }`:                       `consul.servers: "a:0" is not a host and a port`,
		servers + `consul { server_tls { key_file = 1 }}`:              `consul.server_tls.cert_file: is required`,
		`consul { transport = "grpc" }`:                                `consul.transport: has no effect without issuer = "servers"`,
		`consul { server_tls {} }`:                                     `consul.server_tls: has no effect`,
		`consul { address = "tcp://a:1" }`:                             `consul.address: the scheme "tcp" is not known`,
		`consul { address = "unix://a.sock" }`:                         `needs an absolute path`,
		`consul { address = "https://me:s3cret@a" }`:                   `consul.address: write only a host and a port`,
		`consul { address = "a:1/?token=s3cret" }`:                     `consul.address: write only a host and a port`,
		`consul { address = "http://a" ca_file = "ca" }`:               `consul.ca_file: has no effect without an https:// address`,
		`consul { token = "s3cret" token_file = "f" }`:                 `consul.token: token_file is set too`,
		`consul { token = "Bearer s3cret" }`:                           `consul.token: it holds more than a token`,
		`consul { token = ["s3cret"] }`:                                `consul.token: write one value`,
		`nomad { token = "s3cret" }`:                                   `nomad."token": unknown key`,
		`nomad { server_service_name = "n" }`:                          `nomad.server_service_name: has no effect without rejoin = true`,
		`allow { namespace = "{job}" job = "*" services = ["a"] }`:     `namespace: "{job}" holds a placeholder`,
		strings.Repeat(rule+`services = ["a"] } `, 1001):               `allow: 1001 entries are more than the limit of 1000`,
	} {
		_, err := DecodePlugin(parse(t, text), environment{}.get)
		wantError(t, text, err, want)
		if err != nil && strings.Contains(err.Error(), "s3cret") {
			t.Errorf("the error holds the secret: %v", err)
		}
	}
}

func TestCurrentTokenFollowsItsFile(t *testing.T) {
	if got, err := (endpoint.Endpoint{Token: "fixed"}).CurrentToken(); got != "fixed" || err != nil {
		t.Errorf("with no file: got %q, %v", got, err)
	}
	endpoint := endpoint.Endpoint{TokenFile: filepath.Join(t.TempDir(), "token")}
	_, err := endpoint.CurrentToken()
	wantError(t, "no file yet", err, "read token_file")
	for _, want := range []string{"first", "second"} {
		write(t, endpoint.TokenFile, "\ufeff"+want+"\r\n")
		if got, err := endpoint.CurrentToken(); got != want || err != nil {
			t.Errorf("got %q, %v; want %q", got, err, want)
		}
	}
}

func write(t *testing.T, path, content string) string {
	t.Helper()
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

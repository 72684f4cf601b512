package consul

import (
	"net/http"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
)

func withEachIssuer(t *testing.T, test func(*testing.T, *consultest.Agent, Options)) {
	t.Parallel()
	for _, issuer := range []config.Issuer{config.IssuerAgent, config.IssuerServers} {
		t.Run(string(issuer), func(t *testing.T) {
			onEachRelease(t, func(t *testing.T, a *consultest.Agent) {
				a.AddServer(consultest.ServerOptions{})
				options := agentOptions(a)
				options.Issuer = issuer
				test(t, a, options)
			})
		})
	}
}

func TestRefusalSaysWhoseTokenItWas(t *testing.T) {
	withEachIssuer(t, func(t *testing.T, a *consultest.Agent, options Options) {
		a.Grant(secret, "web")
		for _, tc := range []struct {
			token     string
			plugins   bool
			want, fix string
		}{
			{secret, false, "the task's Consul token lacks", `service "db" { policy = "write" }`},
			{secret, true, "the plugin's Consul token lacks", `service "db" { policy = "write" }`},
			{"deleted", false, "the task's token is unknown", "give the task the SecretID"},
			{"deleted", true, "the plugin's token is unknown", "the plugin's token_file"},
		} {
			request := start("db")
			request.Token, request.PluginToken, options.Settings.Token = tc.token, tc.plugins, ""
			if tc.plugins {
				options.Settings.Token = tc.token
			}
			_, err := New(options).Issue(t.Context(), request)
			wantError(t, err, tc.want)
			wantFix(t, err, tc.fix)
			if NodeFault(err) != tc.plugins || !Permanent(err) && !UnknownToken(err) {
				t.Errorf("%q is of kind %d; the node's fault: %t", err, kindOf(err), NodeFault(err))
			}
		}
	})
}

func TestConsulsOwnSettingsAreNotTheJobsMistake(t *testing.T) {
	withEachIssuer(t, func(t *testing.T, a *consultest.Agent, options Options) {
		a.SetFaults(consultest.Faults{ConnectOff: true})
		_, err := New(options).Issue(t.Context(), start("web"))
		wantFix(t, err, "connect { enabled = true }")
		if !NodeFault(err) {
			t.Errorf("%q is not the node's fault", err)
		}
	})
}

func TestSearchWithThePluginsDeadTokenIsNotBlamedOnTheTask(t *testing.T) {
	overEachTransport(t, func(t *testing.T, a *consultest.Agent, options Options) {
		addServers(a, 1)
		a.Grant(secret, "web")
		a.Grant("no rights")
		for token, want := range map[string]string{"deleted": "the plugin's token is unknown", "no rights": "the plugin's token: ACLs hide"} {
			options.Settings.Token = token
			c := run(t, options)
			_, err := c.Issue(t.Context(), start("web"))
			wantError(t, err, want)
			if !NodeFault(err) {
				t.Errorf("%q is not the node's fault", err)
			}
			if health := next(t, c.health); health.Ready || !strings.Contains(health.Reason, want) {
				t.Errorf("no task can start, yet the health is %+v", health)
			}
		}
	})
}

func TestEachRateLimitNamesItsOwnSetting(t *testing.T) {
	t.Parallel()
	for _, tc := range []struct {
		status    int
		body, fix string
	}{
		{500, "rpc error making call: Rate limit reached, try again later", "csr_max_per_second"},
		{429, "rate limit exceeded, try again later or against a different server", "limits.request_limits"},
		{503, "rate limit exceeded for operation that can only be performed by the leader, try again later", "limits.request_limits"},
		{429, "RPC rate limit exceeded", "limits.rpc_rate"},
		{429, "Your IP is issuing too many concurrent connections, please rate limit your calls", "http_max_conns_per_client"},
	} {
		_, err := clientOf(t, func(w http.ResponseWriter, _ *http.Request) { http.Error(w, tc.body, tc.status) }).Roots(t.Context())
		wantFix(t, err, tc.fix)
		if kindOf(err) != kindRateLimited {
			t.Errorf("%q is of kind %d", err, kindOf(err))
		}
	}
}

func TestClosedGRPCPortNamesTheServersAddresses(t *testing.T) {
	overEachTransport(t, func(t *testing.T, a *consultest.Agent, options Options) {
		addServers(a, 1)[0].Stop()
		_, err := New(options).Issue(t.Context(), start("web"))
		wantError(t, err, "connection refused")
		if options.Settings.Transport == config.TransportGRPC {
			wantFix(t, err, "addresses.grpc_tls")
		} else if strings.Contains(err.Error(), "gRPC") {
			t.Errorf("%q is about the other transport", err)
		}
	})
}

func TestMissingClientCertificateCarriesItsFix(t *testing.T) {
	overEachTransport(t, func(t *testing.T, a *consultest.Agent, options Options) {
		ca := consultest.NewCA(t)
		a.AddServer(consultest.ServerOptions{TLS: ca.MutualTLS(serverName)})
		options.Settings.ServerTLS = &config.TLS{CAFile: ca.TLSFiles().CAFile}
		c := run(t, options)
		_, err := c.Issue(t.Context(), start("web"))
		wantFix(t, err, "cert_file and key_file")
		if health := next(t, c.health); !strings.Contains(health.Fix, "cert_file and key_file") {
			t.Errorf("the health is %+v", health)
		}
	})
}

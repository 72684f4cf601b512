package consul

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
)

const serverName = "server.dc1.consul"

// overEachTransport runs a test with a new agent that has no servers yet, for
// each release that has the transport.
func overEachTransport(t *testing.T, test func(*testing.T, *consultest.Agent, Options)) {
	t.Parallel()
	over := func(transport config.Transport, t *testing.T, a *consultest.Agent) {
		options := agentOptions(a)
		options.Issuer, options.Settings.Transport = config.IssuerServers, transport
		test(t, a, options)
	}
	t.Run("rpc", func(t *testing.T) {
		onEachRelease(t, func(t *testing.T, a *consultest.Agent) { over(config.TransportRPC, t, a) })
	})
	t.Run("grpc", func(t *testing.T) {
		t.Parallel()
		over(config.TransportGRPC, t, consultest.NewAgent(t))
	})
}

func addServers(a *consultest.Agent, count int) (servers []*consultest.Server) {
	for range count {
		servers = append(servers, a.AddServer(consultest.ServerOptions{}))
	}
	return servers
}

func addressOf(s *consultest.Server, options Options) string {
	if options.Settings.Transport == config.TransportGRPC {
		return s.GRPCAddr
	}
	return s.RPCAddr
}

func TestServersSignANewKeyWithTheWantedNames(t *testing.T) {
	overEachTransport(t, func(t *testing.T, a *consultest.Agent, options Options) {
		servers := addServers(a, 3)
		c, keys := New(options), map[string]bool{}
		for _, keyType := range []identity.KeyType{identity.EC256, identity.EC256, identity.EC384, identity.RSA2048} {
			request := start("web")
			request.Spec.KeyType, request.Spec.DNSNames = keyType, []string{"web.service.consul"}
			request.Spec.IPAddresses = []netip.Addr{netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("2001:db8::1")}
			keys[string(mustIssue(t, c, a, request).KeyPEM())] = true
		}
		if len(keys) != 4 {
			t.Errorf("four certificates have %d keys", len(keys))
		}
		for _, server := range servers {
			if !slices.Contains(server.Tokens(), secret) {
				t.Errorf("%s got none of the load", server.RPCAddr)
			}
		}
	})
}

func TestAnswerMustBeWhatWasAskedFor(t *testing.T) {
	overEachTransport(t, func(t *testing.T, a *consultest.Agent, options Options) {
		addServers(a, 1)
		for want, faults := range map[string]consultest.Faults{
			"does not match": {Leaf: consultest.WrongKey},
			"svc/not-web":    {Leaf: consultest.OtherService},
			"large":          {LeafReply: consultest.Oversized},
		} {
			a.SetFaults(faults)
			_, err := New(options).Issue(t.Context(), start("web"))
			wantError(t, err, want)
		}
	})
}

func TestRequestWithoutAServiceIdentityIsNeverSent(t *testing.T) {
	overEachTransport(t, func(t *testing.T, a *consultest.Agent, options Options) {
		server := addServers(a, 1)[0]
		for _, service := range []string{"", "a/b"} {
			_, err := New(options).Issue(t.Context(), start(service))
			wantError(t, err, "not a service's identity")
		}
		if len(server.Tokens()) > 0 {
			t.Error("a request reached the server")
		}
	})
}

func TestSigningFailsOverAndFindsReplacements(t *testing.T) {
	overEachTransport(t, func(t *testing.T, a *consultest.Agent, options Options) {
		servers, c := addServers(a, 3), New(options)
		mustIssue(t, c, a, start("web"))
		servers[0].Stop()
		servers[1].Silence()
		for range 3 {
			mustIssue(t, c, a, start("web"))
		}
		if got, want := c.Servers(), []string{addressOf(servers[2], options)}; !slices.Equal(got, want) {
			t.Errorf("the list is %v, want %v", got, want)
		}
		servers[1].Stop()
		servers[2].Stop()
		_, err := c.Issue(t.Context(), start("web"))
		wantError(t, err, addressOf(servers[2], options), "connection refused")

		addServers(a, 1)
		mustIssue(t, c, a, start("web"))
	})
}

func TestLeadersRefusalIsNotTriedElsewhere(t *testing.T) {
	overEachTransport(t, func(t *testing.T, a *consultest.Agent, options Options) {
		servers, c := addServers(a, 3), New(options)
		a.Grant(secret, "web")
		asked := 0
		issue := func(request Request) error {
			asked++
			_, err := c.Issue(t.Context(), request)
			return err
		}
		if err := issue(start("db")); !Permanent(err) {
			t.Errorf("a denial gave %v", err)
		}
		unknown := start("web")
		unknown.Token = "deleted"
		if err := issue(unknown); !UnknownToken(err) {
			t.Errorf("a deleted token gave %v", err)
		}
		if got := len(servers[0].Tokens()) + len(servers[1].Tokens()) + len(servers[2].Tokens()); got != asked {
			t.Errorf("%d calls made %d requests", asked, got)
		}
	})
}

func TestRateLimitIsWaitedOut(t *testing.T) {
	overEachTransport(t, func(t *testing.T, a *consultest.Agent, options Options) {
		addServers(a, 2)
		a.SetFaults(consultest.Faults{SignsPerSecond: 1})
		var refusals atomic.Int32
		options.OnRequest = func(_ string, err error) {
			if kindOf(err) == kindRateLimited {
				refusals.Add(1)
			}
		}
		c := New(options)
		eventually(t, "a refusal", func() bool {
			mustIssue(t, c, a, start("web"))
			return refusals.Load() > 0
		})
		if got := c.Servers(); len(got) != 2 {
			t.Errorf("the limit cost a server its place: %v", got)
		}
	})
}

func TestTokenGoesOnlyToAVerifiedServer(t *testing.T) {
	overEachTransport(t, func(t *testing.T, _ *consultest.Agent, options Options) {
		ca := consultest.NewCA(t)
		files := ca.TLSFiles("client.dc1.consul")
		mutual := consultest.ServerOptions{TLS: ca.MutualTLS(serverName)}
		for name, tc := range map[string]struct {
			server   consultest.ServerOptions
			settings *config.TLS
			want     string
		}{
			"verified":              {mutual, &files, ""},
			"another CA":            {consultest.ServerOptions{TLS: consultest.NewCA(t).MutualTLS(serverName)}, &files, "check ca_file"},
			"a client's name":       {consultest.ServerOptions{TLS: ca.MutualTLS("client.dc1.consul", "127.0.0.1")}, &files, "server_name"},
			"plain server":          {consultest.ServerOptions{}, &files, "speak TLS"},
			"no client certificate": {mutual, &config.TLS{CAFile: files.CAFile}, "cert_file and key_file"},
			"no server_tls":         {mutual, nil, "in clear text; add a server_tls block"},
			"missing file":          {mutual, &config.TLS{CAFile: files.CAFile + ".gone"}, "server_tls: read ca_file"},
		} {
			t.Run(name, func(t *testing.T) {
				a := consultest.NewAgent(t)
				server := a.AddServer(tc.server)
				options.Settings.Address, options.Settings.ServerTLS = "http://"+a.Addr, tc.settings
				c := New(options)
				if tc.want == "" {
					mustIssue(t, c, a, start("web"))
					return
				}
				_, err := c.Issue(t.Context(), start("web"))
				wantError(t, err, tc.want)

				// Once more, as if the server had changed since its probe.
				c.servers.datacenter, c.servers.addresses = consultest.Datacenter, []string{addressOf(server, options)}
				_, err = c.Issue(t.Context(), start("web"))
				wantError(t, err)
				if len(server.Tokens()) > 0 {
					t.Error("the server received the token")
				}
			})
		}
	})
}

func TestDiscoveryUsesThePluginsTokenElseTheTasks(t *testing.T) {
	t.Parallel()
	for _, pluginToken := range []string{"plugin", ""} {
		a := consultest.NewAgent(t)
		server := addServers(a, 1)[0]
		a.Grant("plugin", "other")
		a.Grant(secret, "web")
		options := agentOptions(a)
		options.Issuer, options.Settings.Token = config.IssuerServers, pluginToken
		mustIssue(t, New(options), a, start("web"))
		if got, want := a.Requests("members")[0].Token, cmp.Or(pluginToken, secret); got != want {
			t.Errorf("discovery used the token %q, want %q", got, want)
		}
		if got := server.Tokens(); !slices.Equal(got, []string{secret}) {
			t.Errorf("the signing used the tokens %q, want the task's", got)
		}
	}
}

func TestListEmptiedByACLsIsExplainedAndErasesNothing(t *testing.T) {
	overEachTransport(t, func(t *testing.T, a *consultest.Agent, options Options) {
		addServers(a, 2)
		a.Grant("no rights")
		a.Grant(secret, "web")
		c := run(t, options)
		if health := next(t, c.health); !health.Ready {
			t.Errorf("a list that ACLs emptied made the driver unhealthy: %s", health.Reason)
		}
		_, err := c.Datacenter(t.Context(), "no rights")
		wantError(t, err, "ACLs hide", "node_prefix")

		mustIssue(t, c.Client, a, start("web"))
		wantError(t, c.discover(t.Context(), "no rights"), "ACLs hide")
		a.SetFaults(consultest.Faults{TooManyRequests: true})
		wantError(t, c.discover(t.Context(), secret), "429")
		if got := c.Servers(); len(got) != 2 {
			t.Errorf("the list is %v, want both servers kept", got)
		}
	})
}

func TestHealthNeedsAReachableServer(t *testing.T) {
	overEachTransport(t, func(t *testing.T, a *consultest.Agent, options Options) {
		addServers(a, 1)[0].Stop()
		c := run(t, options)
		if health := next(t, c.health); health.Ready || !strings.Contains(health.Reason, "no server is reachable") {
			t.Errorf("with no server the health is %+v", health)
		}
		server := addServers(a, 1)[0]
		eventually(t, "a ready verdict", func() bool { return next(t, c.health).Ready })
		if got := c.Servers(); !slices.Equal(got, []string{addressOf(server, options)}) {
			t.Errorf("the list is %v", got)
		}
	})
}

func TestConfiguredServersReplaceDiscovery(t *testing.T) {
	t.Parallel()
	a := consultest.NewAgent(t)
	ours, listed := a.AddServer(consultest.ServerOptions{}), a.AddServer(consultest.ServerOptions{})
	foreign := a.AddServer(consultest.ServerOptions{Home: "dc2", Federated: true})
	a.AddMember(api.AgentMember{Name: ours.RPCAddr}) // no longer listed
	options := agentOptions(a)
	byName := strings.Replace(ours.RPCAddr, "127.0.0.1", "localhost", 1)
	options.Issuer, options.Settings.Servers = config.IssuerServers, []string{byName, foreign.RPCAddr}
	c := New(options)
	mustIssue(t, c, a, start("web"))
	if got := c.Servers(); !slices.Equal(got, []string{byName}) || len(listed.Tokens()) > 0 {
		t.Errorf("the list is %v, want only %s", got, byName)
	}
}

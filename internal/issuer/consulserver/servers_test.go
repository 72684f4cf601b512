package consulserver

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/endpoint"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer/issuertest"
)

// overEachTransport runs a test with a new agent that has no servers yet, for
// each release that has the transport.
func overEachTransport(t *testing.T, test func(*testing.T, *consultest.Agent, issuer.Options)) {
	t.Parallel()
	over := func(transport config.Transport, t *testing.T, a *consultest.Agent) {
		options := issuertest.OptionsFor(a)
		options.Issuer, options.Consul.Transport = config.IssuerServers, transport
		test(t, a, options)
	}
	t.Run("rpc", func(t *testing.T) {
		issuertest.OnEachRelease(t, func(t *testing.T, a *consultest.Agent) { over(config.TransportRPC, t, a) })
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

func addressOf(s *consultest.Server, options issuer.Options) string {
	if options.Consul.Transport == config.TransportGRPC {
		return s.GRPCAddr
	}
	return s.RPCAddr
}

func TestServersSignANewKeyWithTheWantedNames(t *testing.T) {
	overEachTransport(t, func(t *testing.T, a *consultest.Agent, options issuer.Options) {
		servers := addServers(a, 3)
		c, keys := newSigner(options), map[string]bool{}
		for _, keyType := range []identity.KeyType{identity.EC256, identity.EC256, identity.EC384, identity.RSA2048} {
			request := issuertest.Start("web")
			request.Spec.KeyType, request.Spec.DNSNames = keyType, []string{"web.service.consul"}
			request.Spec.IPAddresses = []netip.Addr{netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("2001:db8::1")}
			keys[string(issuertest.MustIssue(t, c, a, request).KeyPEM())] = true
		}
		if len(keys) != 4 {
			t.Errorf("four certificates have %d keys", len(keys))
		}
		for _, server := range servers {
			if !slices.Contains(server.Tokens(), issuertest.Secret) {
				t.Errorf("%s got none of the load", server.RPCAddr)
			}
		}
	})
}

func TestAnswerMustBeWhatWasAskedFor(t *testing.T) {
	overEachTransport(t, func(t *testing.T, a *consultest.Agent, options issuer.Options) {
		addServers(a, 1)
		for want, faults := range map[string]consultest.Faults{
			"does not match": {Leaf: consultest.WrongKey},
			"svc/not-web":    {Leaf: consultest.OtherService},
			"large":          {LeafReply: consultest.Oversized},
		} {
			a.SetFaults(faults)
			_, err := newSigner(options).Issue(t.Context(), issuertest.Start("web"))
			issuertest.WantError(t, err, want)
		}
	})
}

func TestRequestWithoutAServiceIdentityIsNeverSent(t *testing.T) {
	overEachTransport(t, func(t *testing.T, a *consultest.Agent, options issuer.Options) {
		server := addServers(a, 1)[0]
		for _, service := range []string{"", "a/b"} {
			_, err := newSigner(options).Issue(t.Context(), issuertest.Start(service))
			issuertest.WantError(t, err, "not a service's identity")
		}
		if len(server.Tokens()) > 0 {
			t.Error("a request reached the server")
		}
	})
}

func TestSigningFailsOverAndFindsReplacements(t *testing.T) {
	overEachTransport(t, func(t *testing.T, a *consultest.Agent, options issuer.Options) {
		servers, c := addServers(a, 3), newSigner(options)
		issuertest.MustIssue(t, c, a, issuertest.Start("web"))
		servers[0].Stop()
		servers[1].Silence()
		for range 3 {
			issuertest.MustIssue(t, c, a, issuertest.Start("web"))
		}
		if got, want := c.Servers(), []string{addressOf(servers[2], options)}; !slices.Equal(got, want) {
			t.Errorf("the list is %v, want %v", got, want)
		}
		servers[1].Stop()
		servers[2].Stop()
		_, err := c.Issue(t.Context(), issuertest.Start("web"))
		issuertest.WantError(t, err, addressOf(servers[2], options), "connection refused")

		addServers(a, 1)
		issuertest.MustIssue(t, c, a, issuertest.Start("web"))
	})
}

func TestLeadersRefusalIsNotTriedElsewhere(t *testing.T) {
	overEachTransport(t, func(t *testing.T, a *consultest.Agent, options issuer.Options) {
		servers, c := addServers(a, 3), newSigner(options)
		a.Grant(issuertest.Secret, "web")
		asked := 0
		issue := func(request issuer.Request) error {
			asked++
			_, err := c.Issue(t.Context(), request)
			return err
		}
		if err := issue(issuertest.Start("db")); !issuer.IsRefused(err) {
			t.Errorf("a denial gave %v", err)
		}
		unknown := issuertest.Start("web")
		unknown.Token = "deleted"
		if err := issue(unknown); !consul.IsUnknownToken(err) {
			t.Errorf("a deleted token gave %v", err)
		}
		if got := len(servers[0].Tokens()) + len(servers[1].Tokens()) + len(servers[2].Tokens()); got != asked {
			t.Errorf("%d calls made %d requests", asked, got)
		}
	})
}

func TestRateLimitIsWaitedOut(t *testing.T) {
	overEachTransport(t, func(t *testing.T, a *consultest.Agent, options issuer.Options) {
		addServers(a, 2)
		a.SetFaults(consultest.Faults{SignsPerSecond: 1})
		var refusals atomic.Int32
		options.OnRequest = func(_ string, err error) {
			if consul.IsRateLimited(err) {
				refusals.Add(1)
			}
		}
		c := newSigner(options)
		issuertest.Eventually(t, "a refusal", func() bool {
			issuertest.MustIssue(t, c, a, issuertest.Start("web"))
			return refusals.Load() > 0
		})
		if got := c.Servers(); len(got) != 2 {
			t.Errorf("the limit cost a server its place: %v", got)
		}
	})
}

func TestTokenGoesOnlyToAVerifiedServer(t *testing.T) {
	overEachTransport(t, func(t *testing.T, _ *consultest.Agent, options issuer.Options) {
		ca := consultest.NewCA(t)
		files := ca.TLSFiles("client.dc1.consul")
		mutual := consultest.ServerOptions{TLS: ca.MutualTLS(issuertest.ServerName)}
		for name, tc := range map[string]struct {
			server   consultest.ServerOptions
			settings *endpoint.TLS
			want     string
		}{
			"verified":              {mutual, &files, ""},
			"another CA":            {consultest.ServerOptions{TLS: consultest.NewCA(t).MutualTLS(issuertest.ServerName)}, &files, "check ca_file"},
			"a client's name":       {consultest.ServerOptions{TLS: ca.MutualTLS("client.dc1.consul", "127.0.0.1")}, &files, "server_name"},
			"plain server":          {consultest.ServerOptions{}, &files, "speak TLS"},
			"no client certificate": {mutual, &endpoint.TLS{CAFile: files.CAFile}, "cert_file and key_file"},
			"no server_tls":         {mutual, nil, "in clear text; add a server_tls block"},
			"missing file":          {mutual, &endpoint.TLS{CAFile: files.CAFile + ".gone"}, "server_tls: read ca_file"},
		} {
			t.Run(name, func(t *testing.T) {
				a := consultest.NewAgent(t)
				server := a.AddServer(tc.server)
				options.Consul.Address, options.Consul.ServerTLS = "http://"+a.Addr, tc.settings
				c := newSigner(options)
				if tc.want == "" {
					issuertest.MustIssue(t, c, a, issuertest.Start("web"))
					return
				}
				_, err := c.Issue(t.Context(), issuertest.Start("web"))
				issuertest.WantError(t, err, tc.want)

				// Once more, as if the server had changed since its probe.
				c.servers.datacenter, c.servers.addresses = consultest.Datacenter, []string{addressOf(server, options)}
				_, err = c.Issue(t.Context(), issuertest.Start("web"))
				issuertest.WantError(t, err)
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
		a.Grant(issuertest.Secret, "web")
		options := issuertest.OptionsFor(a)
		options.Issuer, options.Consul.Token = config.IssuerServers, pluginToken
		issuertest.MustIssue(t, newSigner(options), a, issuertest.Start("web"))
		if got, want := a.Requests("members")[0].Token, cmp.Or(pluginToken, issuertest.Secret); got != want {
			t.Errorf("discovery used the token %q, want %q", got, want)
		}
		if got := server.Tokens(); !slices.Equal(got, []string{issuertest.Secret}) {
			t.Errorf("the signing used the tokens %q, want the task's", got)
		}
	}
}

func TestListEmptiedByACLsIsExplainedAndErasesNothing(t *testing.T) {
	overEachTransport(t, func(t *testing.T, a *consultest.Agent, options issuer.Options) {
		addServers(a, 2)
		a.Grant("no rights")
		a.Grant(issuertest.Secret, "web")
		c := run(t, options)
		if health := issuertest.Next(t, c.reports.Health); !health.Ready {
			t.Errorf("a list that ACLs emptied made the driver unhealthy: %s", health.Reason)
		}
		_, err := c.Datacenter(t.Context(), "no rights")
		issuertest.WantError(t, err, "ACLs hide", "node_prefix")

		issuertest.MustIssue(t, c, a, issuertest.Start("web"))
		issuertest.WantError(t, c.discover(t.Context(), "no rights"), "ACLs hide")
		a.SetFaults(consultest.Faults{TooManyRequests: true})
		issuertest.WantError(t, c.discover(t.Context(), issuertest.Secret), "429")
		if got := c.Servers(); len(got) != 2 {
			t.Errorf("the list is %v, want both servers kept", got)
		}
	})
}

func TestHealthNeedsAReachableServer(t *testing.T) {
	overEachTransport(t, func(t *testing.T, a *consultest.Agent, options issuer.Options) {
		addServers(a, 1)[0].Stop()
		c := run(t, options)
		if health := issuertest.Next(t, c.reports.Health); health.Ready || !strings.Contains(health.Reason, "no server is reachable") {
			t.Errorf("with no server the health is %+v", health)
		}
		server := addServers(a, 1)[0]
		issuertest.Eventually(t, "a ready verdict", func() bool { return issuertest.Next(t, c.reports.Health).Ready })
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
	options := issuertest.OptionsFor(a)
	byName := strings.Replace(ours.RPCAddr, "127.0.0.1", "localhost", 1)
	options.Issuer, options.Consul.Servers = config.IssuerServers, []string{byName, foreign.RPCAddr}
	c := newSigner(options)
	issuertest.MustIssue(t, c, a, issuertest.Start("web"))
	if got := c.Servers(); !slices.Equal(got, []string{byName}) || len(listed.Tokens()) > 0 {
		t.Errorf("the list is %v, want only %s", got, byName)
	}
}

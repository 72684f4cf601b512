package consulserver

import (
	"bytes"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/endpoint"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer/issuertest"
)

func TestNoServerCountsWhileNoneAnswers(t *testing.T) {
	overEachTransport(t, func(t *testing.T, a *consultest.Agent, options issuer.Options) {
		server, c := addServers(a, 1)[0], run(t, options)
		c.reports.WaitReady(t)
		if got := c.Servers(); len(got) != 1 {
			t.Fatalf("the list is %v", got)
		}
		server.Stop()
		a.SetFaults(consultest.Faults{NoServers: true})
		stopped := time.Now()
		issuertest.Eventually(t, "an empty list", func() bool { return len(c.Servers()) == 0 })
		if took := time.Since(stopped); took > consul.CheckInterval/4 {
			t.Errorf("that took %s", took)
		}
		addServers(a, 1)
		a.SetFaults(consultest.Faults{})
		issuertest.Eventually(t, "the new server", func() bool { return len(c.Servers()) == 1 })
	})
}

func TestListedServersWithoutTLSAreWarnedOf(t *testing.T) {
	t.Parallel()
	a := consultest.NewAgent(t)
	listed := []string{a.AddServer(consultest.ServerOptions{}).RPCAddr}
	for _, tc := range []struct {
		servers []string
		tls     *endpoint.TLS
		warned  bool
	}{{listed, nil, true}, {listed, &endpoint.TLS{}, false}, {nil, nil, false}} {
		var log bytes.Buffer
		var mu sync.Mutex
		options := issuertest.OptionsFor(a)
		options.Logger = hclog.New(&hclog.LoggerOptions{Output: &log, Mutex: &mu})
		options.Issuer, options.Consul.Servers, options.Consul.ServerTLS = config.IssuerServers, tc.servers, tc.tls
		issuertest.Next(t, run(t, options).reports.Health)
		mu.Lock()
		if strings.Contains(log.String(), "clear text") != tc.warned {
			t.Errorf("%+v: the log is %q", tc, log.String())
		}
		mu.Unlock()
	}
}

func TestSearchWithThePluginsDeadTokenIsNotBlamedOnTheTask(t *testing.T) {
	overEachTransport(t, func(t *testing.T, a *consultest.Agent, options issuer.Options) {
		addServers(a, 1)
		a.Grant(issuertest.Secret, "web")
		a.Grant("no rights")
		for token, want := range map[string]string{"deleted": "the plugin's token is unknown", "no rights": "the plugin's token: ACLs hide"} {
			options.Consul.Token = token
			c := run(t, options)
			_, err := c.Issue(t.Context(), issuertest.Start("web"))
			issuertest.WantError(t, err, want)
			if !issuer.IsNodeFault(err) {
				t.Errorf("%q is not the node's fault", err)
			}
			if health := issuertest.Next(t, c.reports.Health); health.Ready || !strings.Contains(health.Reason, want) {
				t.Errorf("no task can start, yet the health is %+v", health)
			}
		}
	})
}

func TestClosedGRPCPortNamesTheServersAddresses(t *testing.T) {
	overEachTransport(t, func(t *testing.T, a *consultest.Agent, options issuer.Options) {
		addServers(a, 1)[0].Stop()
		_, err := newSigner(options).Issue(t.Context(), issuertest.Start("web"))
		issuertest.WantError(t, err, "connection refused")
		if options.Consul.Transport == config.TransportGRPC {
			issuertest.WantFix(t, err, "addresses.grpc_tls")
		} else if strings.Contains(err.Error(), "gRPC") {
			t.Errorf("%q is about the other transport", err)
		}
	})
}

func TestMissingClientCertificateCarriesItsFix(t *testing.T) {
	overEachTransport(t, func(t *testing.T, a *consultest.Agent, options issuer.Options) {
		ca := consultest.NewCA(t)
		a.AddServer(consultest.ServerOptions{TLS: ca.MutualTLS(issuertest.ServerName)})
		options.Consul.ServerTLS = &endpoint.TLS{CAFile: ca.TLSFiles().CAFile}
		c := run(t, options)
		_, err := c.Issue(t.Context(), issuertest.Start("web"))
		issuertest.WantFix(t, err, "cert_file and key_file")
		if health := issuertest.Next(t, c.reports.Health); !strings.Contains(health.Fix, "cert_file and key_file") {
			t.Errorf("the health is %+v", health)
		}
	})
}

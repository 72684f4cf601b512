package issuer_test

import (
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consulapi"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer/issuertest"
)

func withEachIssuer(t *testing.T, test func(*testing.T, *consultest.Agent, issuer.Options)) {
	t.Parallel()
	for _, name := range []config.Issuer{config.IssuerAgent, config.IssuerServers} {
		t.Run(string(name), func(t *testing.T) {
			issuertest.OnEachRelease(t, func(t *testing.T, a *consultest.Agent) {
				a.AddServer(consultest.ServerOptions{})
				options := issuertest.OptionsFor(a)
				options.Issuer = name
				test(t, a, options)
			})
		})
	}
}

func TestRefusalSaysWhoseTokenItWas(t *testing.T) {
	withEachIssuer(t, func(t *testing.T, a *consultest.Agent, options issuer.Options) {
		a.Grant(issuertest.Secret, "web")
		for _, tc := range []struct {
			token     string
			plugins   bool
			want, fix string
		}{
			{issuertest.Secret, false, "the task's Consul token lacks", `service "db" { policy = "write" }`},
			{issuertest.Secret, true, "the plugin's Consul token lacks", `service "db" { policy = "write" }`},
			{"deleted", false, "the task's token is unknown", "give the task the SecretID"},
			{"deleted", true, "the plugin's token is unknown", "the plugin's token_file"},
		} {
			request := issuertest.Start("db")
			request.Token, request.PluginToken, options.Consul.Token = tc.token, tc.plugins, ""
			if tc.plugins {
				options.Consul.Token = tc.token
			}
			_, err := New(options).Issue(t.Context(), request)
			issuertest.WantError(t, err, tc.want)
			issuertest.WantFix(t, err, tc.fix)
			if issuer.IsNodeFault(err) != tc.plugins || !issuer.IsRefused(err) {
				t.Errorf("%q is a refusal: %t; the node's fault: %t", err, issuer.IsRefused(err), issuer.IsNodeFault(err))
			}
		}
	})
}

func TestConsulsOwnSettingsAreNotTheJobsMistake(t *testing.T) {
	withEachIssuer(t, func(t *testing.T, a *consultest.Agent, options issuer.Options) {
		a.SetFaults(consultest.Faults{ConnectOff: true})
		_, err := New(options).Issue(t.Context(), issuertest.Start("web"))
		issuertest.WantFix(t, err, "connect { enabled = true }")
		if !issuer.IsNodeFault(err) {
			t.Errorf("%q is not the node's fault", err)
		}
	})
}

func TestManyStartsStayWithinTheConnectionLimit(t *testing.T) {
	t.Parallel()
	for _, name := range []config.Issuer{config.IssuerAgent, config.IssuerServers} {
		t.Run(string(name), func(t *testing.T) {
			t.Parallel()
			a := consultest.NewAgent(t)
			a.AddServer(consultest.ServerOptions{})
			a.SetFaults(consultest.Faults{LeafDelay: 10 * time.Millisecond})
			options := issuertest.OptionsFor(a)
			options.Issuer = name
			c := run(t, options)
			var wg sync.WaitGroup
			for i := range 250 {
				wg.Go(func() {
					if _, err := c.ConfirmRoots(t.Context()); err != nil {
						t.Error(err)
					}
					if _, err := c.Issue(t.Context(), issuertest.Start(fmt.Sprint("service", i))); err != nil {
						t.Error(err)
					}
				})
			}
			wg.Wait()
			if peak := a.PeakConnections(); peak > consulapi.MaxConnections || peak < 2 {
				t.Errorf("at most %d connections were open, want 2 to %d", peak, consulapi.MaxConnections)
			}
		})
	}
}

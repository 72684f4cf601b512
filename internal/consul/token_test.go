package consul

import (
	"strings"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer/issuertest"
)

func TestOutageIsNotBlamedOnThePluginsToken(t *testing.T) {
	issuertest.OnEachRelease(t, func(t *testing.T, a *consultest.Agent) {
		a.Grant(issuertest.Secret, "web")
		a.SetFaults(consultest.Faults{NoServers: true})
		options := issuertest.OptionsFor(a)
		options.Consul.Token, options.Rules = issuertest.Secret, []config.Rule{{Namespace: "default", Job: "web", Services: []string{"web"}}}
		if err := New(options).checkToken(t.Context()); err != nil {
			t.Error(err)
		}
	})
}

func TestDeletedPluginTokenIsNoticedUnaskedWithinAMinute(t *testing.T) {
	t.Parallel()
	a := consultest.NewAgent(t)
	a.Grant(issuertest.Secret, "web")
	options := issuertest.OptionsFor(a)
	options.Consul.Token, options.Rules = issuertest.Secret, []config.Rule{{Namespace: "default", Job: "web", Services: []string{"web"}}}
	optional := run(t, options)
	options.RequireRule = true
	required := run(t, options)
	optional.reports.WaitFor(t, issuertest.Healthy)
	required.reports.WaitFor(t, issuertest.Healthy)

	a.Revoke(issuertest.Secret)
	deleted := time.Now()
	if health := required.reports.WaitFor(t, issuertest.Unready); time.Since(deleted) > time.Minute || !strings.Contains(health.Fix, "token_file") {
		t.Errorf("after %s the health is %+v", time.Since(deleted), health)
	}
	if health := issuertest.Next(t, optional.reports.Health); !health.Ready || !strings.Contains(health.Impaired, "the plugin's token") {
		t.Errorf("where tasks may bring their own tokens, the health is %+v", health)
	}

	a.Grant(issuertest.Secret, "web")
	optional.reports.WaitFor(t, issuertest.Healthy)
	required.reports.WaitFor(t, issuertest.Healthy)
}

package issuer_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer/issuertest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestHealthFollowsThePluginsToken(t *testing.T) {
	withEachIssuer(t, func(t *testing.T, a *consultest.Agent, options issuer.Options) {
		a.Grant(issuertest.Secret, "web")
		a.Grant("other", "other")
		for _, tc := range []struct {
			token            string // "" for no file
			rules            []config.Rule
			required         bool
			reason, impaired string
		}{
			{issuertest.Secret, ruleFor("{job}", "db"), true, "", ""},
			{"deleted", ruleFor("web"), true, "the plugin's token is unknown", ""},
			{"", ruleFor("web"), true, "read token_file", ""},
			{"other", ruleFor("{job}", "db"), true, "the plugin's Consul token lacks", ""},
			{"other", ruleFor("web", "o*"), true, "", ""},
			{"other", ruleFor("web"), false, "", "the plugin's Consul token lacks"},
		} {
			options.Rules, options.RequireRule = tc.rules, tc.required
			options.Consul.TokenFile = filepath.Join(t.TempDir(), "token")
			if tc.token != "" {
				testkit.Must(t, os.WriteFile(options.Consul.TokenFile, []byte(tc.token), 0o600))
			}
			health := run(t, options).reports.WaitFor(t, func(h issuertest.Health) bool { return tc.impaired == "" || issuertest.Impaired(h) })
			if health.Ready != (tc.reason == "") || !strings.Contains(health.Reason, tc.reason) ||
				issuertest.Impaired(health) != (tc.impaired != "") || !strings.Contains(health.Impaired, tc.impaired) {
				t.Errorf("%+v: the health is %+v", tc, health)
			}
		}
	})
}

func ruleFor(services ...string) []config.Rule {
	return []config.Rule{{Namespace: "default", Job: "web", Services: services}}
}

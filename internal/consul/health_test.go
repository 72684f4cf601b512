package consul

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func ruleFor(services ...string) []config.Rule {
	return []config.Rule{{Namespace: "default", Job: "web", Services: services}}
}

func TestHealthFollowsThePluginsToken(t *testing.T) {
	withEachIssuer(t, func(t *testing.T, a *consultest.Agent, options Options) {
		a.Grant(secret, "web")
		a.Grant("other", "other")
		for _, tc := range []struct {
			token            string // "" for no file
			rules            []config.Rule
			required         bool
			reason, impaired string
		}{
			{secret, ruleFor("{job}", "db"), true, "", ""},
			{"deleted", ruleFor("web"), true, "the plugin's token is unknown", ""},
			{"", ruleFor("web"), true, "read token_file", ""},
			{"other", ruleFor("{job}", "db"), true, "the plugin's Consul token lacks", ""},
			{"other", ruleFor("web", "o*"), true, "", ""},
			{"other", ruleFor("web"), false, "", "the plugin's Consul token lacks"},
		} {
			options.Rules, options.RequireRule = tc.rules, tc.required
			options.Settings.TokenFile = filepath.Join(t.TempDir(), "token")
			if tc.token != "" {
				testkit.Must(t, os.WriteFile(options.Settings.TokenFile, []byte(tc.token), 0o600))
			}
			health := run(t, options).waitFor(t, func(h Health) bool { return tc.impaired == "" || impaired(h) })
			if health.Ready != (tc.reason == "") || !strings.Contains(health.Reason, tc.reason) ||
				impaired(health) != (tc.impaired != "") || !strings.Contains(health.Impaired, tc.impaired) {
				t.Errorf("%+v: the health is %+v", tc, health)
			}
		}
	})
}

func TestDeletedPluginTokenIsNoticedUnaskedWithinAMinute(t *testing.T) {
	t.Parallel()
	a := consultest.NewAgent(t)
	a.Grant(secret, "web")
	options := agentOptions(a)
	options.Settings.Token, options.Rules = secret, ruleFor("web")
	optional := run(t, options)
	options.RequireRule = true
	required := run(t, options)
	optional.waitFor(t, flawless)
	required.waitFor(t, flawless)

	a.Revoke(secret)
	deleted := time.Now()
	if health := required.waitFor(t, unready); time.Since(deleted) > time.Minute || !strings.Contains(health.Fix, "token_file") {
		t.Errorf("after %s the health is %+v", time.Since(deleted), health)
	}
	if health := next(t, optional.health); !health.Ready || !strings.Contains(health.Impaired, "the plugin's token") {
		t.Errorf("where tasks may bring their own tokens, the health is %+v", health)
	}

	a.Grant(secret, "web")
	optional.waitFor(t, flawless)
	required.waitFor(t, flawless)
}

func TestOutageIsNotBlamedOnThePluginsToken(t *testing.T) {
	onEachRelease(t, func(t *testing.T, a *consultest.Agent) {
		a.Grant(secret, "web")
		a.SetFaults(consultest.Faults{NoServers: true})
		options := agentOptions(a)
		options.Settings.Token, options.Rules = secret, ruleFor("web")
		if err := New(options).checkToken(t.Context()); err != nil {
			t.Error(err)
		}
	})
}

func TestStaleAgentIsNoticedUnaskedUntilItRestarts(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		upset func(*consultest.CA, consultest.Snapshot)
		ready bool
		want  string
	}{
		"restore": {(*consultest.CA).Restore, true, `service "web"`},
		"rebuild": {func(ca *consultest.CA, _ consultest.Snapshot) { ca.Rebuild() }, false, "rebuilt"},
	} {
		t.Run(name, func(t *testing.T) {
			onEachRelease(t, func(t *testing.T, a *consultest.Agent) {
				snapshot := a.CA.Snapshot()
				a.CA.Rotate(false)
				c := run(t, agentOptions(a))
				c.waitFor(t, flawless)
				mustIssue(t, c.Client, a, start("web"))
				eventually(t, "the watch", func() bool { return len(a.Requests("roots")) > 1 })

				tc.upset(a.CA, snapshot)
				health := c.waitFor(t, func(h Health) bool { return !flawless(h) })
				if health.Ready != tc.ready || !strings.Contains(health.Reason+health.Impaired, tc.want) || health.Fix+health.ImpairedFix != restartAgent {
					t.Errorf("the health is %+v", health)
				}

				a.ForgetLeaves()
				c.waitFor(t, flawless)
				mustIssue(t, c.Client, a, start("web"))
			})
		})
	}
}

func TestStaleAgentIsNoticedAtAFailedRequest(t *testing.T) {
	onEachRelease(t, func(t *testing.T, a *consultest.Agent) {
		snapshot := a.CA.Snapshot()
		a.CA.Rotate(false)
		mustIssue(t, New(agentOptions(a)), a, start("web")) // by an earlier plugin
		a.CA.Restore(snapshot)

		c := New(agentOptions(a))
		_, err := c.Roots(t.Context())
		testkit.Must(t, err)
		_, err = c.Issue(t.Context(), start("web"))
		testkit.Must(t, err)
		wantFix(t, c.checkCache(t.Context()), restartAgent)

		a.ForgetLeaves()
		a.SetFaults(consultest.Faults{OldTrustDomain: true})
		_, err = c.Issue(t.Context(), start("db"))
		wantFix(t, err, restartAgent)
		wantError(t, c.checkCache(t.Context()), "rebuilt")
	})
}

func TestRotationIsNotTakenForAStaleAgent(t *testing.T) {
	onEachRelease(t, func(t *testing.T, a *consultest.Agent) {
		c := New(agentOptions(a))
		_, err := c.Roots(t.Context())
		testkit.Must(t, err)
		a.CA.Rotate(false) // which the client's roots do not show yet
		mustIssue(t, c, a, start("web"))
		if err := c.checkCache(t.Context()); err != nil {
			t.Error(err)
		}
	})
}

func TestNoServerCountsWhileNoneAnswers(t *testing.T) {
	overEachTransport(t, func(t *testing.T, a *consultest.Agent, options Options) {
		server, c := addServers(a, 1)[0], run(t, options)
		c.waitReady(t)
		if got := c.Servers(); len(got) != 1 {
			t.Fatalf("the list is %v", got)
		}
		server.Stop()
		a.SetFaults(consultest.Faults{NoServers: true})
		stopped := time.Now()
		eventually(t, "an empty list", func() bool { return len(c.Servers()) == 0 })
		if took := time.Since(stopped); took > refreshInterval/4 {
			t.Errorf("that took %s", took)
		}
		addServers(a, 1)
		a.SetFaults(consultest.Faults{})
		eventually(t, "the new server", func() bool { return len(c.Servers()) == 1 })
	})
}

func TestListedServersWithoutTLSAreWarnedOf(t *testing.T) {
	t.Parallel()
	a := consultest.NewAgent(t)
	listed := []string{a.AddServer(consultest.ServerOptions{}).RPCAddr}
	for _, tc := range []struct {
		servers []string
		tls     *config.TLS
		warned  bool
	}{{listed, nil, true}, {listed, &config.TLS{}, false}, {nil, nil, false}} {
		var log bytes.Buffer
		var mu sync.Mutex
		options := agentOptions(a)
		options.Logger = hclog.New(&hclog.LoggerOptions{Output: &log, Mutex: &mu})
		options.Issuer, options.Settings.Servers, options.Settings.ServerTLS = config.IssuerServers, tc.servers, tc.tls
		next(t, run(t, options).health)
		mu.Lock()
		if strings.Contains(log.String(), "clear text") != tc.warned {
			t.Errorf("%+v: the log is %q", tc, log.String())
		}
		mu.Unlock()
	}
}

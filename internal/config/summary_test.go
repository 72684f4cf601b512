package config

import (
	"encoding/json"
	"maps"
	"slices"
	"strings"
	"testing"
)

func summaryOf(t *testing.T, text string, env environment) Summary {
	t.Helper()
	plugin, err := DecodePlugin(parse(t, text), env.get)
	if err != nil {
		t.Fatal(err)
	}
	return plugin.Summary()
}

func TestSummaryShowsAChangeToAnyKey(t *testing.T) {
	defaults := summaryOf(t, ``, nil)
	changed := defaults.Differences(summaryOf(t, everyPluginKey, nil))
	// These cannot stand beside unveil_paths and consul.token.
	changed = append(changed, defaults.Differences(summaryOf(t, `sandbox = "none" consul { token_file = "f" }`, nil))...)
	for _, key := range PluginSchema().Flatten() {
		if key.Kind != Block && !strings.HasPrefix(key.Name, "allow.") && !slices.Contains(changed, key.Name) {
			t.Errorf("a change to %s does not show", key.Name)
		}
	}

	const rule = `issuer = "servers" allow { namespace = "a" job = "b" services = ["c"] dns_names = ["d"] ip_ranges = ["10.0.0.1"] }`
	for _, value := range []string{`"a"`, `"b"`, `"c"`, `"d"`, `"10.0.0.1"`} {
		other := strings.Replace(rule, value, strings.TrimSuffix(value, `"`)+`1"`, 1)
		if got := summaryOf(t, rule, nil).Differences(summaryOf(t, other, nil)); !slices.Equal(got, []string{"allow"}) {
			t.Errorf("%s: got the differences %q", other, got)
		}
	}
}

func TestSummaryIgnoresSpellingOrderAndUnknownKeys(t *testing.T) {
	const a, b = `allow { namespace = "*" job = "a" services = ["a"] } `, `allow { namespace = "*" job = "b" services = ["b"] } `
	one := summaryOf(t, a+b+`allow_users = ["x", "y"]`, environment{"CONSUL_HTTP_TOKEN": "t"})
	other := summaryOf(t, b+a+`allow_users = ["y", "x"] issuer = "Agent" start_timeout = "1m"`, nil)
	one.Settings["later_key"] = "1"
	if got := append(one.Differences(other), other.Differences(one)...); len(got) > 0 {
		t.Errorf("got the differences %q", got)
	}
}

func TestSummaryIsSmallAndHoldsNoSecret(t *testing.T) {
	env := environment{"CONSUL_HTTP_ADDR": "agent:1"}
	for _, name := range TokenVariables() {
		env[name] = "s3cret"
	}
	rules := strings.Repeat(`allow { namespace = "*" job = "*" services = ["a"] } `, maxRules)
	text, err := json.Marshal(summaryOf(t, rules+`consul { token = "s3cret" }`, env))
	if err != nil || len(text) > 4<<10 || strings.Contains(string(text), "s3cret") || !strings.Contains(string(text), "agent:1") {
		t.Errorf("got %s, %v", text, err)
	}
}

func TestEnvironmentNamesItsTokens(t *testing.T) {
	env := environment{"CONSUL_HTTP_TOKEN": "s3cret", "NOMAD_TOKEN": "s3cret", "CONSUL_TOKEN": " ", "NOMAD_ADDR": "n:1", "HOME": "/"}
	for block, supplies := range map[string]bool{``: true, `token = "own"`: false, `token_file = "own"`: false} {
		got := summaryOf(t, "consul { "+block+" }", env).Environment
		if !slices.Equal(got.Tokens, []string{"CONSUL_HTTP_TOKEN", "NOMAD_TOKEN"}) || got.SuppliesConsulToken != supplies ||
			!maps.Equal(got.Values, map[string]string{"NOMAD_ADDR": "n:1"}) {
			t.Errorf("%s: got %+v", block, got)
		}
		wantError(t, block, got.TokenWarning(), "holds a token in CONSUL_HTTP_TOKEN, NOMAD_TOKEN")
	}
	if err := summaryOf(t, ``, environment{"CONSUL_HTTP_TOKEN_FILE": "f"}).Environment.TokenWarning(); err != nil {
		t.Errorf("a token file gives the warning %q", err)
	}
}

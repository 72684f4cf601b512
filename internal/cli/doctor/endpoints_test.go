package doctor

import (
	"net/http"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/control"
)

func agentOf(t *testing.T, texts ...string) agentConfig {
	t.Helper()
	agent := agentConfig{Region: "global"}
	for _, text := range texts {
		parsed, syntax, err := parseAgentFile([]byte(text))
		if err != nil {
			t.Fatal(err)
		}
		agent.merge(parsed, agentFile{"a.hcl", syntax})
	}
	return agent
}

func TestBlockToPasteFollowsNomadsOwnSettings(t *testing.T) {
	defaults, err := config.DecodePlugin(nil, func(string) string { return "" })
	if err != nil {
		t.Fatal(err)
	}
	const files = `ca_file = "ca" cert_file = "cert" key_file = "key"`
	// The block is empty where the default is right, or may be. A | separates files.
	for texts, want := range map[string]string{
		`bind_addr = "0.0.0.0"`: ``,
		`bind_addr = "192.0.2.1" addresses { http = "192.0.2.1 127.0.0.1" }`:                         ``,
		`bind_addr = "{{ GetPrivateIP }}"`:                                                           ``,
		`tls { rpc = true ` + files + ` }`:                                                           ``,
		`consul { address = "localhost:8500" } consul { name = "other" address = "192.0.2.1:8500" }`: ``,
		`consul { ssl = true } | consul { ssl = false }`:                                             ``,

		`ports { http = 1 } | ports { http = "5656" } | ports { rpc = 2 }`: `nomad { address = "http://127.0.0.1:5656" }`,
		`bind_addr = "192.0.2.1"`:                                                `nomad { address = "http://192.0.2.1:4646" }`,
		`{"addresses": {"http": "2001:db8::1"}}`:                                 `nomad { address = "http://[2001:db8::1]:4646" }`,
		`bind_addr = "{{ GetPrivateIP }}" ports { http = 1 }`:                    `nomad { address = "http://ADDRESS-OF-THIS-NODE:1" }`,
		`region = "eu" tls { http = true ` + files + ` }`:                        `nomad { address = "https://127.0.0.1:4646" ca_file = "ca" tls_server_name = "client.eu.nomad" }`,
		`tls { http = true ` + files + ` } | tls { verify_https_client = true }`: `nomad { address = "https://127.0.0.1:4646" ` + files + ` tls_server_name = "client.global.nomad" }`,

		`consul { address = "192.0.2.1:8500" token = "s3cret" ` + files + ` }`:        `consul { address = "http://192.0.2.1:8500" }`,
		`consul { address = "127.0.0.1:8501" } | consul { ssl = true ` + files + ` }`: `consul { address = "https://127.0.0.1:8501" ` + files + ` }`,
		`{"consul": [{"name": "default", "address": "unix:///run/consul.sock"}]}`:     `consul { address = "unix:///run/consul.sock" }`,
		`consul { address = "{{ GetPrivateIP }}:8500" }`:                              `consul { address = "http://ADDRESS-OF-THIS-NODE:8500" }`,
	} {
		e := checker{agent: agentOf(t, strings.Split(texts, "|")...), plugin: defaults}
		var got string
		if e.nomadIsElsewhere() {
			got += advice(e.adviseOnNomad(errNotProbed))
		}
		if e.consulIsElsewhere() {
			got += advice(e.adviseOnDefaultConsul())
		}
		if got = strings.TrimPrefix(got, pasteKeys+" "); got != want {
			t.Errorf("%s\n got: %s\nwant: %s", texts, got, want)
		}
	}
}

// A server of the test's own stands in for the default address.
func TestContradictedDefaultAddressIsNotProbed(t *testing.T) {
	for want, healthy := range map[Outcome]bool{Fail: false, Warn: true} {
		n := newNode(t)
		stranger := n.serve(func(_ http.ResponseWriter, r *http.Request) { t.Errorf("asked for %s", r.URL) })
		plugin, err := config.DecodePlugin(map[string]any{"state_dir": n.path("state"), "issuer": "servers"},
			func(name string) string {
				return map[string]string{"CONSUL_HTTP_ADDR": stranger.URL, "NOMAD_ADDR": stranger.URL}[name]
			})
		n.must(err)
		plugin.Consul.DefaultAddress, plugin.Nomad.DefaultAddress = true, true
		e := &checker{host: n.host, plugin: plugin, agent: agentOf(t, `ports { http = 1 } consul { address = "unix:///none" }`)}
		e.running.Report = &control.Report{Health: control.Health{Ready: healthy}}
		e.prepareClients(t.Context())

		results := e.runAll(t.Context(), checks())
		if got := find(t, results, "consul"); got.Outcome != want || got.Block == nil {
			t.Errorf("got %+v, want %s and a block", got, want)
		}
		if got := find(t, results, "nomad"); got.Outcome != Warn || got.Block == nil {
			t.Errorf("got %+v, want a warning and a block", got)
		}
	}
}

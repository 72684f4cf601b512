package doctor

import (
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
)

const plainConfig = `data_dir = "/var/nomad"
client {
  enabled = true
}
plugin "nomad-driver-leaf" {
  config {
    issuer = "servers"
    allow {
      namespace = "default"
      job       = "shop"
      services  = ["web"]
    }
    consul {
      address = "127.0.0.1:18500"
    }
  }
}
`

func TestConfigurationAsPeopleWriteIt(t *testing.T) {
	read := func(t *testing.T, files map[string]string) config.Plugin {
		n := &fixture{t: t, dir: t.TempDir()}
		for name, text := range files {
			n.write(name, text, 0o644)
		}
		agent, result := readAgentConfig([]string{n.dir})
		if result.Outcome != OK || agent.pluginDir() != "/var/nomad/plugins" {
			t.Fatalf("%+v, %+v", result, agent)
		}
		for _, file := range agent.files {
			if key := unknownAgentKey(file.syntax); key != "" {
				t.Errorf("%s counts as unknown", key)
			}
		}
		plugin, result := decodePluginBlock(*agent, func(string) string { return "" }, nil)
		if result.Outcome != OK {
			t.Fatalf("%+v", result)
		}
		return *plugin
	}
	want := read(t, map[string]string{"a.hcl": plainConfig})
	if want.Issuer != config.IssuerServers || len(want.Rules) != 1 || want.Consul.Address != "http://127.0.0.1:18500" {
		t.Fatalf("the plain form gives %+v", want)
	}

	for name, files := range map[string]map[string]string{
		"CRLF": {"a.hcl": strings.ReplaceAll(plainConfig, "\n", "\r\n")},
		"HCL 1 habits": {"a.hcl": `/* comments */ "data_dir" = "/var/nomad/" // of each kind
			client = { enabled = "true", options { "driver.allowlist" = "docker,leaf" }, meta { "a.b" = 1 } }
			plugin "docker" { config { volumes { enabled = true } } }
			plugin nomad-driver-leaf { config = { issuer = "servers" consul = { address = "127.0.0.1:18500" }
			  allow = [{ namespace = "default", job = "shop", services = ["web",] }] } }`},
		"JSON": {"a.json": `{"data_dir": "/var/nomad", "client": {"enabled": true}, "plugin": {"nomad-driver-leaf": {"config": {
			"issuer": "servers", "consul": {"address": "127.0.0.1:18500"}, "allow": {"namespace": "default", "job": "shop", "services": ["web"]}}}}}`},
		"JSON with lists": {"a.json": `{"data_dir": "/var/nomad", "client": [{"enabled": true}], "plugin": [{"nomad-driver-leaf": [{"config": [{
			"issuer": "servers", "consul": [{"address": "127.0.0.1:18500"}], "allow": [{"namespace": "default", "job": "shop", "services": ["web"]}]}]}]}]}`},
		"several files": {
			"00.json": `{"data_dir": "/overridden"}`,
			"10.hcl":  plainConfig,
			"20.hcl":  "client { node_class = \"a\" }\nclient { max_kill_timeout = \"1m\" }\nplugin \"nomad-driver-leaf\" {}",
			"30.hcl":  "",
		},
		"leftovers": {"a.hcl": plainConfig, "a.hcl~": "{", "a.hcl.bak": "{", ".#a.hcl": "{", "nomad.env": "A=b", "old.hcl/a.hcl": "{"},
	} {
		t.Run(name, func(t *testing.T) {
			if diff := cmp.Diff(want, read(t, files), cmpopts.EquateEmpty()); diff != "" {
				t.Error(diff)
			}
		})
	}
}

func FuzzAgentFile(f *testing.F) {
	f.Add(plainConfig)
	f.Add(`{"plugin": [{"leaf": {"config": null}}, null], "client": null}`)
	f.Add(`plugin = [{}, "a"] data_dir = "\777"`)
	f.Fuzz(func(t *testing.T, text string) {
		parsed, syntax, err := parseAgentFile([]byte(text))
		if err != nil {
			return
		}
		var agent agentConfig
		agent.merge(parsed, agentFile{"a.hcl", syntax})
		unknownAgentKey(syntax)
		agent.ownAPI()
		agent.ownConsul()
		if plugin, result := decodePluginBlock(agent, func(string) string { return "" }, nil); plugin == nil && result.Fix == "" {
			t.Errorf("refused with no fix: %+v", result)
		}
	})
}

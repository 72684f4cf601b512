package policy

import (
	"maps"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/endpoint"
)

func TestTaskToken(t *testing.T) {
	for want, env := range map[string]map[string]string{
		"service":   {"CONSUL_HTTP_TOKEN": "service\n", "CONSUL_TOKEN": "task"},
		"task":      {"CONSUL_HTTP_TOKEN": " ", "CONSUL_TOKEN": "task"},
		"anonymous": {"CONSUL_HTTP_TOKEN": "", "CONSUL_HTTP_TOKEN_FILE": "/etc/consul.token"},
	} {
		if got := TaskToken(env, ""); got != want {
			t.Errorf("%v: got %q, want %q", env, got, want)
		}
	}
}

func TestTaskEnvDropsWhatItInheritedFromTheAgent(t *testing.T) {
	const secret = "11111111-2222-3333-4444-555555555555"
	agent := map[string]string{"CONSUL_HTTP_TOKEN": secret, "NOMAD_TOKEN": "root", "CONSUL_HTTP_TOKEN_FILE": "/etc/t", "LANG": "C"}
	p := config.Plugin{Consul: config.Consul{Endpoint: endpoint.Endpoint{TokenFile: "/etc/t"}}}

	env := maps.Clone(agent)
	maps.Copy(env, map[string]string{"CONSUL_TOKEN": "own", "COPY": "token=" + secret, "HOME": "/root"})
	got := TaskEnv(p, env, func(name string) string { return agent[name] })
	if want := map[string]string{"CONSUL_TOKEN": "own", "HOME": "/root", "LANG": "C"}; !maps.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
	if env["CONSUL_HTTP_TOKEN"] != secret {
		t.Error("changed the caller's map")
	}
}

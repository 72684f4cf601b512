package policy

import (
	"fmt"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/address"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
)

func TestWhereAProxyMayRun(t *testing.T) {
	for block, want := range map[string]string{
		"":                       "bridge host",
		"allow_proxy = false":    "",
		"allow_commands = false": "",
		"allow_commands = false allow_proxy = true": "bridge",
	} {
		var got []string
		for _, mode := range []string{"bridge", "host"} {
			if CheckProxy(pluginConfig(t, block), ProxySite{HostNetwork: mode == "host"}) == nil {
				got = append(got, mode)
			}
		}
		if strings.Join(got, " ") != want {
			t.Errorf("%q allows %q, want %q", block, got, want)
		}
	}
}

func TestRuleLendsItsTokenToAProxyOnlyIfAllowProxyIsWritten(t *testing.T) {
	const rule = `consul { token = "plugin" } allow { namespace = "*" job = "*" services = ["web"] }`
	for block, want := range map[string]string{rule: "own", rule + " allow_proxy = true": "plugin"} {
		grant, err := authorize(pluginConfig(t, block), nomad.Task{Namespace: "default", JobID: "web"}, config.Task{Service: "web", Proxy: &mesh.Listeners{}})
		if credential, _ := grant.Credential("own"); err != nil || credential.Token != want || grant.TokenWithheld() != (want == "own") {
			t.Errorf("%s: got the token %q and %v, want %q", block, credential.Token, err, want)
		}
	}
}

func TestWhoMayCallAnUpstream(t *testing.T) {
	port, socket := address.Address{IP: address.Loopback, Port: 5432}, address.Address{Socket: "/alloc/tmp/db"}
	for _, c := range []struct {
		plugin   string
		host     bool
		upstream mesh.Upstream
		want     string
	}{
		{"", false, mesh.Upstream{Listen: port}, "checked: false []"},
		{"", true, mesh.Upstream{Listen: port}, "checked: true []"},
		{"", false, mesh.Upstream{Listen: socket}, "checked: true []"},
		{"", false, mesh.Upstream{Listen: socket, SocketMode: 0o600}, "checked: false []"},
		{"", false, mesh.Upstream{Listen: port, Users: []string{"root", "4242"}}, "checked: true [0 4242]"},
		{"", true, mesh.Upstream{Listen: port, Users: []string{"nomad-80001"}}, "is a dynamic user"},
		{"", true, mesh.Upstream{Listen: port, Users: []string{"80001"}}, "is a dynamic user"},
		{`allow_users = ["nomad-70000-79999"]`, true, mesh.Upstream{Listen: port, Users: []string{"70001"}}, "is a dynamic user"},
		{"", true, mesh.Upstream{Listen: port, Users: []string{"no-such-user"}}, "has no account"},
		{"", false, mesh.Upstream{Listen: address.Address{IP: address.Loopback, Port: 443}}, "allow_low_ports"},
		{"allow_low_ports = true", false, mesh.Upstream{Listen: address.Address{IP: address.Loopback, Port: 443}}, "checked: false []"},
		{"", false, mesh.Upstream{Listen: address.Address{Socket: "/alloc/data/db"}}, "cannot be made in alloc/data/"},
		{"", false, mesh.Upstream{Listen: address.Address{Socket: "local/db"}}, "cannot be made in local/"},
	} {
		l, err := Listeners(pluginConfig(t, c.plugin), nomad.Task{}, ProxySite{HostNetwork: c.host}, mesh.Listeners{Upstreams: []mesh.Upstream{c.upstream}})
		if err != nil {
			wantError(t, c, err, c.want)
		} else if got := fmt.Sprint("checked: ", l.Upstreams[0].CheckUser, l.Upstreams[0].UIDs); got != c.want {
			t.Errorf("%+v: got %s", c, got)
		}
	}
}

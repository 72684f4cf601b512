package config

import (
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/address"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

func proxySchema() Schema {
	return Schema{
		{Name: "inbound", Kind: Block, Keys: texts("listen", "to")},
		{Name: "upstream", Kind: Blocks, Limit: mesh.MaxUpstreams, Keys: append(
			texts("service", "listen", "datacenter", "mesh_gateway"),
			Key{Name: "users", Kind: StrictList, Limit: maxEntries},
		)},
		{Name: "expose", Kind: Blocks, Limit: mesh.MaxExposed, Keys: texts("listen", "path", "to")},
	}
}

// A bare port means every address where other hosts call, and loopback elsewhere.
func parsePublicAddress(text string) (address.Address, error) {
	return address.Parse(text, netip.Addr{})
}
func parseLocalAddress(text string) (address.Address, error) {
	return address.Parse(text, address.Loopback)
}

func decodeProxy(task *section) *mesh.Listeners {
	if !task.has("proxy") {
		return nil
	}
	s, listeners := task.block("proxy"), &mesh.Listeners{}
	const needsTo = `give the port on which the program listens, as in to = "8080"`
	if s.has("inbound") {
		block := s.block("inbound")
		block.require("listen", `give the port that the service is registered with, as in listen = "${NOMAD_PORT_mesh}"`)
		block.require("to", needsTo)
		listeners.Inbound = &mesh.Inbound{
			Listen: value(block, "listen", address.Address{}, parsePublicAddress),
			To:     value(block, "to", address.Address{}, parseLocalAddress),
		}
	}
	for _, block := range s.blocks["upstream"] {
		block.require("service", "name the service to call")
		block.require("listen", `give the port that the program connects to, as in listen = "5432"`)
		listeners.Upstreams = append(listeners.Upstreams, mesh.Upstream{
			Listen: value(block, "listen", address.Address{}, parseLocalAddress),
			Destination: mesh.Destination{
				Name:        value(block, "service", "", parseServiceName),
				Datacenter:  value(block, "datacenter", "", ParseDatacenter),
				MeshGateway: value(block, "mesh_gateway", "", oneOf(mesh.GatewayNone, mesh.GatewayLocal, mesh.GatewayRemote)),
			},
			Users: values(block, "users", parseUser),
		})
	}
	for _, block := range s.blocks["expose"] {
		block.require("listen", `give the port that the check calls, as in listen = "${NOMAD_PORT_health}"`)
		block.require("path", `give the one path to serve, as in path = "/health"`)
		block.require("to", needsTo)
		listeners.Exposed = append(listeners.Exposed, mesh.Expose{
			Listen: value(block, "listen", address.Address{}, parsePublicAddress),
			Path:   block.text("path"),
			To:     value(block, "to", address.Address{}, parseLocalAddress),
		})
	}
	task.check("proxy", listeners.Check())
	return listeners
}

// ParseDatacenter checks the name of a Consul datacenter, which is always in lower case.
func ParseDatacenter(text string) (string, error) {
	if text == "" || len(text) > 64 || !madeOf(text, "-_") {
		return "", errfix.With(fmt.Errorf("%.64q is not a datacenter", text), `write its name as "consul catalog datacenters" lists it`)
	}
	return strings.ToLower(text), nil
}

// ProxyMode is the allow_proxy key as it is written.
type ProxyMode string

// The values of ProxyMode, besides "false".
const (
	// ProxyByDefault follows allow_commands. Rules written before there were proxies
	// then do not lend them the plugin's token.
	ProxyByDefault ProxyMode = "default"
	ProxyAllowed   ProxyMode = "true"
)

// AllowsProxies reports whether tasks may have a proxy block.
func (p Plugin) AllowsProxies() bool {
	return p.Proxy == ProxyAllowed || p.Proxy == ProxyByDefault && p.AllowCommands
}

func decodeProxyKeys(s *section, p *Plugin) {
	if p.Proxy = ProxyByDefault; s.has("allow_proxy") {
		p.Proxy = ProxyMode(strconv.FormatBool(s.flag("allow_proxy", false)))
	}
	p.DefaultIntention = value(s, "default_intention_policy", "", oneOf(mesh.Allow, mesh.Deny))
	if !p.AllowsProxies() {
		s.refuse("allow_proxy = true", "default_intention_policy")
	}
}

package config

import (
	"errors"
	"fmt"
	"net/netip"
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

// ProxyMode is what the allow_proxy key comes to.
type ProxyMode string

// The values of ProxyMode.
const (
	ProxyForbidden ProxyMode = "false"
	// ProxyByDefault allows proxies with their own tokens. Rules written before there
	// were proxies do not lend them the plugin's.
	ProxyByDefault ProxyMode = "default"
	ProxyAllowed   ProxyMode = "true"
)

func decodeProxyMode(s *section, allowCommands bool) ProxyMode {
	switch {
	case !s.flag("allow_proxy", allowCommands):
		if s.has("default_intention_policy") {
			s.check("default_intention_policy", errfix.With(errors.New("has no effect without proxies"), "set allow_proxy = true, or remove it"))
		}
		return ProxyForbidden
	case s.has("allow_proxy"):
		return ProxyAllowed
	default:
		return ProxyByDefault
	}
}

package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/endpoint"
)

const (
	loopback        = "127.0.0.1"
	usualNomadPort  = 4646
	usualConsulAddr = loopback + ":8500"
	// unknownHost stands for an address template, which only Nomad can evaluate.
	unknownHost = "ADDRESS-OF-THIS-NODE"

	pasteKeys = "to match Nomad's own settings, put these keys in the plugin's config and restart the client:"
)

// errNotProbed stands for the answer of a default address that the agent's
// configuration contradicts. Whatever listens there must not get our tokens.
var errNotProbed = errors.New("the configuration contradicts the default address")

// ownAPI returns how a plugin reaches this agent's HTTP API.
func (a agentConfig) ownAPI() endpoint.Endpoint {
	binds := cmp.Or(strings.TrimSpace(a.Addresses.HTTP), strings.TrimSpace(a.BindAddr), loopback)
	hosts := strings.Fields(binds)
	host := hosts[0]
	switch {
	case slices.ContainsFunc(hosts, func(host string) bool { return slices.Contains([]string{"0.0.0.0", "::", loopback, "localhost"}, host) }):
		host = loopback
	case strings.Contains(binds, "{{"):
		host = unknownHost
	}
	address := net.JoinHostPort(strings.Trim(host, "[]"), strconv.Itoa(cmp.Or(a.Ports.HTTP, usualNomadPort)))
	if !a.TLS.HTTP {
		return endpoint.Endpoint{Address: "http://" + address}
	}
	files := endpoint.TLS{CAFile: a.TLS.CAFile, ServerName: "client." + a.Region + ".nomad"}
	if a.TLS.VerifyHTTPSClient {
		files.CertFile, files.KeyFile = a.TLS.CertFile, a.TLS.KeyFile
	}
	return endpoint.Endpoint{Address: "https://" + address, TLS: files}
}

// ownConsul returns how the agent itself reaches Consul, if its files say so.
func (a agentConfig) ownConsul() (own endpoint.Endpoint, configured bool) {
	block := a.consul
	ssl, _ := strconv.ParseBool(block.SSL) // false if it is not set
	if block.Address == "" && !ssl {
		return endpoint.Endpoint{}, false
	}
	scheme, target, hasScheme := strings.Cut(block.Address, "://")
	if !hasScheme {
		scheme, target = "http", cmp.Or(block.Address, usualConsulAddr)
	}
	if ssl && scheme == "http" {
		scheme = "https"
	}
	if end := strings.LastIndex(target, "}}"); end >= 0 {
		target = unknownHost + target[end+len("}}"):]
	}
	own.Address = scheme + "://" + strings.TrimSuffix(target, "/")
	if scheme == "https" {
		own.TLS = endpoint.TLS{CAFile: block.CAFile, CertFile: block.CertFile, KeyFile: block.KeyFile}
	}
	return own, true
}

// nomadIsElsewhere reports whether the plugin would use the default address,
// where this agent does not listen.
func (c *checker) nomadIsElsewhere() bool {
	// A template may stand for loopback, but the scheme and the port are known.
	address := strings.Replace(c.agent.ownAPI().Address, unknownHost, loopback, 1)
	return c.plugin.Nomad.DefaultAddress && !sameAddress(address, c.plugin.Nomad.Address)
}

// consulIsElsewhere reports whether the plugin would use the default address,
// and Nomad uses another.
func (c *checker) consulIsElsewhere() bool {
	own, configured := c.agent.ownConsul()
	return configured && c.plugin.Consul.DefaultAddress && !sameAddress(own.Address, c.plugin.Consul.Address)
}

func sameAddress(a, b string) bool {
	plain := strings.NewReplacer("//localhost:", "//"+loopback+":", "//0.0.0.0:", "//"+loopback+":")
	return plain.Replace(a) == plain.Replace(b)
}

// lacksAnyOf reports whether own has something that the plugin's endpoint needs:
// another address, or a TLS setting where it has none.
func lacksAnyOf(plugin, own endpoint.Endpoint) bool {
	lacks := func(has, wanted string) bool { return has == "" && wanted != "" }
	return !sameAddress(plugin.Address, own.Address) || lacks(plugin.TLS.CAFile, own.TLS.CAFile) ||
		lacks(plugin.TLS.CertFile, own.TLS.CertFile) || lacks(plugin.TLS.ServerName, own.TLS.ServerName)
}

type setting struct{ key, value string }

func settingsOf(ep endpoint.Endpoint) []setting {
	return slices.DeleteFunc([]setting{
		{"address", ep.Address},
		{"ca_file", ep.TLS.CAFile},
		{"cert_file", ep.TLS.CertFile},
		{"key_file", ep.TLS.KeyFile},
		{"tls_server_name", ep.TLS.ServerName},
	}, func(s setting) bool { return s.value == "" })
}

// withBlock adds a block to paste, as the fix of a result or as a second one.
func withBlock(result Result, name string, settings ...setting) Result {
	width := 0
	for _, s := range settings {
		width = max(width, len(s.key))
	}
	if result.Fix != "" {
		result.Fix += "; or, "
	}
	result.Fix += pasteKeys
	result.Block = []string{name + " {"}
	for _, s := range settings {
		result.Block = append(result.Block, fmt.Sprintf("  %-*s = %q", width, s.key, s.value))
	}
	result.Block = append(result.Block, "}")
	return result
}

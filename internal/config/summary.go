package config

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/endpoint"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/sandbox"
)

// Summary describes a Plugin well enough to tell whether another has the same
// settings. It holds no secret, and is small however long the block is.
type Summary struct {
	// Settings holds a digest of each key's value, by the key's path.
	Settings    map[string]string `json:"settings"`
	Environment Environment       `json:"environment"`
}

// Summary returns the summary of p. A command compares it with one from another
// release, so the text that a key's digest is made from must not change.
func (p Plugin) Summary() Summary {
	token := p.Consul.Token
	if p.Environment.SuppliesConsulToken {
		token = ""
	}
	var serverTLS endpoint.TLS
	if p.Consul.ServerTLS != nil {
		serverTLS = *p.Consul.ServerTLS
	}
	settings := map[string]string{
		"issuer":          string(p.Issuer),
		"start_timeout":   p.StartTimeout.String(),
		"rotation_window": p.RotationWindow.String(),
		"state_dir":       p.StateDir,
		"allow_commands":  strconv.FormatBool(p.AllowCommands),
		"allow_users":     setText(p.AllowUsers, strconv.Quote),
		"allow_low_ports": strconv.FormatBool(p.AllowLowPorts),
		"sandbox":         string(p.Sandbox),
		"unveil_paths":    setText(p.UnveilPaths, unveilText),
		"unveil_by_task":  strconv.FormatBool(p.UnveilByTask),
		"allow":           setText(p.Rules, ruleText),
		"require_rule":    strconv.FormatBool(p.RequireRule),
		"metrics_address": p.MetricsAddress,

		"allow_proxy":              string(p.Proxy),
		"default_intention_policy": string(p.DefaultIntention),

		"consul.token":      token,
		"consul.servers":    setText(p.Consul.Servers, strconv.Quote),
		"consul.transport":  string(p.Consul.Transport),
		"consul.domain":     p.Consul.Domain,
		"consul.server_tls": strconv.FormatBool(p.Consul.ServerTLS != nil),

		"consul.server_tls.ca_file":     serverTLS.CAFile,
		"consul.server_tls.cert_file":   serverTLS.CertFile,
		"consul.server_tls.key_file":    serverTLS.KeyFile,
		"consul.server_tls.server_name": serverTLS.ServerName,

		"nomad.rejoin":              strconv.FormatBool(p.Nomad.Rejoin),
		"nomad.server_service_name": p.Nomad.ServerServiceName,
	}
	for block, e := range map[string]endpoint.Endpoint{"consul": p.Consul.Endpoint, "nomad": p.Nomad.Endpoint} {
		settings[block+".address"] = e.Address
		settings[block+".token_file"] = e.TokenFile
		settings[block+".ca_file"] = e.TLS.CAFile
		settings[block+".cert_file"] = e.TLS.CertFile
		settings[block+".key_file"] = e.TLS.KeyFile
		settings[block+".tls_server_name"] = e.TLS.ServerName
	}
	for key, text := range settings {
		digest := sha256.Sum256([]byte(text))
		settings[key] = fmt.Sprintf("%x", digest[:8])
	}
	return Summary{Settings: settings, Environment: p.Environment}
}

// Differences lists the keys whose values differ. It leaves out a key that only
// one side knows, since that side is another release.
func (s Summary) Differences(other Summary) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(s.Settings)), func(key string) bool {
		digest, known := other.Settings[key]
		return !known || digest == s.Settings[key]
	})
}

// setText gives the same text for the same items in any order.
func setText[T any](items []T, text func(T) string) string {
	texts := make([]string, len(items))
	for i, item := range items {
		texts[i] = text(item)
	}
	slices.Sort(texts)
	return "[" + strings.Join(texts, " ") + "]"
}

func unveilText(u sandbox.Unveil) string {
	return fmt.Sprintf("%q %t %t %t %t", u.Path, u.Read, u.Write, u.Execute, u.Create)
}

func ruleText(r Rule) string {
	text := fmt.Sprintf("%q %q %s %s %s", r.Namespace, r.Job,
		setText(r.Services, strconv.Quote), setText(r.DNSNames, strconv.Quote), setText(r.IPRanges, netip.Prefix.String))
	if r.OwnAddresses || len(r.Users) > 0 || len(r.Unveil) > 0 {
		text += fmt.Sprintf(" %t %s %s", r.OwnAddresses, setText(r.Users, strconv.Quote), setText(r.Unveil, unveilText))
	}
	return text
}

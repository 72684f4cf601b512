package control

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
)

// Settings is a plugin block in a form that can be sent and compared.
type Settings struct {
	// Values holds each key's value as text, by its path in the block, such as
	// consul.server_tls.ca_file. Defaults and variables are applied.
	Values map[string]string `json:"values"`
	// Digests stands in for the tokens: an HMAC of each under Salt, or "" for none.
	Digests map[string]string `json:"digests"`
	Salt    string            `json:"salt"`
}

// Difference is a key whose value in force is not the configured one. The
// values are fit to print: a token's is only "set" or "not set".
type Difference struct {
	Key                 string
	InForce, Configured string
}

// SettingsOf returns the settings of a decoded plugin block.
func SettingsOf(p config.Plugin) Settings { return settingsOf(p, rand.Text()) }

// Differences compares the settings with a decoded plugin block, in the order
// of the keys. A key that only one of two releases knows is left out.
func (s Settings) Differences(configured config.Plugin) []Difference {
	want := settingsOf(configured, s.Salt)
	var found []Difference
	for key, value := range want.Values {
		if inForce, known := s.Values[key]; known && inForce != value {
			found = append(found, Difference{key, inForce, value})
		}
	}
	for key, digest := range want.Digests {
		if inForce, known := s.Digests[key]; known && inForce != digest {
			found = append(found, Difference{key, presence(inForce != ""), presence(digest != "")})
		}
	}
	slices.SortFunc(found, func(a, b Difference) int { return strings.Compare(a.Key, b.Key) })
	return found
}

func settingsOf(p config.Plugin, salt string) Settings {
	values := map[string]string{
		"issuer":          strconv.Quote(string(p.Issuer)),
		"start_timeout":   p.StartTimeout.String(),
		"rotation_window": p.RotationWindow.String(),
		"state_dir":       strconv.Quote(p.StateDir),
		"allow_commands":  strconv.FormatBool(p.AllowCommands),
		"allow_users":     listOf(p.AllowUsers, strconv.Quote),
		"allow_low_ports": strconv.FormatBool(p.AllowLowPorts),
		"sandbox":         strconv.Quote(string(p.Sandbox)),
		"unveil_paths":    listOf(p.UnveilPaths, unveilText),
		"unveil_by_task":  strconv.FormatBool(p.UnveilByTask),
		"allow":           listOf(p.Rules, ruleText),
		"require_rule":    strconv.FormatBool(p.RequireRule),
		"metrics_address": strconv.Quote(p.MetricsAddress),

		"consul.servers":    listOf(p.Consul.Servers, strconv.Quote),
		"consul.transport":  strconv.Quote(string(p.Consul.Transport)),
		"consul.domain":     strconv.Quote(p.Consul.Domain),
		"consul.server_tls": presence(p.Consul.ServerTLS != nil),

		"nomad.rejoin":              strconv.FormatBool(p.Nomad.Rejoin),
		"nomad.server_service_name": strconv.Quote(p.Nomad.ServerServiceName),
	}
	if tls := p.Consul.ServerTLS; tls != nil {
		maps.Copy(values, tlsValues("consul.server_tls.", "server_name", *tls))
	}
	digests := map[string]string{}
	for prefix, endpoint := range map[string]config.Endpoint{"consul.": p.Consul.Endpoint, "nomad.": p.Nomad.Endpoint} {
		values[prefix+"address"] = strconv.Quote(endpoint.Address)
		values[prefix+"token_file"] = strconv.Quote(endpoint.TokenFile)
		maps.Copy(values, tlsValues(prefix, "tls_server_name", endpoint.TLS))
		digests[prefix+"token"] = digestOf(endpoint.Token, salt)
	}
	return Settings{Values: values, Digests: digests, Salt: salt}
}

func tlsValues(prefix, serverNameKey string, tls config.TLS) map[string]string {
	return map[string]string{
		prefix + "ca_file":     strconv.Quote(tls.CAFile),
		prefix + "cert_file":   strconv.Quote(tls.CertFile),
		prefix + "key_file":    strconv.Quote(tls.KeyFile),
		prefix + serverNameKey: strconv.Quote(tls.ServerName),
	}
}

func digestOf(token, salt string) string {
	if token == "" {
		return ""
	}
	mac := hmac.New(sha256.New, []byte(salt))
	mac.Write([]byte(token))
	return hex.EncodeToString(mac.Sum(nil))
}

func presence(set bool) string {
	if set {
		return "set"
	}
	return "not set"
}

// listOf sorts, because the order of a list in the block has no effect.
func listOf[T any](items []T, text func(T) string) string {
	texts := make([]string, len(items))
	for i, item := range items {
		texts[i] = text(item)
	}
	slices.Sort(texts)
	return "[" + strings.Join(texts, ", ") + "]"
}

func unveilText(u config.Unveil) string {
	var mode []byte
	for i, allowed := range []bool{u.Read, u.Write, u.Execute, u.Create} {
		if allowed {
			mode = append(mode, "rwxc"[i])
		}
	}
	return strconv.Quote(string(mode) + ":" + u.Path)
}

func ruleText(r config.Rule) string {
	return fmt.Sprintf("{namespace = %q, job = %q, services = %s, dns_names = %s, ip_ranges = %s}", r.Namespace, r.Job,
		listOf(r.Services, strconv.Quote), listOf(r.DNSNames, strconv.Quote), listOf(r.IPRanges, netip.Prefix.String))
}

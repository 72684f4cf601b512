package config

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

const (
	defaultStartTimeout   = 60 * time.Second
	defaultRotationWindow = 30 * time.Second

	needsServers  = `issuer = "servers"`
	needsLandlock = `sandbox = "landlock"`
)

// DecodePlugin checks the plugin's config block, applies the defaults and
// folds in the usual CONSUL_* and NOMAD_* variables. A block in raw is a map or
// a list of maps; nil gives the defaults.
func DecodePlugin(raw map[string]any, getenv func(string) string) (Plugin, error) {
	var err error
	var env Environment
	getenv = env.observe(getenv)
	s := newSection(raw, PluginSchema(), "", &err)
	p := Plugin{
		Issuer:         value(s, "issuer", IssuerAgent, oneOf(IssuerAgent, IssuerServers)),
		StartTimeout:   value(s, "start_timeout", defaultStartTimeout, parseTimeout),
		RotationWindow: value(s, "rotation_window", defaultRotationWindow, parseDuration),
		StateDir:       value(s, "state_dir", defaultStateDir(os.Geteuid(), getenv), parseAbsolutePath),
		AllowCommands:  s.flag("allow_commands", true),
		AllowUsers:     values(s, "allow_users", parseUser),
		AllowLowPorts:  s.flag("allow_low_ports", false),
		Sandbox:        value(s, "sandbox", SandboxLandlock, oneOf(SandboxLandlock, SandboxNone)),
		UnveilPaths:    values(s, "unveil_paths", parseUnveil),
		UnveilByTask:   s.flag("unveil_by_task", false),
		RequireRule:    s.flag("require_rule", false),
		MetricsAddress: value(s, "metrics_address", "", parseListenAddress),
	}
	decodeProxyKeys(s, &p)
	// Here an empty list means something: jobs may name no user.
	if s.lists["allow_users"] == nil {
		p.AllowUsers = []string{"nobody"}
	}
	if p.Sandbox == SandboxNone {
		s.refuse(needsLandlock, "unveil_paths")
	}
	for _, block := range s.blocks["allow"] {
		p.Rules = append(p.Rules, decodeRule(block, p))
	}
	p.Consul = decodeConsul(s.block("consul"), p.Issuer, getenv)
	p.Nomad = decodeNomad(s.block("nomad"), getenv)
	env.SuppliesConsulToken = p.Consul.Token != "" && !s.block("consul").has("token")
	p.Environment = env
	if err != nil {
		return Plugin{}, fmt.Errorf("plugin config: %w", err)
	}
	return p, nil
}

// DefaultStateDir returns the state_dir of a client that runs as this
// process's user and sets none.
func DefaultStateDir() string { return defaultStateDir(os.Geteuid(), os.Getenv) }

func defaultStateDir(uid int, getenv func(string) string) string {
	const name = "nomad-driver-leaf"
	if uid == 0 {
		return "/run/" + name
	}
	if runtime := getenv("XDG_RUNTIME_DIR"); filepath.IsAbs(runtime) {
		return filepath.Join(runtime, name)
	}
	return fmt.Sprintf("/tmp/%s-%d", name, uid)
}

func decodeRule(s *section, p Plugin) Rule {
	s.require("namespace", `name a Nomad namespace, or write "*" for any`)
	s.require("job", `give a job's ID, or write "*" for any`)
	if p.Issuer != IssuerServers {
		s.refuse(needsServers, "dns_names", "ip_ranges")
	}
	if p.Sandbox == SandboxNone {
		s.refuse(needsLandlock, "unveil")
	}
	if !slices.ContainsFunc([]string{"dns_names", "ip_ranges", "users", "unveil"}, s.has) {
		s.require("services", "a rule with no services, dns_names, ip_ranges, users or unveil grants nothing")
	}
	// The placeholder is no range, so it is taken out before the others are parsed.
	isOwn := func(text string) bool { return strings.EqualFold(strings.TrimSpace(text), OwnPlaceholder) }
	own := slices.ContainsFunc(s.lists["ip_ranges"], isOwn)
	s.lists["ip_ranges"] = slices.DeleteFunc(s.lists["ip_ranges"], isOwn)
	return Rule{
		Namespace:    value(s, "namespace", "", parseScopePattern),
		Job:          value(s, "job", "", parseScopePattern),
		Services:     values(s, "services", parseServicePattern),
		DNSNames:     values(s, "dns_names", parseDNSPattern),
		Users:        values(s, "users", withoutPlaceholder(parseUser)),
		Unveil:       values(s, "unveil", withoutPlaceholder(parseUnveil)),
		IPRanges:     values(s, "ip_ranges", parseIPRange),
		OwnAddresses: own,
	}
}

func decodeConsul(s *section, issuer Issuer, getenv func(string) string) Consul {
	if issuer != IssuerServers {
		s.refuse(needsServers, "servers", "transport", "domain", "server_tls")
	}
	consul := Consul{
		Endpoint:       consulAgent().decode(s, getenv),
		DefaultAddress: !s.has("address") && strings.TrimSpace(getenv("CONSUL_HTTP_ADDR")) == "",
		Transport:      value(s, "transport", TransportRPC, oneOf(TransportRPC, TransportGRPC)),
		Domain:         value(s, "domain", "consul", ParseDNSName),
	}
	if s.has("server_tls") {
		tls := decodeTLS(s.block("server_tls"), "server_name")
		consul.ServerTLS = &tls
	}
	consul.Servers = values(s, "servers", func(text string) (string, error) {
		return parseHostPort(text, consul.usualServerPort())
	})
	return consul
}

func (c Consul) usualServerPort() string {
	switch {
	case c.Transport == TransportRPC:
		return "8300"
	case c.ServerTLS != nil:
		return "8503"
	default:
		return "8502"
	}
}

func decodeNomad(s *section, getenv func(string) string) Nomad {
	nomad := Nomad{
		Endpoint:          nomadAgent().decode(s, getenv),
		DefaultAddress:    !s.has("address") && strings.TrimSpace(getenv("NOMAD_ADDR")) == "",
		Rejoin:            s.flag("rejoin", false),
		ServerServiceName: value(s, "server_service_name", "nomad", parseServiceName),
	}
	if !nomad.Rejoin {
		s.refuse("rejoin = true", "server_service_name")
	}
	return nomad
}

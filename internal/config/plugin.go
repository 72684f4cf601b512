package config

import (
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/endpoint"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/sandbox"
)

// Plugin is the client's plugin block, checked and with defaults applied.
type Plugin struct {
	Issuer         Issuer
	StartTimeout   time.Duration
	RotationWindow time.Duration
	StateDir       string

	AllowCommands bool
	AllowUsers    []string
	AllowLowPorts bool
	Sandbox       Sandbox
	UnveilPaths   []sandbox.Unveil
	UnveilByTask  bool

	Proxy ProxyMode
	// DefaultIntention is empty where it is left to Consul.
	DefaultIntention mesh.Action

	Rules       []Rule
	RequireRule bool

	MetricsAddress string

	Consul Consul
	Nomad  Nomad

	Environment Environment
}

// Issuer says who makes a task's key and has it signed.
type Issuer string

// The values of the issuer key.
const (
	IssuerAgent   Issuer = "agent"
	IssuerServers Issuer = "servers"
)

// Sandbox says what confines a task's view of the file system.
type Sandbox string

// The values of the sandbox key.
const (
	SandboxLandlock Sandbox = "landlock"
	SandboxNone     Sandbox = "none"
)

// Transport is the protocol that carries signing requests to Consul's servers.
type Transport string

// The values of the transport key.
const (
	TransportRPC  Transport = "rpc"
	TransportGRPC Transport = "grpc"
)

// Rule is one allow block: what the jobs that match it may have.
type Rule struct {
	Namespace string
	Job       string
	Services  []string
	DNSNames  []string
	IPRanges  []netip.Prefix
	// OwnAddresses is set where ip_ranges holds OwnPlaceholder.
	OwnAddresses bool
	Users        []string
	Unveil       []sandbox.Unveil
}

// Consul is the consul block.
type Consul struct {
	endpoint.Endpoint
	// DefaultAddress is true if neither the block nor a variable gives one.
	DefaultAddress bool

	// Servers holds host:port pairs that replace discovery.
	Servers   []string
	Transport Transport
	Domain    string
	// ServerTLS is nil where the servers take plain text.
	ServerTLS *endpoint.TLS
}

// Nomad is the nomad block.
type Nomad struct {
	endpoint.Endpoint
	// DefaultAddress is true if neither the block nor a variable gives one.
	DefaultAddress bool

	Rejoin            bool
	ServerServiceName string
}

// SecretFiles lists the files that hold the plugin's own tokens and keys.
func (p Plugin) SecretFiles() []string {
	paths := []string{p.Consul.TokenFile, p.Consul.TLS.KeyFile, p.Nomad.TokenFile, p.Nomad.TLS.KeyFile}
	if p.Consul.ServerTLS != nil {
		paths = append(paths, p.Consul.ServerTLS.KeyFile)
	}
	return slices.DeleteFunc(paths, func(path string) bool { return path == "" })
}

// GrantedServices returns the services and patterns for which the plugin's token is used.
func GrantedServices(rules []Rule) []string {
	var patterns []string
	for _, rule := range rules {
		for _, pattern := range rule.Services {
			patterns = append(patterns, strings.ReplaceAll(pattern, JobPlaceholder, rule.Job))
		}
	}
	slices.Sort(patterns)
	return slices.Compact(patterns)
}

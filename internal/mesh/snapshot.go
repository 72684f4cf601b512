// Package mesh defines the snapshot that a proxy serves, and the decisions that follow
// from one: whether a caller or a request is allowed, and which instance gets it. It does
// no I/O and knows nothing of Consul's API.
package mesh

import (
	"slices"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/httprule"
)

// Version is that of Snapshot and Report. A proxy outlives upgrades of the plugin, so:
//
//   - A proxy serves every version up to its own, and is sent none above it.
//   - A field that an older proxy may safely ignore needs no new version.
//   - A rule that needs more of a proxy gets a new Action, which an older one denies.
const Version = 2

// HTTPVersion is the first Version whose proxies read HTTP.
const HTTPVersion = 2

// Protocol is what a service speaks, by Consul's name for it. Empty is TCP.
type Protocol string

// IsHTTP reports whether the proxy reads each request.
func (p Protocol) IsHTTP() bool { return p == "http" || p.IsHTTP2() }

// IsHTTP2 reports whether requests are sent on in HTTP/2.
func (p Protocol) IsHTTP2() bool { return p == "http2" || p == "grpc" }

// Snapshot is all that a proxy knows. Its tags, and those of its parts, are a stored
// format. It is not changed once it has been built.
type Snapshot struct {
	Version int    `json:"version"`
	Service string `json:"service"`
	// Protocol is that of the service's own callers.
	Protocol Protocol `json:"protocol,omitempty"`

	Listeners Listeners `json:"listeners"`
	// Refusal is why there are no listeners, if their registration was refused.
	Refusal string `json:"refusal,omitempty"`

	// Intentions is nil until they are known, and everyone is denied meanwhile.
	Intentions *Intentions  `json:"intentions,omitempty"`
	Routes     []Route      `json:"routes,omitempty"`
	TLS        TLS          `json:"tls,omitzero"`
	HTTP       HTTPSettings `json:"http,omitzero"`

	// DynamicUsers are those of the allocation's running leaf tasks.
	DynamicUsers []uint32 `json:"dynamic_users,omitempty"`
	// Credentials is set only on the way to the proxy.
	Credentials Credentials `json:"credentials,omitzero"`
}

// Route returns the way to a destination, if the snapshot has one.
func (s *Snapshot) Route(to Destination) (Route, bool) {
	i := slices.IndexFunc(s.Routes, func(r Route) bool { return r.Destination == to })
	if i < 0 {
		return Route{Destination: to}, false
	}
	return s.Routes[i], true
}

// Credentials are a task's bundle, as PEM.
type Credentials struct {
	Key   string `json:"key"`
	Chain string `json:"chain"`
	Roots string `json:"roots"`
}

// String keeps the key out of anything that formats a snapshot.
func (Credentials) String() string { return "credentials" }

// TLS is what the mesh asks of connections from callers, and to upstreams.
type TLS struct {
	Incoming TLSSettings `json:"incoming,omitzero"`
	Outgoing TLSSettings `json:"outgoing,omitzero"`
}

// TLSSettings has the numbers that TLS itself uses. A zero value leaves the choice open.
type TLSSettings struct {
	MinVersion   uint16   `json:"min_version,omitempty"`
	MaxVersion   uint16   `json:"max_version,omitempty"`
	CipherSuites []uint16 `json:"cipher_suites,omitempty"`
	Curves       []uint16 `json:"curves,omitempty"`
	// Refusal, if set, is why the settings cannot be met. No connection is made then.
	Refusal string `json:"refusal,omitempty"`
}

// HTTPSettings is what the mesh asks of requests from callers.
type HTTPSettings struct {
	Normalization httprule.Normalization `json:"normalization,omitzero"`
	// HideCaller leaves x-forwarded-client-cert out.
	HideCaller bool `json:"hide_caller,omitempty"`
}

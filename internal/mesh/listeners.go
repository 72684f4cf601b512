package mesh

import (
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/address"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

// Limits on one proxy.
const (
	MaxUpstreams = 64
	MaxExposed   = 64
)

// Listeners is what a job, or a sidecar's registration, asks of a proxy.
type Listeners struct {
	Inbound   *Inbound   `json:"inbound,omitempty"`
	Upstreams []Upstream `json:"upstreams,omitempty"`
	Exposed   []Expose   `json:"exposed,omitempty"`
}

// Inbound takes mutual TLS, and passes allowed callers to the program.
type Inbound struct {
	Listen address.Address `json:"listen"`
	// To is the zero value for a sidecar whose service has no port. It denies every
	// caller, and listens only because Nomad's check of the sidecar must pass.
	To             address.Address `json:"to,omitzero"`
	ConnectTimeout time.Duration   `json:"connect_timeout_ns,omitempty"`
	MaxConnections int             `json:"max_connections,omitempty"`
	// Protocol, if set, overrides that of the mesh's config entries.
	Protocol Protocol `json:"protocol,omitempty"`
	Timeouts Timeouts `json:"timeouts,omitzero"`
}

// Upstream takes plain connections, and makes them to a destination in the mesh.
type Upstream struct {
	Listen         address.Address `json:"listen"`
	Destination    Destination     `json:"destination"`
	MaxConnections int             `json:"max_connections,omitempty"`
	// MaxRequests and Ejection are for HTTP.
	MaxRequests int      `json:"max_requests,omitempty"`
	Ejection    Ejection `json:"ejection,omitzero"`
	// SocketMode, if set, is a socket's mode, which then alone decides who may connect.
	SocketMode fs.FileMode `json:"socket_mode,omitempty"`
	// Users is as the job wrote it, and UIDs is what the node made of that.
	Users []string `json:"users,omitempty"`
	UIDs  []uint32 `json:"uids,omitempty"`
	// CheckUser admits only UIDs and the snapshot's dynamic users.
	CheckUser bool `json:"check_user,omitempty"`
}

// Destination is what an upstream asks for.
type Destination struct {
	Name          string      `json:"name"`
	PreparedQuery bool        `json:"prepared_query,omitempty"`
	Datacenter    string      `json:"datacenter,omitempty"`
	MeshGateway   GatewayMode `json:"mesh_gateway,omitempty"`
	// Protocol and ConnectTimeout override those of the mesh's config entries.
	Protocol       Protocol      `json:"protocol,omitempty"`
	ConnectTimeout time.Duration `json:"connect_timeout_ns,omitempty"`
}

func (d Destination) String() string {
	name := d.Name
	if d.PreparedQuery {
		name = "query:" + name
	}
	if d.Datacenter != "" {
		name += "@" + d.Datacenter
	}
	return name
}

// GatewayMode says whose mesh gateways lead to another datacenter. Empty leaves that
// to the mesh's config entries.
type GatewayMode string

// The values of GatewayMode.
const (
	GatewayNone   GatewayMode = "none"
	GatewayLocal  GatewayMode = "local"
	GatewayRemote GatewayMode = "remote"
)

// Expose serves one path of the program as plain HTTP, to anyone.
type Expose struct {
	Listen address.Address `json:"listen"`
	Path   string          `json:"path"`
	To     address.Address `json:"to"`
	// HTTP2 has the program asked in HTTP/2, whichever version the request came in.
	HTTP2 bool `json:"http2,omitempty"`
}

// IsEmpty reports whether there is no listener.
func (l Listeners) IsEmpty() bool { return len(l.Addresses()) == 0 }

// Addresses lists where the proxy listens, each address once.
func (l Listeners) Addresses() (all []address.Address) {
	for _, e := range l.Exposed {
		if !slices.Contains(all, e.Listen) {
			all = append(all, e.Listen)
		}
	}
	if l.Inbound != nil {
		all = append(all, l.Inbound.Listen)
	}
	for _, u := range l.Upstreams {
		all = append(all, u.Listen)
	}
	return all
}

// TakesCalls reports whether there is a program to which callers could be admitted.
func (l Listeners) TakesCalls() bool { return l.Inbound != nil && l.Inbound.To != address.Address{} }

// UpstreamAt returns the upstream that listens at an address, or nil.
func (l Listeners) UpstreamAt(at address.Address) *Upstream {
	if i := slices.IndexFunc(l.Upstreams, func(u Upstream) bool { return u.Listen == at }); i >= 0 {
		return &l.Upstreams[i]
	}
	return nil
}

// Map returns a copy in which change has replaced each address.
func (l Listeners) Map(change func(address.Address) (address.Address, error)) (Listeners, error) {
	l.Upstreams, l.Exposed = slices.Clone(l.Upstreams), slices.Clone(l.Exposed)
	var all []*address.Address
	if l.Inbound != nil {
		l.Inbound = new(*l.Inbound)
		all = append(all, &l.Inbound.Listen, &l.Inbound.To)
	}
	for i := range l.Upstreams {
		all = append(all, &l.Upstreams[i].Listen)
	}
	for i := range l.Exposed {
		all = append(all, &l.Exposed[i].Listen, &l.Exposed[i].To)
	}
	for _, a := range all {
		var err error
		if *a, err = change(*a); err != nil {
			return Listeners{}, err
		}
	}
	return l, nil
}

// Check refuses listeners that no node allows.
func (l Listeners) Check() error {
	if len(l.Upstreams) > MaxUpstreams || len(l.Exposed) > MaxExposed {
		return fmt.Errorf("a proxy has at most %d upstreams and %d exposed paths", MaxUpstreams, MaxExposed)
	}
	listening := l.Addresses()
	for i, a := range listening {
		if slices.ContainsFunc(listening[:i], a.Overlaps) {
			return errfix.With(fmt.Errorf("two listeners have the address %s", a), "give each a port of its own")
		}
	}
	if l.TakesCalls() {
		if err := checkProgram(l.Inbound.To, listening); err != nil {
			return fmt.Errorf("inbound: %w", err)
		}
	}
	for _, u := range l.Upstreams {
		if !u.Listen.IsLocal() {
			return errfix.With(fmt.Errorf("upstream %q: whoever reaches %s could call as this service", u.Destination, u.Listen),
				"listen on loopback or on a socket")
		}
	}
	for i, e := range l.Exposed {
		err := checkProgram(e.To, listening)
		switch {
		case !strings.HasPrefix(e.Path, "/") || strings.ContainsAny(e.Path, "?# \t\r\n"):
			err = errfix.With(errors.New("it is not a path"), `write one such as "/health", with no query`)
		case slices.ContainsFunc(l.Exposed[:i], func(other Expose) bool { return other.Listen == e.Listen && other.Path == e.Path && other != e }):
			err = errfix.With(fmt.Errorf("it leads to two places from %s", e.Listen), "keep one")
		}
		if err != nil {
			return fmt.Errorf("expose %.128q: %w", e.Path, err)
		}
	}
	return nil
}

func checkProgram(to address.Address, listening []address.Address) error {
	switch {
	case !to.IsLocal():
		return errfix.With(fmt.Errorf("the program's address %s is neither loopback nor a socket", to), `have the program listen on 127.0.0.1, and give its port alone`)
	case slices.ContainsFunc(listening, to.Overlaps):
		return errfix.With(fmt.Errorf("the program's address %s is one of the proxy's own", to), "give the program a port of its own")
	}
	return nil
}

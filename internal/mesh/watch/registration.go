package watch

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/address"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

const (
	registrationInterval = 2 * time.Second
	aboutRegistration    = "the sidecar's registration: "
)

// registration is a proxy or a gateway in the local agent, with central settings merged in.
type registration struct {
	Kind, Service, Address string
	Port                   int
	Ports                  []json.RawMessage
	Proxy                  struct {
		DestinationServiceName, Mode                string
		LocalServiceAddress, LocalServiceSocketPath string
		LocalServicePort                            int
		Config                                      proxyConfig
		MeshGateway                                 struct{ Mode mesh.GatewayMode }
		Upstreams                                   []registeredUpstream
		EnvoyExtensions                             []struct{ Name string }
		Expose                                      struct {
			Checks bool
			Paths  []struct {
				ListenerPort, LocalPathPort int
				Path, Protocol              string
			}
		}
	}
}

type registeredUpstream struct {
	DestinationType, DestinationName, Datacenter                string
	DestinationNamespace, DestinationPartition, DestinationPeer string
	DestinationPort                                             string
	LocalBindAddress, LocalBindSocketPath, LocalBindSocketMode  string
	LocalBindPort                                               int
	CentrallyConfigured                                         bool
	Config                                                      proxyConfig
	MeshGateway                                                 struct{ Mode mesh.GatewayMode }
}

func unsupported(format string, args ...any) error {
	return errfix.With(fmt.Errorf(format+" is not supported", args...), "remove it, or keep Envoy for this service")
}

// registrationsQuestion is one poll for all sidecars, since the agent can block only for one.
func registrationsQuestion(class string) question[map[string]registration] {
	return question[map[string]registration]{
		queryKey: queryKey{"registrations", class}, schedule: schedule{operation: "mesh", pool: rulePool, interval: registrationInterval},
		read: func(c *call) (all map[string]registration, err error) {
			err = c.get("/v1/agent/services", url.Values{"filter": {`Kind != ""`}}, &all)
			return all, err
		},
	}
}

var errNotRegistered = errors.New("no sidecar is registered")

// idPrefix starts the ID that Nomad gives each of an allocation's services.
func idPrefix(allocID string) string { return "_nomad-task-" + allocID + "-" }

func findRegistration(all map[string]registration, allocID, service string) (found registration, err error) {
	var ids []string
	var other error
	for _, id := range slices.Sorted(maps.Keys(all)) {
		switch r := all[id]; {
		case !strings.HasPrefix(id, idPrefix(allocID)):
		case r.Kind == "connect-proxy" && r.Proxy.DestinationServiceName == service:
			found, ids = r, append(ids, id)
		case strings.HasSuffix(r.Kind, "-gateway"):
			other = unsupported("being a gateway (%s)", r.Kind)
		}
	}
	switch len(ids) {
	case 0:
		return found, cmp.Or(other, errNotRegistered)
	case 1:
		return found, nil
	default:
		return found, errfix.With(fmt.Errorf("%d sidecars of this allocation are registered for service %q: %q", len(ids), service, ids), "keep one")
	}
}

// listeners returns err if the whole registration is refused, and refused for the
// upstreams that it has left out.
func (r registration) listeners() (l mesh.Listeners, refused []error, err error) {
	p := r.Proxy
	switch {
	case p.Mode == "transparent":
		return l, nil, unsupported("transparent proxying")
	case len(p.EnvoyExtensions) > 0:
		return l, nil, unsupported("the Envoy extension %.64q", p.EnvoyExtensions[0].Name)
	case len(r.Ports) > 1:
		return l, nil, unsupported("a service with several named ports")
	case p.Expose.Checks:
		return l, nil, errfix.With(errors.New("Expose.Checks is not supported"), "remove it from Consul's config entries, and set expose = true on each check in the job")
	}
	if err := p.Config.checkOverrides(); err != nil {
		return l, nil, err
	}
	bindAddress := cmp.Or(p.Config.text("bind_address"), r.Address)
	if l.Inbound, err = r.inbound(bindAddress); err != nil {
		return l, nil, err
	}
	for _, path := range p.Expose.Paths {
		listen, listenErr := registeredAddress("", bindAddress, path.ListenerPort, netip.Addr{})
		to, toErr := registeredAddress("", p.LocalServiceAddress, path.LocalPathPort, address.Loopback)
		if err := cmp.Or(listenErr, toErr); err != nil {
			return l, nil, fmt.Errorf("expose %.128q: %w", path.Path, err)
		}
		// Nomad copies a check's path as written, and only the path is matched.
		text, _, _ := strings.Cut(path.Path, "?")
		l.Exposed = append(l.Exposed, mesh.Expose{Listen: listen, Path: text, To: to, HTTP2: path.Protocol == "http2" || path.Protocol == "grpc"})
	}
	for _, u := range p.Upstreams {
		if u.CentrallyConfigured || u.DestinationName == mesh.Wildcard {
			continue
		}
		if upstream, err := u.upstream(p.MeshGateway.Mode); err != nil {
			refused = append(refused, fmt.Errorf("upstream %.64q: %w", u.DestinationName, err))
		} else {
			l.Upstreams = append(l.Upstreams, upstream)
		}
	}
	return l, refused, nil
}

func (r registration) inbound(bindAddress string) (*mesh.Inbound, error) {
	p := r.Proxy
	var configErr error
	set := settings{p.Config, &configErr}
	listen, listenErr := registeredAddress("", bindAddress, cmp.Or(set.number("bind_port"), r.Port), netip.Addr{})
	to, toErr := registeredAddress(p.LocalServiceSocketPath, p.LocalServiceAddress, p.LocalServicePort, address.Loopback)
	if p.LocalServicePort == 0 && p.LocalServiceSocketPath == "" {
		to, toErr = address.Address{}, nil
	}
	inbound := &mesh.Inbound{
		Listen: listen, To: to, ConnectTimeout: set.milliseconds("local_connect_timeout_ms"), MaxConnections: set.number("max_inbound_connections"),
		Protocol: mesh.Protocol(p.Config.text("protocol")),
		Timeouts: mesh.Timeouts{Request: set.milliseconds("local_request_timeout_ms"), Idle: set.milliseconds("local_idle_timeout_ms")},
	}
	return inbound, cmp.Or(configErr, listenErr, toErr)
}

func (u registeredUpstream) upstream(proxyMode mesh.GatewayMode) (upstream mesh.Upstream, err error) {
	switch {
	case u.DestinationPeer != "":
		return upstream, unsupported("the cluster peer %.64q", u.DestinationPeer)
	case !isDefault(u.DestinationNamespace) || !isDefault(u.DestinationPartition):
		return upstream, unsupported("another namespace or partition")
	case u.DestinationPort != "":
		return upstream, unsupported("a named destination port")
	}
	var configErr error
	set := settings{u.Config, &configErr}
	to := mesh.Destination{
		Name: u.DestinationName, PreparedQuery: u.DestinationType == "prepared_query", MeshGateway: cmp.Or(u.MeshGateway.Mode, proxyMode),
		Protocol: mesh.Protocol(u.Config.text("protocol")), ConnectTimeout: set.milliseconds("connect_timeout_ms"),
	}
	if u.Datacenter != "" {
		to.Datacenter, err = config.ParseDatacenter(u.Datacenter)
	}
	limits := set.block("limits")
	listen, listenErr := registeredAddress(u.LocalBindSocketPath, u.LocalBindAddress, u.LocalBindPort, address.Loopback)
	upstream = mesh.Upstream{
		Listen: listen, Destination: to, MaxConnections: limits.number("max_connections"), MaxRequests: limits.number("max_concurrent_requests"),
		Ejection: set.block("passive_health_check").ejection(),
	}
	if listen.IsSocket() {
		mode, modeErr := strconv.ParseUint(cmp.Or(u.LocalBindSocketMode, "600"), 8, 9)
		if upstream.SocketMode = fs.FileMode(mode); modeErr != nil {
			return upstream, fmt.Errorf("%.16q is not a socket's mode", u.LocalBindSocketMode)
		}
	}
	return upstream, cmp.Or(err, config.CheckServiceName(to.Name), u.Config.checkOverrides(), configErr, listenErr)
}

func isDefault(name string) bool { return name == "" || name == "default" }

func registeredAddress(socket, host string, port int, bareIP netip.Addr) (address.Address, error) {
	if socket != "" {
		return address.Parse("unix://"+socket, bareIP)
	}
	return address.Parse(net.JoinHostPort(strings.Trim(host, "[]"), strconv.Itoa(port)), bareIP)
}

// registeredListeners returns the listeners, or why there are none.
func (b *builder) registeredListeners() (l mesh.Listeners, refusal string) {
	all := ask(b.Watcher, registrationsQuestion(b.class))
	if need(b, "read the sidecar's registration", all); !all.known {
		return b.previous.Listeners, b.previous.Refusal
	}
	l, refused, err := b.task.listenersIn(all.value)
	switch {
	case errors.Is(err, errNotRegistered):
		// Nomad removes it before a stop, and callers take a while to notice.
		b.Waiting = cmp.Or(b.Waiting, err)
		return b.previous.Listeners, b.previous.Refusal
	case err != nil:
		b.refusef(aboutRegistration+"%w", err)
		return mesh.Listeners{}, err.Error()
	}
	for _, err := range refused {
		b.refusef(aboutRegistration+"%w", err)
	}
	return l, ""
}

func (t Task) listenersIn(all map[string]registration) (l mesh.Listeners, refused []error, err error) {
	found, err := findRegistration(all, t.AllocID, t.Service)
	if errors.Is(err, errNotRegistered) {
		return l, nil, errfix.With(fmt.Errorf("%w in Consul for service %q of this allocation", err, t.Service),
			fmt.Sprintf("give the group a service of that name with a sidecar_service, and a token that reads %[1]s-sidecar-proxy, or put listeners in the proxy block", t.Service))
	}
	if err == nil {
		l, refused, err = found.listeners()
	}
	if err == nil {
		l, err = t.Check(l)
	}
	return l, refused, err
}

// CheckRegistrations returns what would fail the task's start, if its allocation had
// these sidecars and gateways. It needs only the task's Service and Check.
func (t Task) CheckRegistrations(services []api.AgentService) error {
	all := map[string]registration{}
	for i, service := range services {
		var r registration
		encoded, err := json.Marshal(service)
		if err = cmp.Or(err, json.Unmarshal(encoded, &r)); err != nil {
			return err
		}
		all[fmt.Sprint(idPrefix(t.AllocID), i)] = r
	}
	_, refused, err := t.listenersIn(all)
	if err = cmp.Or(append([]error{err}, refused...)...); err != nil && !errors.Is(err, errNotRegistered) {
		return fmt.Errorf(aboutRegistration+"%w", err)
	}
	return err
}

package watch

import (
	"cmp"
	"fmt"
	"math"
	"net"
	"net/netip"
	"net/url"
	"slices"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
)

const (
	// healthInterval is for a query that gets no connection on which to block.
	healthInterval = time.Second
	// gatewayInterval is for the names under which gateways are registered, not their health.
	gatewayInterval = 15 * time.Second
	dnsInterval     = 15 * time.Second

	// maxWeight is Consul's for Envoy.
	maxWeight = 128
)

// healthEntry is one instance, with only what decides whether and where to dial it.
type healthEntry struct {
	Node struct {
		Node, Address   string
		TaggedAddresses struct{ WAN string }
	}
	Service struct {
		ID, Address, PeerName string
		Port                  int
		TaggedAddresses       struct {
			WAN struct {
				Address string
				Port    int
			}
		}
		Weights *struct{ Passing, Warning int }
	}
	Checks []struct{ Status string }
}

func sortEntries(entries []healthEntry) {
	slices.SortFunc(entries, func(a, b healthEntry) int {
		return cmp.Or(cmp.Compare(a.Node.Node, b.Node.Node), cmp.Compare(a.Service.ID, b.Service.ID))
	})
}

// weight is 0 for an instance that must get no connection. Maintenance is a critical check.
func (e healthEntry) weight(onlyPassing bool) int {
	weights := cmp.Or(e.Service.Weights, &struct{ Passing, Warning int }{1, 1})
	weight := weights.Passing
	for _, check := range e.Checks {
		switch {
		case check.Status == "passing":
		case check.Status == "warning" && !onlyPassing:
			weight = weights.Warning
		default:
			return 0
		}
	}
	return min(max(weight, 0), maxWeight)
}

func anyUsable(entries []healthEntry, onlyPassing bool) bool {
	return slices.ContainsFunc(entries, func(e healthEntry) bool { return e.weight(onlyPassing) > 0 })
}

// address is the service's, else the node's. Across datacenters each prefers its WAN address.
func (e healthEntry) address(wan bool) (host string, port int) {
	if !wan {
		return cmp.Or(e.Service.Address, e.Node.Address), e.Service.Port
	}
	tagged := e.Service.TaggedAddresses.WAN
	return cmp.Or(tagged.Address, e.Service.Address, e.Node.TaggedAddresses.WAN, e.Node.Address), cmp.Or(tagged.Port, e.Service.Port)
}

func poolFor(datacenter, localDC string) pool {
	if datacenter == localDC {
		return localPool
	}
	return remotePool
}

// healthQuestion does not ask for passing instances, which would leave out warnings.
func healthQuestion(class, path, filter, datacenter, localDC string) question[[]healthEntry] {
	query := url.Values{"dc": {datacenter}}
	if filter != "" {
		query.Set("filter", filter)
	}
	return question[[]healthEntry]{
		queryKey: queryKey{"health " + path + "?" + query.Encode(), class},
		schedule: schedule{operation: "mesh", pool: poolFor(datacenter, localDC), blockBelow: blockingReads, interval: healthInterval},
		read: func(c *call) (entries []healthEntry, err error) {
			err = c.get("/v1/health/"+path, query, &entries)
			sortEntries(entries)
			return entries, err
		},
		isEmpty: func(entries []healthEntry) bool { return len(entries) == 0 },
	}
}

func (r *routeBuilder) instances(entries []healthEntry, onlyPassing, wan bool) (instances []mesh.Instance) {
	for _, e := range entries {
		host, port := e.address(wan)
		if weight := e.weight(onlyPassing); weight > 0 && port > 0 && port <= math.MaxUint16 {
			for _, ip := range r.resolve(host) {
				instances = append(instances, mesh.Instance{Address: netip.AddrPortFrom(ip.Unmap(), uint16(port)), Weight: weight})
			}
		}
	}
	return instances
}

// resolve looks a name up on the host, since a proxy can read no resolv.conf.
func (r *routeBuilder) resolve(host string) []netip.Addr {
	if ip, err := netip.ParseAddr(host); err == nil {
		return []netip.Addr{ip}
	}
	a := ask(r.Watcher, question[[]netip.Addr]{
		queryKey: queryKey{name: "dns " + host}, schedule: schedule{pool: remotePool, interval: dnsInterval},
		read: func(c *call) ([]netip.Addr, error) {
			ips, err := net.DefaultResolver.LookupNetIP(c.ctx, "ip", host)
			slices.SortFunc(ips, netip.Addr.Compare)
			return ips, err
		},
	})
	if !want(r, a) && a.err != nil {
		r.notef("An instance of upstream %q is left out, since its address %.256q cannot be resolved", r.previous.Destination, host)
	}
	return a.value
}

// gateways returns our datacenter's mesh gateways, or the other's by their WAN addresses.
func (r *routeBuilder) gateways(theirs string, mode mesh.GatewayMode) (instances []mesh.Instance, err error) {
	datacenter := theirs
	if mode == mesh.GatewayLocal {
		datacenter = r.self.Datacenter
	}
	names := ask(r.Watcher, gatewayNamesQuestion(r.class, datacenter, r.self.Datacenter))
	if !want(r, names) {
		return nil, fmt.Errorf("find the mesh gateways: %w", cmp.Or(names.err, errNoAnswer))
	}
	for _, name := range names.value {
		// An ordinary service may have the same name.
		health := ask(r.Watcher, healthQuestion(r.class, "service/"+name, isGateway, datacenter, r.self.Datacenter))
		if !want(r, health) {
			err = cmp.Or(health.err, errNoAnswer)
		}
		instances = append(instances, r.instances(health.value, false, mode == mesh.GatewayRemote)...)
	}
	return instances, err
}

const isGateway = `Service.Kind == "mesh-gateway"`

// gatewayNamesQuestion uses the route behind Consul's own UI. No other lists services
// by kind in every release.
func gatewayNamesQuestion(class, datacenter, localDC string) question[[]string] {
	return question[[]string]{
		queryKey: queryKey{"gateways " + datacenter, class},
		schedule: schedule{operation: "mesh", pool: poolFor(datacenter, localDC), interval: gatewayInterval},
		read: func(c *call) (names []string, err error) {
			var services []struct{ Kind, Name, PeerName string }
			err = c.get("/v1/internal/ui/services", url.Values{"dc": {datacenter}, "filter": {isGateway}}, &services)
			for _, service := range services {
				if service.Kind == "mesh-gateway" && service.PeerName == "" {
					names = append(names, service.Name)
				}
			}
			slices.Sort(names)
			return slices.Compact(names), err
		},
		isEmpty: func(names []string) bool { return len(names) == 0 },
	}
}

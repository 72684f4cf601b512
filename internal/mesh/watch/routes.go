package watch

import (
	"cmp"
	"fmt"
	"net/url"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

// A prepared query cannot block.
const preparedQueryInterval = 5 * time.Second

// route returns settled = false while a first answer is on its way. The last route
// stays meanwhile, and wherever Consul cannot be read.
func (b *builder) route(to mesh.Destination) (route mesh.Route, settled bool) {
	previous, _ := b.previous.Route(to)
	r := routeBuilder{builder: b, previous: previous}
	if to.PreparedQuery {
		route = r.preparedQuery(to)
	} else {
		route = r.discoveryChain(to)
	}
	if r.pending {
		return previous, false
	}
	if route.Refusal != "" {
		b.problemf("upstream %q: %s", to, route.Refusal)
	}
	return route, true
}

// routeBuilder builds one route.
type routeBuilder struct {
	*builder

	previous mesh.Route
	pending  bool
}

// want reports whether there is a value to use.
func want[T any](r *routeBuilder, a answer[T]) bool {
	r.pending = r.pending || a.pending()
	return a.known
}

// unreadable keeps the last route, or says why there is none.
func (r *routeBuilder) unreadable(err error) mesh.Route {
	if len(r.previous.AllTargets()) > 0 || r.previous.Refusal != "" || err == nil {
		return r.previous
	}
	return mesh.Route{Destination: r.previous.Destination, Resolver: mesh.Resolver{Targets: []mesh.Target{{Name: r.previous.Destination.Name, Problem: err.Error()}}}}
}

// mayRead returns an error unless Consul says that the token can read a service.
func (r *routeBuilder) mayRead(service string) (rights targetRights, err error) {
	if r.class == noACLs {
		return targetRights{true, true, true}, nil
	}
	a := ask(r.Watcher, targetRightsQuestion(r.token, r.class, service))
	switch {
	case !want(r, a):
		return rights, cmp.Or(a.err, errNoAnswer)
	case !a.value.service:
		err = errfix.With(fmt.Errorf("%s lacks service:read on %q", r.tokenName(), service), readAllFix)
		r.refusef("upstream %q: %w", r.previous.Destination, err)
	}
	return a.value, err
}

const readAllFix = `give it a service identity, or service_prefix "" and node_prefix "" with policy = "read"`

func (r *routeBuilder) discoveryChain(to mesh.Destination) mesh.Route {
	if _, err := r.mayRead(to.Name); err != nil {
		return r.unreadable(err)
	}
	a := ask(r.Watcher, chainQuestion(r.class, to, r.self.Datacenter))
	if !want(r, a) {
		return r.unreadable(a.err)
	}
	empty := mesh.Route{Destination: to, Protocol: r.task.served(a.value.Protocol)}
	// A dry run first, so that nothing is watched for a chain that is refused.
	dry := chainRouter{chain: a.value, route: empty, target: func(chainTarget) mesh.Target { return mesh.Target{} }}
	if err := dry.build(); err != nil {
		empty.Refusal = err.Error()
		return empty
	}
	router := chainRouter{chain: a.value, route: empty, target: r.target}
	_ = router.build() // as the dry run has
	return router.route
}

func (r *routeBuilder) target(t chainTarget) mesh.Target {
	// The identity is the target's, since a terminating gateway has a name of its own.
	target := mesh.Target{Name: t.Service + "@" + t.Datacenter, SNI: t.SNI, Identity: identity.ServiceID(r.self.TrustDomain, t.Datacenter, t.Service).String()}
	if t.ServiceSubset != "" {
		target.Name = t.ServiceSubset + "." + target.Name
	}
	rights, err := r.mayRead(t.Service)
	if err != nil {
		return r.lastKnown(target, err)
	}
	a := ask(r.Watcher, healthQuestion(r.class, "connect/"+t.Service, t.Subset.Filter, t.Datacenter, r.self.Datacenter))
	if !want(r, a) {
		return r.lastKnown(target, a.err)
	}
	if len(a.value) == 0 && (!rights.sidecars || !rights.nodes) {
		target.Problem = fmt.Sprintf("%s cannot read every node and %s-sidecar-proxy, and Consul hides what it cannot read; %s", r.tokenName(), t.Service, readAllFix)
		r.notef("Upstream %q has no instances: %s", r.previous.Destination, target.Problem)
	}
	remote := t.Datacenter != r.self.Datacenter
	mode := t.MeshGateway.Mode
	if !remote || mode != mesh.GatewayLocal && mode != mesh.GatewayRemote {
		target.Instances = r.instances(a.value, t.Subset.OnlyPassing, remote)
		return target
	}
	gateways, err := r.gateways(t.Datacenter, mode)
	if err != nil {
		return r.lastKnown(target, err)
	}
	// TLS passes through a gateway, and the health that counts is still the target's.
	if target.ViaGateway = true; anyUsable(a.value, t.Subset.OnlyPassing) {
		if target.Instances = gateways; len(gateways) == 0 {
			target.Problem = fmt.Sprintf("no %s mesh gateway is healthy", mode)
		}
	}
	return target
}

// lastKnown gives a target the instances that it had before Consul failed to list them.
func (r *routeBuilder) lastKnown(target mesh.Target, err error) mesh.Target {
	for _, previous := range r.previous.AllTargets() {
		if previous.Name == target.Name && len(previous.Instances) > 0 {
			target.Instances, target.ViaGateway = previous.Instances, previous.ViaGateway
			return target
		}
	}
	target.Problem = cmp.Or(err, errNoAnswer).Error()
	return target
}

// queryResult is a prepared query's. It names no service if there is no such query.
type queryResult struct {
	Service, Namespace, Datacenter string
	Nodes                          []healthEntry
}

func (r *routeBuilder) preparedQuery(to mesh.Destination) mesh.Route {
	datacenter := cmp.Or(to.Datacenter, r.self.Datacenter)
	a := ask(r.Watcher, question[queryResult]{
		queryKey: queryKey{fmt.Sprintf("query %q %q", to.Name, datacenter), r.class},
		// It may fail over to another datacenter.
		schedule: schedule{operation: "mesh", pool: remotePool, interval: preparedQueryInterval},
		read: func(c *call) (result queryResult, err error) {
			if err = c.get("/v1/query/"+to.Name+"/execute", url.Values{"connect": {"true"}, "dc": {datacenter}}, &result); isNotFound(err) {
				err = nil
			}
			sortEntries(result.Nodes) // Consul shuffles them
			return result, err
		},
		isEmpty: func(result queryResult) bool { return len(result.Nodes) == 0 },
	})
	if !want(r, a) {
		return r.unreadable(a.err)
	}
	result := a.value
	target := mesh.Target{Name: to.Name, SNI: to.Name + ".default." + datacenter + ".query." + r.self.TrustDomain}
	switch {
	case result.Service == "":
		target.Problem = "Consul has no such prepared query"
	case !isDefault(result.Namespace) || len(result.Nodes) > 0 && result.Nodes[0].Service.PeerName != "":
		return mesh.Route{Destination: to, Refusal: unsupported("its result in a cluster peer or another namespace").Error()}
	default:
		found := cmp.Or(result.Datacenter, datacenter)
		target.Name, target.Identity = result.Service+"@"+found, identity.ServiceID(r.self.TrustDomain, found, result.Service).String()
		target.Instances = r.instances(result.Nodes, false, found != r.self.Datacenter)
	}
	return mesh.Route{
		Destination: to, Protocol: r.task.served(httpProtocol(string(to.Protocol))), Resolver: mesh.Resolver{ConnectTimeout: to.ConnectTimeout, Targets: []mesh.Target{target}},
	}
}

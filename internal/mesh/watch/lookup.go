package watch

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

// Lookup answers single questions as a caller's proxy would find them answered. It has a
// hub of its own, so that it takes nothing from the proxies. Calls must not overlap.
type Lookup struct {
	watcher *Watcher
	self    identity.ID
	issuer  issuer.Credential
}

// NewLookup contacts nothing. self needs only a trust domain. An empty token is the
// endpoint's own.
func NewLookup(settings config.Consul, self identity.ID, credential issuer.Credential, defaultIntention mesh.Action) *Lookup {
	w := NewHub(settings, func(string, error) {}).Watch(Task{Service: self.Service, Version: mesh.Version, DefaultIntention: defaultIntention})
	w.token = credential.Token
	return &Lookup{watcher: w, self: self, issuer: credential}
}

// Close ends its requests.
func (l *Lookup) Close() { l.watcher.hub.Close() }

// settle repeats read until no answer that it needs is on its way.
func (l *Lookup) settle(ctx context.Context, read func(*routeBuilder) error) error {
	defer l.watcher.Close()
	for {
		r := &routeBuilder{builder: &builder{Watcher: l.watcher, self: l.self, previous: &mesh.Snapshot{}, issuer: l.issuer}}
		err := l.prepare(r)
		if err == nil && !r.pending {
			err = read(r)
		}
		if !r.pending {
			return err
		}
		select {
		case <-l.watcher.changed:
		case <-ctx.Done():
			return errors.New("no answer from Consul in time")
		}
	}
}

func (*Lookup) prepare(r *routeBuilder) error {
	class := ask(r.Watcher, classQuestion(r.token))
	if r.class = class.value; !want(r, class) || r.self.Datacenter != "" {
		return class.err
	}
	// Consul lists the nearest first, and asks no rights for it.
	all := ask(r.Watcher, question[[]string]{
		queryKey: queryKey{name: "datacenters"}, schedule: schedule{pool: localPool, interval: rightsInterval},
		read: func(c *call) (names []string, err error) {
			if err = c.get("/v1/catalog/datacenters", nil, &names); err == nil && len(names) == 0 {
				err = errNotConsuls
			}
			return names, err
		},
	})
	if want(r, all) {
		r.self.Datacenter = all.value[0]
	}
	return all.err
}

// Route returns the way to a destination.
func (l *Lookup) Route(ctx context.Context, to mesh.Destination) (route mesh.Route, err error) {
	err = l.settle(ctx, func(r *routeBuilder) error {
		r.previous.Destination = to
		route = r.discoveryChain(to)
		if r.Refused != nil || len(route.Targets) == 0 || route.Targets[0].Identity != "" {
			return r.Refused
		}
		return errors.New(route.Targets[0].Problem) // the chain could not be read
	})
	return route, err
}

// Registered is what the catalog has of one service.
type Registered struct {
	// All counts its instances, and InMesh its sidecars and native instances, healthy or not.
	All, InMesh int
	// Healthy are the service's own addresses, and not those of its sidecars.
	Healthy []mesh.Instance
}

// Registered reads the catalog of the service's datacenter.
func (l *Lookup) Registered(ctx context.Context, service identity.ID) (found Registered, err error) {
	err = l.settle(ctx, func(r *routeBuilder) error {
		read := func(kind string) answer[[]healthEntry] {
			a := ask(r.Watcher, healthQuestion(r.class, kind+"/"+service.Service, "", service.Datacenter, r.self.Datacenter))
			want(r, a)
			return a
		}
		own, inMesh := read("service"), read("connect")
		found = Registered{len(own.value), len(inMesh.value), r.instances(own.value, false, service.Datacenter != r.self.Datacenter)}
		return cmp.Or(own.err, inMesh.err)
	})
	return found, err
}

// Intentions returns who may call a service, and that service's own protocol.
func (l *Lookup) Intentions(ctx context.Context, service string) (intentions *mesh.Intentions, protocol mesh.Protocol, err error) {
	err = l.settle(ctx, func(r *routeBuilder) error {
		rules, byDefault := ask(r.Watcher, rulesQuestion(r.class, service)), ask(r.Watcher, defaultQuestion(r.self.TrustDomain, r.class != noACLs))
		chain := ask(r.Watcher, chainQuestion(r.class, mesh.Destination{Name: service}, r.self.Datacenter))
		r.pending = rules.pending() || byDefault.pending() || chain.pending()
		intentions, protocol = r.task.withDefault(&mesh.Intentions{Rules: rules.value, ConsulDefault: byDefault.value}), chain.value.Protocol
		if consul.IsTokenRefused(rules.err) {
			return errfix.With(fmt.Errorf("%s may not read the intentions of %q", r.tokenName(), service), readAllFix)
		}
		return cmp.Or(rules.err, chain.err)
	})
	return intentions, protocol, err
}

package probe

import (
	"cmp"
	"context"
	"fmt"
	"net/url"
	"slices"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
)

// findInstances follows every route and split, and within each the first target that
// has instances, since a proxy fails over only from one that has none left.
func (p *prober) findInstances(ctx context.Context) error {
	to := p.target.Destination
	upstream := slices.IndexFunc(p.Upstreams, func(u mesh.Upstream) bool {
		return u.Destination.Name == to.Name && !u.Destination.PreparedQuery && (to.Datacenter == "" || to.Datacenter == u.Destination.Datacenter)
	})
	if upstream >= 0 {
		to = p.Upstreams[upstream].Destination
	} else if len(p.Upstreams) > 0 {
		p.notef("The task's proxy has no upstream for %s", to)
	}
	route, err := p.Directory.Route(ctx, to)
	if err == nil && route.Refusal != "" {
		err = fmt.Errorf("a proxy refuses its config entries: %s", route.Refusal)
	}
	if err != nil {
		return fmt.Errorf("look up service %q: %w", to, err)
	}
	var done []string
	for _, resolver := range append(route.Resolvers, route.Resolver) {
		if len(resolver.Targets) == 0 {
			continue
		}
		target := resolver.Targets[max(slices.IndexFunc(resolver.Targets, func(t mesh.Target) bool { return len(t.Instances) > 0 }), 0)]
		if first := resolver.Targets[0].Name; target.Name != first {
			p.notef("%s has no healthy instance, so calls fail over to %s", first, target.Name)
		}
		if !slices.Contains(done, target.Name) {
			done = append(done, target.Name)
			if err := p.addTarget(ctx, target, upstream >= 0); err != nil {
				return fmt.Errorf("look up service %q: %w", target.Name, err)
			}
		}
	}
	return nil
}

// addTarget falls back on the service's own addresses if none of it is in the mesh, as
// for a program that serves its files by itself. A proxy would not.
func (p *prober) addTarget(ctx context.Context, target mesh.Target, byProxy bool) error {
	uri, err := url.Parse(target.Identity)
	if err != nil {
		return err
	}
	id, err := identity.ParseID(uri)
	if err != nil {
		return err
	}
	if len(target.Instances) == 0 {
		found, err := p.Directory.Registered(ctx, id)
		if err != nil {
			return err
		}
		var v verdict
		switch {
		case found.InMesh == 0 && len(found.Healthy) > 0 && !byProxy:
			target.Instances, target.SNI = found.Healthy, p.dnsName(id.Service)
		case target.Problem != "":
			v = because(NoInstance, "it has no instance that the caller can find").withFix("%s", target.Problem)
		case found.InMesh == 0 && found.All == 0:
			v = because(NoInstance, "no such service is registered").withFix("check the name with consul catalog services, and that its job runs and has a service block")
		case found.InMesh == 0 && byProxy:
			v = because(NoInstance, "it is registered, but not in the mesh, and a proxy calls only that").
				withFix("give its service block connect { native = true }, or a sidecar_service")
		default:
			v = because(NoInstance, "none of its %d registered instances is both healthy and chosen by its resolver", cmp.Or(found.InMesh, found.All)).
				withFix("see its checks in nomad alloc status, and the subset's filter if it has one")
		}
		if v.cause != "" {
			c := &call{Result: Result{Service: target.Name}}
			c.set(v)
			p.calls = append(p.calls, c)
		}
	}
	want := expectation{service: cmp.Or(p.target.Expect, id.Service), datacenter: id.Datacenter}
	for _, instance := range target.Instances {
		p.calls = append(p.calls, &call{Result: Result{Address: instance.Address, Service: target.Name}, serverName: target.SNI, want: want})
	}
	return nil
}

package plan

import (
	"cmp"
	"fmt"
	"slices"
)

// A chain follows one service's router, splitters and resolvers as Consul does
// when it compiles a discovery chain, keeping only what decides whether a write
// is accepted.
type chain struct {
	mesh     Mesh
	service  string
	protocol Protocol
	// first is the service that the protocol was taken from.
	first string
	// split holds true for each splitter under way, and false once it is done.
	split map[string]bool
	err   error
}

// A subset is a service's instances, or a named part of them.
type subset struct{ service, name string }

// compile returns the protocol of a service's chain, and the first reason why
// Consul would refuse that chain.
func (m Mesh) compile(service string) (Protocol, error) {
	c := chain{mesh: m, service: service}
	router := m[Key{Router, service}]
	if router != nil {
		c.record(service)
		for _, route := range router.spec.Routes {
			c.follow(router, route.Destination)
		}
	}
	c.splitOrResolve(service)
	c.protocol = cmp.Or(c.protocol, m.declared(service))

	if routing := cmp.Or(router, m[Key{Splitter, service}]); routing != nil && !c.protocol.httpLike() {
		c.failf("%s needs http, http2 or grpc, and %q would be %s", routing, c.first, c.protocol)
	}
	return c.protocol, c.err
}

func (c *chain) failf(format string, args ...any) {
	if c.err == nil {
		c.err = fmt.Errorf(format, args...)
	}
}

func (c *chain) record(service string) {
	switch p := c.mesh.declared(service); {
	case c.protocol == "":
		c.protocol, c.first = p, service
	case p != c.protocol:
		c.failf("the discovery chain of %q would mix %s (%q) and %s (%q)", c.service, c.protocol, c.first, p, service)
	}
}

// follow goes where a route or a split leads.
func (c *chain) follow(from *Entry, t target) {
	service, ok := from.local(t)
	switch {
	case !ok:
		// The target is not ours to see. Consul accepted the entry, so it agrees.
		c.record(fold(from.Name))
	case t.ServiceSubset != "" || from.Key() == Key{Splitter, service}:
		c.resolveWithFailover(subset{service, t.ServiceSubset})
	default:
		c.splitOrResolve(service)
	}
}

func (c *chain) splitOrResolve(service string) {
	splitter := c.mesh[Key{Splitter, service}]
	if splitter == nil {
		c.resolveWithFailover(subset{service: service})
		return
	}
	if underWay, seen := c.split[service]; seen {
		if underWay {
			c.failf("%s would lead back to itself", splitter)
		}
		return
	}
	if c.split == nil {
		c.split = map[string]bool{}
	}
	c.split[service] = true
	for _, t := range splitter.spec.Splits {
		c.follow(splitter, t)
	}
	c.split[service] = false
}

// resolveWithFailover resolves a subset and its failovers, but not theirs.
func (c *chain) resolveWithFailover(at subset) {
	at, resolver := c.resolve(at)
	if resolver == nil {
		return
	}
	section, ok := resolver.spec.Failover[at.name]
	if !ok {
		section, ok = resolver.spec.Failover[wildcard]
	}
	if !ok {
		return
	}
	for _, t := range section.targets() {
		if next, ok := at.rewritten(resolver, t); ok {
			c.resolve(next)
		}
	}
}

// resolve follows redirects and default subsets. It returns where they end, and
// the resolver there if there is one.
func (c *chain) resolve(at subset) (subset, *Entry) {
	var passed []subset
	for {
		c.record(at.service)
		resolver := c.mesh[Key{Resolver, at.service}]
		var s spec
		if resolver != nil {
			s = resolver.spec
		}
		if slices.Contains(passed, at) {
			c.failf("%s would redirect in a circle", resolver)
			return at, nil
		}
		passed = append(passed, at)

		if s.Redirect != nil {
			next, ok := at.rewritten(resolver, *s.Redirect)
			if !ok {
				return at, nil
			}
			if next != at {
				at = next
				continue
			}
		}
		if at.name == "" && s.DefaultSubset != "" {
			at.name = s.DefaultSubset
			continue
		}
		if _, defined := s.Subsets[at.name]; at.name != "" && !defined {
			c.failf("the discovery chain of %q would use subset %q, which %q does not define", c.service, at.name, at.service)
		}
		return at, resolver
	}
}

// rewritten applies a redirect or a failover. The subset carries over only
// within one service.
func (s subset) rewritten(by *Entry, t target) (subset, bool) {
	service, ok := by.local(t)
	if service != s.service {
		s = subset{service: service}
	}
	s.name = cmp.Or(t.ServiceSubset, s.name)
	return s, ok
}

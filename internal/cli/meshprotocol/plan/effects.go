package plan

import (
	"fmt"
	"slices"
)

// A follower is an entry that does not hold a service to a protocol, but whose
// effect depends on it.
type follower struct {
	entry *Entry
	// service is folded, or the wildcard for every service.
	service string
	// fits reports whether the entry takes effect under a protocol.
	fits func(Protocol) bool
	// does says what the entry does where it fits.
	does string
}

func (m Mesh) followers() []follower {
	var found []follower
	for _, e := range m.ofKind(Ingress, HTTPRoute, TCPRoute, ServiceDefaults) {
		add := func(service string, fits func(Protocol) bool, format string, args ...any) {
			found = append(found, follower{e, fold(service), fits, fmt.Sprintf(format, args...)})
		}
		for _, l := range e.spec.Listeners {
			if slices.ContainsFunc(l.Services, func(s exposed) bool { return s.Name == wildcard }) {
				add(wildcard, l.protocol().is, "exposes every %s service on port %d", l.protocol(), l.Port)
			}
		}
		for _, rule := range e.spec.Rules {
			for _, s := range rule.Services {
				add(s.Name, Protocol.httpLike, "is accepted by its API gateway only for an HTTP service")
			}
		}
		for _, s := range e.spec.Services {
			add(s.Name, TCP.is, "is accepted by its API gateway only for a tcp service")
		}
		for _, o := range e.spec.UpstreamConfig.Overrides {
			if p := storedProtocol(o.Protocol); o.Protocol != "" && o.Peer == "" {
				add(o.Name, p.is, "makes %q call it with %s", e.Name, p)
			}
		}
	}
	return slices.CompactFunc(found, func(a, b follower) bool {
		return a.entry == b.entry && a.service == b.service && a.does == b.does
	})
}

func (p Protocol) is(other Protocol) bool { return p == other }

func (f follower) follows(service string) bool { return f.service == service || f.service == wildcard }

// warnOfSideEffects reports what Consul would let change silently.
func (s *switcher) warnOfSideEffects() {
	followers := s.start.followers()
	for _, name := range s.Services {
		service := fold(name)
		if !s.moving[service] {
			continue
		}
		from := s.start.effective(service)
		for _, f := range followers {
			switch before, after := f.fits(from), f.fits(s.Protocol); {
			case !f.follows(service):
			case f.service == wildcard && after:
				s.warnf("%q becomes REACHABLE through %s, which %s, unless an intention denies the gateway.", name, f.entry, f.does)
			case f.service == wildcard && before:
				s.warnf("%q drops out of %s, which %s.", name, f.entry, f.does)
			case before && !after:
				s.warnf("%q no longer fits %s, which %s. Change that entry yourself.", name, f.entry, f.does)
			}
		}
		if defaults := s.start[Key{ServiceDefaults, service}]; defaults != nil && s.Protocol == TCP {
			for _, extension := range defaults.spec.EnvoyExtensions {
				s.warnf("%s has the Envoy extension %q. If that checks or limits HTTP requests, it no longer can.", defaults, extension.Name)
			}
		}
	}
}

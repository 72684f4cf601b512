package plan

import (
	"cmp"
	"encoding/json"
	"maps"
	"slices"
)

const (
	wildcard     = "*"
	defaultScope = "default"
)

// spec is the part of an entry that planning reads. Each kind fills a few fields.
type spec struct {
	Kind        Kind
	Name        string
	ModifyIndex uint64
	Namespace   string
	Partition   string

	// proxy-defaults; JSON fields match in any case, as Consul matches this key.
	Config struct{ Protocol json.RawMessage }

	// service-defaults
	Protocol        string
	EnvoyExtensions []struct{ Name string }
	UpstreamConfig  struct{ Overrides []upstreamOverride }

	// service-router, service-splitter
	Routes []struct{ Destination target }
	Splits []target

	// service-resolver
	DefaultSubset string
	Subsets       map[string]struct{}
	Redirect      *target
	Failover      map[string]failover

	// service-intentions
	JWT     struct{ Providers []struct{} }
	Sources []source

	// ingress-gateway
	Listeners []listener

	// http-route; tcp-route and exported-services
	Rules    []struct{ Services []namedService }
	Services []namedService
}

// A target is where a route, split, redirect or failover sends traffic.
type target struct {
	Service       string
	ServiceSubset string
	Namespace     string
	Partition     string
	Peer          string
}

type failover struct {
	target
	Targets []target
}

func (f failover) targets() []target {
	if len(f.Targets) > 0 {
		return f.Targets
	}
	return []target{f.target}
}

type upstreamOverride struct{ Name, Peer, Protocol string }

type source struct {
	Name        string
	Peer        string
	Action      Action
	Permissions []struct{}
}

type listener struct {
	Port     int
	Protocol string
	Services []exposed
}

// exposed is one service behind a listener.
type exposed struct {
	Name            string
	Namespace       string
	Partition       string
	Hosts           []string
	RequestHeaders  *struct{}
	ResponseHeaders *struct{}
}

type namedService struct {
	Name      string
	Consumers []struct{ Peer, PeerName, SamenessGroup string }
}

// inScope reports whether a reference stays in the entry's own namespace and
// partition. Entries elsewhere are not read, so planning leaves them to Consul.
func (e *Entry) inScope(namespace, partition string) bool {
	same := func(named, own string) bool { return named == "" || named == cmp.Or(own, defaultScope) }
	return same(namespace, e.spec.Namespace) && same(partition, e.spec.Partition)
}

// local returns the folded name of the service that t leads to, unless that is
// a peer's or out of scope.
func (e *Entry) local(t target) (string, bool) {
	return fold(cmp.Or(t.Service, e.Name)), t.Peer == "" && e.inScope(t.Namespace, t.Partition)
}

// other is local for targets that are not the entry's own service.
func (e *Entry) other(t target) (string, bool) {
	name, ok := e.local(t)
	return name, ok && name != fold(e.Name)
}

// named returns the folded name of a service behind one of e's listeners, unless
// it is the wildcard or out of scope.
func (e *Entry) named(s exposed) (string, bool) {
	return fold(s.Name), s.Name != wildcard && e.inScope(s.Namespace, s.Partition)
}

// A link is an entry's demand that another service share a protocol.
type link struct {
	verb string
	// to is folded, and spelled is as the entry has it.
	to, spelled string
}

// links lists the other services that a chain's entry or a gateway names.
func (e *Entry) links() []link {
	var links []link
	add := func(verb string, t target) {
		if name, ok := e.other(t); ok && !slices.Contains(links, link{verb, name, t.Service}) {
			links = append(links, link{verb, name, t.Service})
		}
	}
	for _, route := range e.spec.Routes {
		add("routes to", route.Destination)
	}
	for _, split := range e.spec.Splits {
		add("splits to", split)
	}
	if e.spec.Redirect != nil {
		add("redirects to", *e.spec.Redirect)
	}
	for _, subset := range slices.Sorted(maps.Keys(e.spec.Failover)) {
		for _, t := range e.spec.Failover[subset].targets() {
			add("fails over to", t)
		}
	}
	for _, l := range e.spec.Listeners {
		for _, s := range l.Services {
			if name, ok := e.named(s); ok {
				links = append(links, link{"exposes", name, s.Name})
			}
		}
	}
	return links
}

func (e *Entry) linksTo(service string) bool {
	return e != nil && slices.ContainsFunc(e.links(), func(l link) bool { return l.to == service })
}

func (e *Entry) hasPermissions() bool {
	return e != nil && slices.ContainsFunc(e.spec.Sources, func(s source) bool { return len(s.Permissions) > 0 })
}

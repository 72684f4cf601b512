package plan

import (
	"fmt"
	"slices"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/printable"
)

// An Explanation says what a service's protocol is, and what holds it there.
type Explanation struct {
	service  string
	protocol Protocol
	source   string
	// direct holds what pins the service itself, and indirect what pins the
	// services that are tied to it.
	direct, indirect []pin
	tied             []string
	affected         []pin
}

type pin struct {
	entry  *Entry
	reason string
}

// Explain finds every entry that bears on a service's protocol.
func Explain(mesh Mesh, name string) Explanation {
	service := fold(name)
	x := Explanation{service: name, protocol: mesh.effective(service), source: mesh.sourceOf(service)}

	others := map[string]bool{}
	for _, t := range mesh.tied([]string{name}, func(*Entry, string, string) bool { return true }) {
		x.tied = append(x.tied, t.service)
		others[fold(t.service)] = true
	}
	for _, e := range mesh.ofKind(Ingress, Intentions, Router, Splitter, Resolver) {
		if reason := e.demandOn(func(s string) bool { return s == service }); reason != "" {
			x.direct = append(x.direct, pin{e, reason})
		} else if reason := e.demandOn(func(s string) bool { return others[s] }); reason != "" {
			x.indirect = append(x.indirect, pin{e, reason})
		}
	}
	for _, f := range mesh.followers() {
		if f.follows(service) {
			x.affected = append(x.affected, pin{f.entry, f.does})
		}
	}
	return x
}

func (m Mesh) sourceOf(service string) string {
	defaults := m[Key{ServiceDefaults, service}]
	global, proxyDefaults := m.global()
	switch {
	case m.effective(service) != m.declared(service):
		return fmt.Sprintf("the services that %s sends its traffic to", m[Key{Splitter, service}])
	case defaults != nil && defaults.spec.Protocol != "":
		return defaults.String()
	case defaults != nil && global != TCP:
		return fmt.Sprintf("%s, which has no Protocol and so hides the %s of %s", defaults, global, proxyDefaults)
	case defaults == nil && proxyDefaults != nil:
		return proxyDefaults.String()
	}
	return "Consul's default; no entry sets one"
}

// demandOn says how the entry restricts the protocol of the matching services,
// if it does.
func (e *Entry) demandOn(matches func(service string) bool) string {
	var demands []string
	own := e.Kind != Ingress && matches(fold(e.Name))
	if own && (e.Kind == Router || e.Kind == Splitter) {
		demands = append(demands, "needs http, http2 or grpc")
	}
	if sources := e.l7Sources(); own && len(sources) > 0 {
		demands = append(demands, fmt.Sprintf("checks each request of %s, which needs http, http2 or grpc", printable.Quoted(sources)))
	}
	for _, l := range e.spec.Listeners {
		for _, s := range l.Services {
			if service, ok := e.named(s); ok && matches(service) {
				demands = append(demands, fmt.Sprintf("has a listener for %q on port %d with protocol %s", s.Name, l.Port, l.protocol()))
			}
		}
	}
	for _, l := range e.links() {
		if e.Kind.inChain() && (own || matches(l.to)) {
			demands = append(demands, fmt.Sprintf("%s %q", l.verb, l.spelled))
		}
	}
	return strings.Join(demands, "; ")
}

// HasGateways reports whether Text has any use for a Usage.
func (x Explanation) HasGateways() bool {
	return slices.ContainsFunc(slices.Concat(x.direct, x.indirect), func(p pin) bool { return p.entry.Kind == Ingress })
}

// Text returns the explanation for an operator to read.
func (x Explanation) Text(usage Usage) string {
	var b strings.Builder
	fmt.Fprintf(&b, "Service   = %s\nProtocol  = %s\nSet by    = %s\n", x.service, x.protocol, x.source)
	if len(x.tied) > 0 {
		fmt.Fprintf(&b, "Tied to   = %s\n", strings.Join(x.tied, ", "))
	}
	if len(x.direct) == 0 {
		b.WriteString("\nNo entry pins the protocol.\n")
	}
	list := func(heading string, pins []pin, usage func(string) string) {
		if len(pins) > 0 {
			fmt.Fprintf(&b, "\n%s:\n", heading)
		}
		for _, p := range pins {
			fmt.Fprintf(&b, "  - %s %s\n", p.entry, p.reason)
			if p.entry.Kind == Ingress && usage != nil {
				fmt.Fprintf(&b, "      %s\n", usage(p.entry.Name))
			}
		}
	}
	list("Pinned by", x.direct, usage.describe)
	list("Pinned through the services that it is tied to", x.indirect, usage.describe)
	list("Not pinned by, but a switch affects", x.affected, nil)
	return b.String()
}

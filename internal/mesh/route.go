package mesh

import (
	"net/netip"
	"slices"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/httprule"
)

// Route says where connections, or requests, to one destination go.
type Route struct {
	Destination Destination `json:"destination"`
	// Refusal, if set, is why none can be made.
	Refusal string `json:"refusal,omitempty"`
	// Resolver is for a route without Rules.
	Resolver

	// These are for HTTP. The first of the Rules that matches a request takes it.
	Protocol  Protocol    `json:"protocol,omitempty"`
	Rules     []RouteRule `json:"rules,omitempty"`
	Resolvers []Resolver  `json:"resolvers,omitempty"`
}

// Resolver is a choice of instances.
type Resolver struct {
	ConnectTimeout time.Duration `json:"connect_timeout_ns,omitempty"`
	Balancing      Balancing     `json:"balancing,omitempty"`
	// Targets holds the first choice, and then those to fail over to.
	Targets []Target `json:"targets,omitempty"`
}

// Target is one service, or a subset of it, in one datacenter.
type Target struct {
	Name string `json:"name"`
	// SNI is what gateways route by.
	SNI string `json:"sni"`
	// Identity is the SPIFFE ID that the server must prove.
	Identity string `json:"identity"`
	// Instances are the healthy ones, or the mesh gateways that lead to them.
	Instances  []Instance `json:"instances,omitempty"`
	ViaGateway bool       `json:"via_gateway,omitempty"`
	// Problem says why there are no instances, if there is more to say than that.
	Problem string `json:"problem,omitempty"`
}

// Instance is one address to dial.
type Instance struct {
	Address netip.AddrPort `json:"address"`
	Weight  int            `json:"weight"`
}

// RouteRule is one route of a service-router, or the one that takes every request.
type RouteRule struct {
	Match         httprule.Match        `json:"match,omitzero"`
	PrefixRewrite string                `json:"prefix_rewrite,omitempty"`
	Timeouts      Timeouts              `json:"timeouts,omitzero"`
	Retry         httprule.Retry        `json:"retry,omitzero"`
	Hash          []httprule.HashPolicy `json:"hash,omitempty"`
	Headers       Headers               `json:"headers,omitzero"`
	// Splits has at least one, and no weight of 0.
	Splits []Split `json:"splits"`
}

// WholeWeight is 100 percent in Consul's smallest steps.
const WholeWeight = 10_000

// Split is a share of a rule's requests.
type Split struct {
	Weight int `json:"weight"`
	// Resolver is an index into the route's Resolvers.
	Resolver int `json:"resolver"`
	// Headers are changed before the rule's own.
	Headers Headers `json:"headers,omitzero"`
}

// Headers has the changes to a request and to its response.
type Headers struct {
	Request  httprule.HeaderChanges `json:"request,omitzero"`
	Response httprule.HeaderChanges `json:"response,omitzero"`
}

// Timeouts limit one HTTP request. Zero is no limit.
type Timeouts struct {
	// Request runs from the end of the request to the end of the response.
	Request time.Duration `json:"request_ns,omitempty"`
	// Idle is for silence in both directions.
	Idle time.Duration `json:"idle_ns,omitempty"`
}

// Choice is the way that one request takes.
type Choice struct {
	Rule     *RouteRule
	Split    *Split
	Resolver *Resolver
}

// Choose returns the way for a request, if a rule matches. A route without rules takes any.
func (r *Route) Choose(request *httprule.Request, random uint64) (Choice, bool) {
	if len(r.Rules) == 0 {
		return Choice{&RouteRule{}, &Split{}, &r.Resolver}, true
	}
	for i := range r.Rules {
		if rule := &r.Rules[i]; rule.Match.Matches(request) {
			split := &rule.Splits[whoseTurn(rule.Splits, func(s Split) int { return s.Weight }, random)]
			return Choice{rule, split, &r.Resolvers[split.Resolver]}, true
		}
	}
	return Choice{}, false
}

// AllTargets lists every target that the route may use, each once.
func (r *Route) AllTargets() []Target {
	all := slices.Clip(r.Targets)
	for _, resolver := range r.Resolvers {
		for _, target := range resolver.Targets {
			if !slices.ContainsFunc(all, func(other Target) bool { return other.Name == target.Name }) {
				all = append(all, target)
			}
		}
	}
	return all
}

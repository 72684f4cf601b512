package watch

import (
	"cmp"
	"encoding/json"
	"fmt"
	"math"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/httprule"
)

const chainInterval = 10 * time.Second

// chain is a compiled discovery chain. consul/api drops a target's Peer and Partition,
// without which we would call the wrong service, and a split's changes to headers.
type chain struct {
	Protocol  mesh.Protocol
	StartNode string
	Nodes     map[string]chainNode
	Targets   map[string]chainTarget
}

type chainNode struct {
	Type   string
	Routes []struct {
		Definition struct {
			Match       struct{ HTTP httpMatch }
			Destination routeDestination
		}
		NextNode string
	}
	Splits []struct {
		Definition headerChanges
		Weight     float64
		NextNode   string
	}
	Resolver struct {
		ConnectTimeout, RequestTimeout duration
		Target                         string
		Failover                       struct{ Targets []string }
	}
	LoadBalancer loadBalancer
}

type chainTarget struct {
	Service, ServiceSubset, Namespace, Partition, Datacenter, Peer string

	SNI         string
	External    bool
	MeshGateway struct{ Mode mesh.GatewayMode }
	Subset      struct {
		Filter      string
		OnlyPassing bool
	}
}

// duration is text or nanoseconds, by the field and by Consul's release.
type duration time.Duration

func (d *duration) UnmarshalJSON(data []byte) error {
	var text string
	if json.Unmarshal(data, &text) != nil {
		var nanoseconds float64
		err := json.Unmarshal(data, &nanoseconds)
		*d = duration(nanoseconds)
		return err
	}
	parsed, err := time.ParseDuration(cmp.Or(text, "0"))
	*d = duration(parsed)
	return err
}

// limit is 0 for a negative timeout, which is how Consul says that there is none.
func (d duration) limit() time.Duration { return max(time.Duration(d), 0) }

func chainQuestion(class string, to mesh.Destination, localDC string) question[chain] {
	var overrides struct {
		OverrideMeshGateway struct {
			Mode mesh.GatewayMode `json:",omitempty"`
		}
		OverrideProtocol       mesh.Protocol `json:",omitempty"`
		OverrideConnectTimeout string        `json:",omitempty"`
	}
	if overrides.OverrideMeshGateway.Mode, overrides.OverrideProtocol = to.MeshGateway, to.Protocol; to.ConnectTimeout > 0 {
		overrides.OverrideConnectTimeout = to.ConnectTimeout.String()
	}
	datacenter := cmp.Or(to.Datacenter, localDC)
	return question[chain]{
		queryKey: queryKey{fmt.Sprintf("chain %q %q %q", to.Name, datacenter, overrides), class},
		schedule: schedule{operation: "mesh", pool: localPool, blockBelow: blockingReads / 2, interval: chainInterval},
		read: func(c *call) (chain, error) {
			var reply struct{ Chain chain }
			err := c.post("/v1/discovery-chain/"+to.Name, url.Values{"compile-dc": {datacenter}}, overrides, &reply)
			if _, whole := reply.Chain.Nodes[reply.Chain.StartNode]; err == nil && !whole {
				err = errNotConsuls
			}
			reply.Chain.Protocol = httpProtocol(string(reply.Chain.Protocol))
			return reply.Chain, err
		},
	}
}

// httpProtocol is empty for TCP, which is what Consul takes any other name for.
func httpProtocol(name string) mesh.Protocol {
	if protocol := mesh.Protocol(strings.ToLower(name)); protocol.IsHTTP() {
		return protocol
	}
	return ""
}

// protocol returns that of the service's own callers. A registration has it only if the
// job says so, or the agent merges central settings in. Otherwise the chain tells.
func (b *builder) protocol(inbound *mesh.Inbound) (protocol mesh.Protocol, known bool) {
	if b.task.Version < mesh.HTTPVersion || inbound.Protocol != "" {
		return b.task.served(httpProtocol(string(inbound.Protocol))), true
	}
	own := ask(b.Watcher, chainQuestion(b.class, mesh.Destination{Name: b.task.Service}, b.self.Datacenter))
	if need(b, "read the service's protocol", own); !own.known {
		return b.previous.Protocol, b.previous.Listeners.TakesCalls()
	}
	return own.value.Protocol, true
}

// served returns the protocol as which the task's proxy carries a service.
func (t Task) served(protocol mesh.Protocol) mesh.Protocol {
	if t.Version < mesh.HTTPVersion {
		return ""
	}
	return protocol
}

// chainRouter turns a chain into a route.
type chainRouter struct {
	chain chain
	route mesh.Route

	// target fills in one target's instances.
	target func(chainTarget) mesh.Target
	// resolverNodes names the node of each of the route's Resolvers.
	resolverNodes []string
}

func (c *chainRouter) build() (err error) {
	start := c.chain.Nodes[c.chain.StartNode]
	switch {
	case c.route.Protocol.IsHTTP():
	case start.Type == "resolver":
		c.route.Resolver, err = c.resolver(start)
		return err
	default:
		// To take the default route instead would misroute without a word.
		return fmt.Errorf("its service-%s needs a newer proxy; restart the task", start.Type)
	}
	if start.Type != "router" {
		return c.addRule(mesh.RouteRule{Timeouts: mesh.Timeouts{Request: start.Resolver.RequestTimeout.limit()}}, start, c.chain.StartNode)
	}
	for i, route := range start.Routes {
		rule, err := route.Definition.Destination.rule()
		if err == nil {
			rule.Match, err = route.Definition.Match.HTTP.match()
		}
		if err == nil {
			err = c.addRule(rule, c.chain.Nodes[route.NextNode], route.NextNode)
		}
		if err != nil {
			return fmt.Errorf("route %d of its service-router: %w", i+1, err)
		}
	}
	if len(c.route.Rules) == 0 {
		return errNotConsuls
	}
	return nil
}

// addRule takes the splitter or the resolver that a rule leads to.
func (c *chainRouter) addRule(rule mesh.RouteRule, next chainNode, name string) error {
	add := func(name string, weight int, changes headerChanges) error {
		index, resolverErr := c.resolverIndex(name)
		headers, headersErr := changes.headers()
		rule.Splits = append(rule.Splits, mesh.Split{Weight: weight, Resolver: index, Headers: headers})
		return cmp.Or(resolverErr, headersErr)
	}
	var err error
	if next.Type != "splitter" {
		err = add(name, mesh.WholeWeight, headerChanges{})
	}
	for _, split := range next.Splits {
		if weight := int(math.Round(split.Weight * mesh.WholeWeight / 100)); weight > 0 {
			err = cmp.Or(err, add(split.NextNode, weight, split.Definition))
		}
	}
	if len(rule.Splits) == 0 {
		return errNotConsuls
	}
	if next.LoadBalancer.hashes() {
		var hashErr error
		rule.Hash, hashErr = next.LoadBalancer.hashPolicies()
		err = cmp.Or(err, hashErr)
	}
	c.route.Rules = append(c.route.Rules, rule)
	return err
}

func (c *chainRouter) resolverIndex(name string) (int, error) {
	if index := slices.Index(c.resolverNodes, name); index >= 0 {
		return index, nil
	}
	resolver, err := c.resolver(c.chain.Nodes[name])
	c.resolverNodes, c.route.Resolvers = append(c.resolverNodes, name), append(c.route.Resolvers, resolver)
	return len(c.route.Resolvers) - 1, err
}

func (c *chainRouter) resolver(node chainNode) (resolver mesh.Resolver, err error) {
	if node.Type != "resolver" {
		return resolver, errNotConsuls
	}
	resolver.ConnectTimeout = node.Resolver.ConnectTimeout.limit()
	switch policy := node.LoadBalancer.Policy; {
	case policy == "" || policy == "round_robin":
	case policy == "least_request":
		resolver.Balancing = mesh.LeastConnections
	case node.LoadBalancer.hashes() && c.route.Protocol.IsHTTP():
		resolver.Balancing = mesh.Hash
	case policy == "random", c.chain.Protocol == "": // with no request to hash, Envoy picks at random too
		resolver.Balancing = mesh.Random
	default:
		return resolver, unsupported("the load balancing policy %.32q", policy)
	}
	for _, id := range append([]string{node.Resolver.Target}, node.Resolver.Failover.Targets...) {
		switch t, listed := c.chain.Targets[id]; {
		case !listed:
			return resolver, errNotConsuls
		case t.Peer != "":
			return resolver, unsupported("its target in the cluster peer %.64q", t.Peer)
		case t.External:
			return resolver, unsupported("the ExternalSNI of service %.64q", t.Service)
		case !isDefault(t.Namespace) || !isDefault(t.Partition):
			return resolver, unsupported("its target in another namespace or partition")
		default:
			resolver.Targets = append(resolver.Targets, c.target(t))
		}
	}
	return resolver, nil
}

type loadBalancer struct {
	Policy       string
	HashPolicies []struct {
		Field, FieldValue  string
		SourceIP, Terminal bool
		CookieConfig       struct {
			Session bool
			TTL     duration
			Path    string
		}
	}
}

func (l loadBalancer) hashes() bool { return l.Policy == "ring_hash" || l.Policy == "maglev" }

func (l loadBalancer) hashPolicies() (policies []httprule.HashPolicy, err error) {
	for _, p := range l.HashPolicies {
		policy := httprule.HashPolicy{SourceIP: p.SourceIP, Terminal: p.Terminal}
		switch cookie := p.CookieConfig; {
		case p.SourceIP:
		case p.Field == "header":
			policy.Header = httprule.HeaderName(p.FieldValue)
		case p.Field == "query_parameter":
			policy.Parameter = p.FieldValue
		case p.Field == "cookie":
			policy.Cookie, policy.SetCookie, policy.CookiePath = p.FieldValue, cookie.Session || cookie.TTL > 0, cookie.Path
			if !cookie.Session {
				policy.CookieTTL = cookie.TTL.limit()
			}
		default:
			return nil, unsupported("hashing by %.32q", p.Field)
		}
		policies = append(policies, policy)
	}
	return policies, nil
}

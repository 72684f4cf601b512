package protocoltest

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
)

// A Graph is a random set of entries, and a switch to try on it.
type Graph struct {
	// Services holds every service that the entries can name.
	Services []string
	// Entries is JSON to write in order. Some entries do not fit the ones before
	// them, and the judge is to drop those.
	Entries []string

	Switched []string
	Protocol string
}

type generator struct {
	*rand.Rand
	Graph
	protocols map[string]string
}

// RandomGraph returns the same Graph for the same seed.
func RandomGraph(seed uint64) Graph {
	g := generator{Rand: rand.New(rand.NewPCG(seed, 0)), protocols: map[string]string{}}
	g.Services = []string{"a", "b", "c", "d", "e", "f"}[:3+g.IntN(4)]
	usual := g.defaults()
	for _, generate := range []func(string){g.resolver, g.splitter, g.router, g.resolver, g.intentions} {
		for _, i := range g.Perm(len(g.Services)) {
			if g.IntN(5) < 2 {
				generate(g.Services[i])
			}
		}
	}
	for _, name := range []string{"edge", "internal"}[:g.IntN(3)] {
		g.gateway(name)
	}

	for _, i := range g.Perm(len(g.Services))[:1+g.IntN(2)] {
		g.Switched = append(g.Switched, g.Services[i])
	}
	g.Protocol = g.pick(slices.DeleteFunc([]string{"tcp", "tcp", "http", "http2", "grpc"}, func(p string) bool { return p == usual })...)
	return g.Graph
}

func (g *generator) pick(choices ...string) string { return choices[g.IntN(len(choices))] }

func (g *generator) add(kind, name, fields string, args ...any) {
	g.Entries = append(g.Entries, fmt.Sprintf(`{"Kind":%q,"Name":%q,%s}`, kind, name, fmt.Sprintf(fields, args...)))
}

// defaults gives most services one protocol, which it returns.
func (g *generator) defaults() string {
	usual, global := g.pick("tcp", "http", "http", "grpc"), "tcp"
	if g.IntN(2) == 0 {
		global = g.pick(usual, "http")
		g.add("proxy-defaults", "global", `"Config":{%q:%q}`, g.pick("protocol", "Protocol"), global)
	}
	for _, s := range g.Services {
		g.protocols[s] = g.pick(usual, usual, usual, usual, "tcp", "http")
		switch p := g.protocols[s]; {
		case p == global && g.IntN(2) == 0:
		case p == "tcp" && g.IntN(2) == 0:
			g.add("service-defaults", s, `"MeshGateway":{"Mode":"local"}`)
		default:
			g.add("service-defaults", s, `"Protocol":%q`, p)
		}
	}
	return usual
}

func (g *generator) target() string {
	return fmt.Sprintf(`"Service":%q%s`, g.pick(g.Services...), g.pick("", "", "", `,"ServiceSubset":"v1"`))
}

func (g *generator) resolver(s string) {
	const subsets = `"ConnectTimeout":"7s","Subsets":{"v1":{"Filter":"Service.Meta.v == 1"},"v2":{"OnlyPassing":true}}`
	switch g.IntN(6) {
	case 0:
		g.add("service-resolver", s, `"Redirect":{%s}`, g.target())
	case 1:
		g.add("service-resolver", s, `"Failover":{"*":{%s}}`, g.target())
	case 2:
		g.add("service-resolver", s, `%s,"Failover":{"v1":{%s},"*":{"Datacenters":["dc2"]}}`, subsets, g.target())
	case 3:
		g.add("service-resolver", s, `%s,"DefaultSubset":"v1","Failover":{"v1":{%s}}`, subsets, g.target())
	case 4:
		g.add("service-resolver", s, `%s,"Redirect":{%s}`, subsets, g.target())
	default:
		g.add("service-resolver", s, "%s", subsets)
	}
}

func (g *generator) splitter(s string) {
	if g.IntN(2) == 0 {
		g.add("service-splitter", s, `"Splits":[{"Weight":66.67},{"Weight":33.33,%s}]`, g.target())
		return
	}
	g.add("service-splitter", s, `"Splits":[{"Weight":90,%s},{"Weight":10,%s}]`, g.target(), g.target())
}

func (g *generator) router(s string) {
	var routes []string
	for i := range g.IntN(3) {
		routes = append(routes, fmt.Sprintf(`{"Match":{"HTTP":{"PathPrefix":"/%d"}},"Destination":{%s,"RequestTimeout":"3s"}}`, i, g.target()))
	}
	g.add("service-router", s, `"Routes":[%s]`, strings.Join(routes, ","))
}

func (g *generator) intentions(s string) {
	g.add("service-intentions", s, `"Sources":[{"Name":"ui",%s},{"Name":"*","Action":%q}]`,
		g.pick(`"Action":"allow"`, `"Permissions":[{"Action":"allow","HTTP":{"PathPrefix":"/public"}}]`), g.pick("allow", "deny"))
}

func (g *generator) gateway(name string) {
	var listeners []string
	for i := range 1 + g.IntN(2) {
		first, second := g.pick(g.Services...), g.pick(g.Services...)
		p, services := g.protocols[first], fmt.Sprintf(`{"Name":%q}`, first)
		switch choice := g.IntN(4); {
		case p == "tcp":
		case choice == 0:
			services = fmt.Sprintf(`{"Name":%q,"Hosts":["%s.example.com"]}`, first, first)
		case choice == 1 && second != first:
			services += fmt.Sprintf(`,{"Name":%q}`, second)
		case choice == 2:
			services += `,{"Name":"*"}`
		}
		listeners = append(listeners, fmt.Sprintf(`{"Port":%d,"Protocol":%q,"Services":[%s]}`, 8080+i, p, services))
	}
	g.add("ingress-gateway", name, `"Listeners":[%s]`, strings.Join(listeners, ","))
}

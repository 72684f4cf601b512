package cli

import (
	"cmp"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
)

// proxyJSON is part of statusJSON, and its keys stay too.
type proxyJSON struct {
	ChangedAt   time.Time `json:"changed_at"`
	ConfirmedAt time.Time `json:"confirmed_at,omitzero"`
	// Answering says whether the counters, MaxConnections and Restarts are known.
	Answering      bool   `json:"answering"`
	MaxConnections int    `json:"max_connections,omitempty"`
	Restarts       int    `json:"restarts,omitempty"`
	Refusal        string `json:"refusal,omitempty"`

	Listeners     []listenerJSON `json:"listeners"`
	Intentions    []ruleJSON     `json:"intentions,omitempty"`
	DefaultPolicy string         `json:"default_policy,omitempty"`
}

type listenerJSON struct {
	Kind    string `json:"kind"`
	Address string `json:"address"`
	// To is the program's address, or an upstream's name.
	To       string        `json:"to"`
	Path     string        `json:"path,omitempty"`
	Protocol string        `json:"protocol,omitempty"`
	Refusal  string        `json:"refusal,omitempty"`
	Targets  []targetJSON  `json:"targets,omitempty"`
	Routes   []routeJSON   `json:"routes,omitempty"`
	Counters *countersJSON `json:"counters,omitempty"`
}

type countersJSON struct {
	Open      int64         `json:"open"`
	OK        uint64        `json:"ok"`
	Denied    uint64        `json:"denied"`
	Failed    uint64        `json:"failed"`
	OverLimit uint64        `json:"over_limit"`
	Received  uint64        `json:"received_bytes"`
	Sent      uint64        `json:"sent_bytes"`
	Requests  *requestsJSON `json:"requests,omitempty"`
}

type requestsJSON struct {
	Open      int64             `json:"open"`
	Classes   map[string]uint64 `json:"classes"`
	Denied    uint64            `json:"denied"`
	Failed    uint64            `json:"failed"`
	OverLimit uint64            `json:"over_limit"`
	Retries   uint64            `json:"retries"`
	Ejections uint64            `json:"ejections"`
}

type routeJSON struct {
	Match  string      `json:"match"`
	Splits []splitJSON `json:"splits"`
}

type splitJSON struct {
	Percent float64 `json:"percent"`
	// Targets names the first choice, and then those to fail over to.
	Targets []string `json:"targets"`
}

type targetJSON struct {
	Name       string         `json:"name"`
	Identity   string         `json:"identity"`
	ViaGateway bool           `json:"via_gateway,omitempty"`
	Problem    string         `json:"problem,omitempty"`
	Instances  []instanceJSON `json:"instances"`
}

type instanceJSON struct {
	Address string `json:"address"`
	Weight  int    `json:"weight"`
}

type ruleJSON struct {
	Source      string           `json:"source"`
	Destination string           `json:"destination"`
	Action      string           `json:"action"`
	Refusal     string           `json:"refusal,omitempty"`
	Permissions []permissionJSON `json:"permissions,omitempty"`
}

type permissionJSON struct {
	Action  string `json:"action"`
	Match   string `json:"match"`
	Refusal string `json:"refusal,omitempty"`
}

func newProxyJSON(status mesh.Status) proxyJSON {
	s, report := status.Snapshot, cmp.Or(status.Report, &mesh.Report{})
	out := proxyJSON{
		ChangedAt: status.ChangedAt, ConfirmedAt: status.ConfirmedAt, Refusal: s.Refusal, Listeners: []listenerJSON{},
		Answering: status.Report != nil, MaxConnections: report.MaxConnections, Restarts: report.Restarts,
	}
	add := func(listener listenerJSON, counters mesh.Counters) {
		if out.Answering {
			listener.Counters = newCountersJSON(counters)
		}
		out.Listeners = append(out.Listeners, listener)
	}
	if in := s.Listeners.Inbound; in != nil {
		listener := listenerJSON{Kind: "inbound", Address: in.Listen.String(), To: in.To.String(), Protocol: protocolName(s.Protocol), Refusal: s.TLS.Incoming.Refusal}
		if !s.Listeners.TakesCalls() {
			listener.To, listener.Refusal = "", "the service has no port, and so takes no calls"
		}
		add(listener, report.Inbound)
	}
	for _, u := range s.Listeners.Upstreams {
		route, _ := s.Route(u.Destination)
		add(listenerJSON{
			Kind: "upstream", Address: u.Listen.String(), To: u.Destination.String(), Protocol: protocolName(route.Protocol),
			Refusal: cmp.Or(route.Refusal, s.TLS.Outgoing.Refusal), Targets: newTargetsJSON(route.AllTargets()), Routes: newRoutesJSON(route),
		}, report.Upstreams[u.Destination.String()])
	}
	for _, e := range s.Listeners.Exposed {
		add(listenerJSON{Kind: "expose", Address: e.Listen.String(), To: e.To.String(), Path: e.Path}, report.Exposed)
	}
	if s.Intentions != nil {
		out.DefaultPolicy = cmp.Or(string(s.Intentions.Default), "unknown")
		for _, rule := range s.Intentions.Rules {
			out.Intentions = append(out.Intentions, newRuleJSON(rule))
		}
	}
	return out
}

func protocolName(protocol mesh.Protocol) string { return cmp.Or(string(protocol), "tcp") }

func newCountersJSON(c mesh.Counters) *countersJSON {
	out := &countersJSON{Open: c.Open, OK: c.OK, Denied: c.Denied, Failed: c.Failed, OverLimit: c.OverLimit, Received: c.Received, Sent: c.Sent}
	if r := c.Requests; r != nil {
		out.Requests = &requestsJSON{
			Open: r.Open, Classes: map[string]uint64{}, Denied: r.Denied, Failed: r.Failed, OverLimit: r.OverLimit, Retries: r.Retries, Ejections: r.Ejections,
		}
		for i, count := range r.Classes {
			out.Requests.Classes[mesh.ClassName(i)] = count
		}
	}
	return out
}

func newRuleJSON(rule mesh.Rule) ruleJSON {
	out := ruleJSON{Source: rule.SourceName(), Destination: rule.Destination, Action: string(rule.Action), Refusal: rule.Refusal}
	for _, p := range rule.Permissions {
		out.Permissions = append(out.Permissions, permissionJSON{string(p.Action), p.Match.String(), p.Refusal})
	}
	return out
}

func newRoutesJSON(route mesh.Route) (out []routeJSON) {
	for _, rule := range route.Rules {
		described := routeJSON{Match: rule.Match.String()}
		for _, split := range rule.Splits {
			share := splitJSON{Percent: 100 * float64(split.Weight) / mesh.WholeWeight}
			for _, target := range route.Resolvers[split.Resolver].Targets {
				share.Targets = append(share.Targets, target.Name)
			}
			described.Splits = append(described.Splits, share)
		}
		out = append(out, described)
	}
	return out
}

func newTargetsJSON(targets []mesh.Target) (out []targetJSON) {
	for _, t := range targets {
		target := targetJSON{Name: t.Name, Identity: t.Identity, ViaGateway: t.ViaGateway, Problem: t.Problem, Instances: []instanceJSON{}}
		for _, instance := range t.Instances {
			target.Instances = append(target.Instances, instanceJSON{instance.Address.String(), instance.Weight})
		}
		out = append(out, target)
	}
	return out
}

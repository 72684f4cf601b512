package cli

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/control"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
)

// addProxies takes certs of one allocation. It falls back on the stored snapshots,
// which have no counters.
func addProxies(ctx context.Context, certs []certificate, stateDir string, pluginRunning bool) {
	var running map[string]mesh.Status
	if pluginRunning {
		ctx, cancel := context.WithTimeout(ctx, inspectTimeout)
		defer cancel()
		running, _ = control.Proxies(ctx, stateDir, certs[0].AllocID)
	}
	for i, cert := range certs {
		if status, ok := running[cert.Task]; ok {
			certs[i].Proxy = &status
		} else if status, err := state.SlotFor(stateDir, cert.AllocID, cert.Task).Proxy(); err == nil {
			certs[i].Proxy = &status
		}
	}
}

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
	Refusal  string        `json:"refusal,omitempty"`
	Targets  []targetJSON  `json:"targets,omitempty"`
	Counters *countersJSON `json:"counters,omitempty"`
}

type countersJSON struct {
	Open      int64  `json:"open"`
	OK        uint64 `json:"ok"`
	Denied    uint64 `json:"denied"`
	Failed    uint64 `json:"failed"`
	OverLimit uint64 `json:"over_limit"`
	Received  uint64 `json:"received_bytes"`
	Sent      uint64 `json:"sent_bytes"`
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
	Source      string `json:"source"`
	Destination string `json:"destination"`
	Action      string `json:"action"`
	Refusal     string `json:"refusal,omitempty"`
}

func newProxyJSON(status mesh.Status) proxyJSON {
	s, report := status.Snapshot, cmp.Or(status.Report, &mesh.Report{})
	out := proxyJSON{
		ChangedAt: status.ChangedAt, ConfirmedAt: status.ConfirmedAt, Refusal: s.Refusal, Listeners: []listenerJSON{},
		Answering: status.Report != nil, MaxConnections: report.MaxConnections, Restarts: report.Restarts,
	}
	add := func(listener listenerJSON, counters mesh.Counters) {
		if out.Answering {
			listener.Counters = new(countersJSON(counters))
		}
		out.Listeners = append(out.Listeners, listener)
	}
	if in := s.Listeners.Inbound; in != nil {
		listener := listenerJSON{Kind: "inbound", Address: in.Listen.String(), To: in.To.String(), Refusal: s.TLS.Incoming.Refusal}
		if !s.Listeners.TakesCalls() {
			listener.To, listener.Refusal = "", "the service has no port, and so takes no calls"
		}
		add(listener, report.Inbound)
	}
	for _, u := range s.Listeners.Upstreams {
		route, _ := s.Route(u.Destination)
		add(listenerJSON{
			Kind: "upstream", Address: u.Listen.String(), To: u.Destination.String(),
			Refusal: cmp.Or(route.Refusal, s.TLS.Outgoing.Refusal), Targets: newTargetsJSON(route.Targets),
		}, report.Upstreams[u.Destination.String()])
	}
	for _, e := range s.Listeners.Exposed {
		add(listenerJSON{Kind: "expose", Address: e.Listen.String(), To: e.To.String(), Path: e.Path}, report.Exposed)
	}
	if s.Intentions != nil {
		out.DefaultPolicy = cmp.Or(string(s.Intentions.Default), "unknown")
		for _, rule := range s.Intentions.Rules {
			out.Intentions = append(out.Intentions, ruleJSON{rule.SourceName(), rule.Destination, string(rule.Action), rule.Refusal})
		}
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

func printProxy(table io.Writer, p proxyJSON, now time.Time) {
	field := func(name, value string) { printRow(table, name, "= "+cmp.Or(value, none)) }
	state := "not answering"
	if p.Answering {
		state = fmt.Sprintf("up, for at most %d connections; %d restarts", p.MaxConnections, p.Restarts)
	}
	field("Proxy", state)
	field("Snapshot Changed", absolute(p.ChangedAt, now))
	field("Rules Confirmed", absolute(p.ConfirmedAt, now))
	if p.Refusal != "" {
		field("Listeners", "none: "+p.Refusal)
	}
	for _, l := range p.Listeners {
		field(strings.ToUpper(l.Kind[:1])+l.Kind[1:], l.Address+l.Path+" -> "+cmp.Or(l.To, none))
		if c := l.Counters; c != nil {
			field("  Connections", fmt.Sprintf("%d open, %d ok, %d denied, %d failed, %d over a limit", c.Open, c.OK, c.Denied, c.Failed, c.OverLimit))
		}
		if l.Refusal != "" {
			field("  Refused", l.Refusal)
		}
		for i, target := range l.Targets {
			field([]string{"  Instances", "  Failover"}[min(i, 1)], target.String())
		}
		if l.Kind == "inbound" {
			for _, rule := range p.Intentions {
				field("  Intention", strings.TrimSuffix(fmt.Sprintf("%s %s -> %s: it %s", rule.Action, rule.Source, rule.Destination, rule.Refusal), ": it "))
			}
			field("  Default Policy", p.DefaultPolicy)
		}
	}
}

func (t targetJSON) String() string {
	var instances []string
	for _, instance := range t.Instances {
		if instance.Weight != 1 {
			instance.Address += " (weight " + strconv.Itoa(instance.Weight) + ")"
		}
		instances = append(instances, instance.Address)
	}
	if t.ViaGateway {
		t.Name += ", through mesh gateways"
	}
	return t.Name + ": " + cmp.Or(strings.Join(instances, ", "), t.Problem, "none is healthy")
}

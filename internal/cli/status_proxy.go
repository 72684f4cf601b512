package cli

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"slices"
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
		if mesh.Protocol(l.Protocol).IsHTTP() {
			field("  Protocol", l.Protocol)
		}
		if c := l.Counters; c != nil {
			field("  Connections", fmt.Sprintf("%d open, %d ok, %d denied, %d failed, %d over a limit", c.Open, c.OK, c.Denied, c.Failed, c.OverLimit))
			if c.Requests != nil {
				field("  Requests", c.Requests.String())
			}
		}
		if l.Refusal != "" {
			field("  Refused", l.Refusal)
		}
		for _, route := range l.Routes {
			field("  Route", route.String())
		}
		for i, target := range l.Targets {
			if i == 0 || len(l.Routes) > 0 {
				field("  Instances", target.String())
			} else {
				field("  Failover", target.String())
			}
		}
		if l.Kind == "inbound" {
			for _, rule := range p.Intentions {
				field("  Intention", withRefusal(fmt.Sprintf("%s %s -> %s", rule.Action, rule.Source, rule.Destination), rule.Refusal))
				for _, permission := range rule.Permissions {
					field("    Permission", withRefusal(permission.Action+" "+permission.Match, permission.Refusal))
				}
			}
			field("  Default Policy", p.DefaultPolicy)
		}
	}
}

func withRefusal(text, refusal string) string {
	if refusal == "" {
		return text
	}
	return text + ": it " + refusal
}

func (r requestsJSON) String() string {
	counts := []string{fmt.Sprintf("%d open", r.Open)}
	for _, class := range slices.Sorted(maps.Keys(r.Classes)) {
		if r.Classes[class] > 0 {
			counts = append(counts, fmt.Sprintf("%d %s", r.Classes[class], class))
		}
	}
	return strings.Join(counts, ", ") + fmt.Sprintf("; %d denied, %d failed, %d over a limit", r.Denied, r.Failed, r.OverLimit)
}

func (r routeJSON) String() string {
	var shares []string
	for _, split := range r.Splits {
		share := strings.Join(split.Targets, ", else ")
		if len(r.Splits) > 1 {
			share = fmt.Sprintf("%g%% %s", split.Percent, share)
		}
		shares = append(shares, share)
	}
	return r.Match + " -> " + strings.Join(shares, "; ")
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

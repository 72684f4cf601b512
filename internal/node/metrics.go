package node

import (
	"context"
	"slices"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/metrics"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
)

// proxyTimeout keeps a proxy that does not answer from holding up a scrape or a command.
const proxyTimeout = 2 * time.Second

func (n *Node) snapshot(ctx context.Context, tasks Tasks) metrics.Snapshot {
	ctx, cancel := context.WithTimeout(ctx, proxyTimeout)
	defer cancel()
	proxies := tasks.Proxies(ctx, func(state.TaskID) bool { return true })
	health, _ := n.Health()
	snapshot := metrics.Snapshot{Ready: health.Ready, Impaired: health.Impaired != ""}
	if dialer, ok := n.Issuer.(issuer.ServerDialer); ok {
		snapshot.Servers = len(dialer.Servers())
	}
	for _, s := range n.Store.Statuses() {
		var proxy *mesh.Status
		if status, ok := proxies[s.ID()]; ok {
			proxy = &status
		}
		snapshot.Tasks = append(snapshot.Tasks, metrics.Task{
			Namespace: s.Namespace, JobID: s.JobID, Name: s.Task, AllocID: s.AllocID, Service: s.Service,
			NotAfter: s.NotAfter, NotifiedNotAfter: s.NotifiedNotAfter, NextRenewal: s.NextRenewal, Failing: s.Failing, Stopped: s.Stopped,
			Renewals: metrics.Counts(s.Renewals), Reloads: metrics.Counts(s.Reloads), SignalKills: s.SignalKills, Proxy: proxy,
			Checked:      slices.ContainsFunc(s.Programs, func(p state.Program) bool { return p.Check != "" }),
			CheckFailing: slices.ContainsFunc(s.Programs, func(p state.Program) bool { return p.Check.Failed() }),
		})
	}
	return snapshot
}

// timedIssuer measures each attempt to get a leaf.
type timedIssuer struct {
	issuer.Issuer

	metrics *metrics.Metrics
}

func (t timedIssuer) Issue(ctx context.Context, request issuer.Request) (identity.Leaf, error) {
	began := time.Now()
	leaf, err := t.Issuer.Issue(ctx, request)
	t.metrics.ObserveIssue(time.Since(began), err)
	return leaf, err
}

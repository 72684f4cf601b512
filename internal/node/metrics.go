package node

import (
	"context"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/metrics"
)

func (n *Node) snapshot() metrics.Snapshot {
	health, _ := n.Health()
	snapshot := metrics.Snapshot{Ready: health.Ready, Impaired: health.Impaired != ""}
	if dialer, ok := n.Issuer.(issuer.ServerDialer); ok {
		snapshot.Servers = len(dialer.Servers())
	}
	for _, s := range n.Store.Statuses() {
		snapshot.Tasks = append(snapshot.Tasks, metrics.Task{
			Namespace: s.Namespace, JobID: s.JobID, Name: s.Task, AllocID: s.AllocID, Service: s.Service,
			NotAfter: s.NotAfter, NotifiedNotAfter: s.NotifiedNotAfter, NextRenewal: s.NextRenewal, Failing: s.Failing, Stopped: s.Stopped,
			Renewals: metrics.Counts(s.Renewals), Reloads: metrics.Counts(s.Reloads), SignalKills: s.SignalKills,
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

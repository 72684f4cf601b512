package driver

import (
	"context"
	"fmt"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/watch"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/probe"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
)

// Probe calls a target with a task's certificate and token, from its network.
func (n nodeTasks) Probe(ctx context.Context, as state.TaskID, target probe.Target) (probe.Report, error) {
	t, err := n.taskNamed(as.AllocID, as.Task)
	if err != nil {
		return probe.Report{}, err
	}
	bundle := t.record.Current()
	if bundle == nil || t.ended() {
		return probe.Report{}, fmt.Errorf("task %q has stopped, or has no certificate; see its status", t.Name)
	}
	credential, err := t.rotator.Grant.Credential(t.record.Tokens().Consul)
	if err != nil {
		return probe.Report{}, err
	}
	lookup := watch.NewLookup(n.config.Consul, bundle.ID(), credential, n.config.DefaultIntention)
	defer lookup.Close()
	caller := probe.Caller{Bundle: bundle, Roots: bundle.Roots(), NetNS: t.NetworkNamespace, Domain: n.config.Consul.Domain, Directory: lookup}
	if t.feed != nil {
		caller.Upstreams = t.feed.Upstreams()
	}
	return probe.Run(ctx, caller, target)
}

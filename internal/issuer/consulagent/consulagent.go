// Package consulagent is the issuer that takes leaves from the local Consul
// agent. The agent makes the key, caches the leaf, and replaces it on its own
// schedule.
package consulagent

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
)

type agent struct {
	*consul.Client
	Schedule

	leaves consul.Flights[leafQuery, leafReply]
	rights consul.Flights[rightQuery, struct{}]
	// serversWithoutACLs is set while the servers last said that ACLs are off.
	serversWithoutACLs atomic.Bool

	cached     cachedLeaves
	cacheCheck *consul.Check
}

// New returns the agent issuer.
func New(options issuer.Options) issuer.Issuer {
	a := &agent{Client: consul.New(options)}
	a.AddCheck(&consul.Check{Name: "the check of Consul's ACLs", Run: a.checkACLs})
	a.cacheCheck = a.AddCheck(&consul.Check{
		Name: "the check of the Consul agent's cache", Run: a.checkCache, OnNewRoots: true,
		OnlyImpairs: func(err error) bool { return !errors.Is(err, consul.ErrOldCluster) },
	})
	return a
}

func (*agent) Capabilities() issuer.Capabilities { return issuer.Capabilities{} }

func (*agent) Datacenter(context.Context, string) (string, error) { return "", nil }

func (a *agent) Issue(ctx context.Context, request issuer.Request) (identity.Leaf, error) {
	if err := consul.CheckCredential(request.Credential); err != nil {
		return identity.Leaf{}, err
	}
	roots := a.LatestRoots()
	leaf, err := a.fetch(ctx, request, func(leaf identity.Leaf) bool { return roots != nil && IsStale(leaf, roots, request, time.Now()) })
	a.RecheckTokenAfter(err)
	a.trackCached(request, leaf, err)
	if err != nil {
		err = fmt.Errorf("get a certificate for service %q from Consul at %s: %w", request.Spec.Service, a.Settings.Address, err)
	}
	return leaf, err
}

// Package meshprotocol carries out what package plan works out: it reads Consul's
// config entries, saves a backup, makes each write conditional on what it read,
// and rolls back on a failure.
//
// Consul has no transaction for config entries, so a process that is killed
// leaves a plan half done. The backup is for that case.
package meshprotocol

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/cli/meshprotocol/plan"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consulapi"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/endpoint"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/neterr"
)

// The IDs of Consul's built-in policies that read everything.
const (
	globalManagement = "00000000-0000-0000-0000-000000000001"
	globalReadOnly   = "00000000-0000-0000-0000-000000000002"
)

// Consul is the store of config entries behind one agent.
type Consul struct {
	api *api.Client
	ep  endpoint.Endpoint
	// primary is the datacenter to ask, or empty for the agent's own.
	primary string
}

// Connect finds the primary datacenter. Consul sends every write there, and the
// copies elsewhere have indexes of their own, which check-and-set would refuse.
func Connect(ctx context.Context, ep endpoint.Endpoint) (*Consul, error) {
	client, err := consulapi.New(ep)
	if err != nil {
		return nil, err
	}
	c := &Consul{api: client.Client, ep: ep}
	options := (&api.QueryOptions{}).WithContext(ctx)

	var self struct {
		Config, DebugConfig struct{ PrimaryDatacenter string }
	}
	var replication struct{ SourceDatacenter string }
	_, err = client.Raw().Query("/v1/agent/self", &self, options)
	if status(err) == http.StatusForbidden {
		// So ACLs are on, and a secondary replicates them. Anyone may ask from where.
		_, err = client.Raw().Query("/v1/acl/replication", &replication, options)
	}
	if err != nil {
		return nil, fmt.Errorf("ask Consul at %s: %w", ep.Address, explain(err))
	}
	c.primary = cmp.Or(self.Config.PrimaryDatacenter, self.DebugConfig.PrimaryDatacenter, replication.SourceDatacenter)
	return c, nil
}

// A Snapshot is every config entry that bears on a protocol and that the token
// can see.
type Snapshot struct {
	Mesh plan.Mesh

	// filtered is set if Consul said that ACLs hid something.
	filtered bool
	// flagsFiltering is set if Consul is new enough to say so.
	flagsFiltering bool
}

// Read lists the entries with one request for each kind.
func (c *Consul) Read(ctx context.Context) (Snapshot, error) {
	s := Snapshot{Mesh: plan.Mesh{}}
	for _, kind := range plan.Kinds() {
		var entries []*plan.Entry
		meta, err := c.api.Raw().Query("/v1/config/"+string(kind), &entries, c.reading(ctx))
		if err != nil && strings.Contains(err.Error(), "invalid config entry kind") {
			continue // This Consul is older than the kind.
		}
		if err != nil {
			return Snapshot{}, fmt.Errorf("list %s entries at %s: %w", kind, c.ep.Address, explain(err))
		}
		for _, e := range entries {
			if e != nil {
				s.Mesh[e.Key()] = e
			}
		}
		s.filtered = s.filtered || meta.ResultsFilteredByACLs
		// The flag came in 1.11, and this kind in 1.15.
		s.flagsFiltering = s.flagsFiltering || kind == plan.HTTPRoute
	}
	return s, nil
}

// Hidden says why the snapshot may lack entries, or returns "" if it is whole.
func (c *Consul) Hidden(ctx context.Context, s Snapshot) string {
	const consequence = " An entry that it cannot read can still pin a protocol. To see them all, use a token with read on every service and its intentions, and on mesh."
	if s.filtered {
		return "Consul hid some config entries from this token." + consequence
	}
	token, _, err := c.api.ACL().TokenReadSelf((&api.QueryOptions{}).WithContext(ctx))
	switch {
	case err != nil && strings.Contains(err.Error(), "ACL support disabled"):
		return ""
	case err == nil && slices.ContainsFunc(token.Policies, readsEverything):
		return ""
	// Consul never sets the flag for a request without a token.
	case s.flagsFiltering && c.ep.HasToken():
		return ""
	}
	return "This token may not see every config entry, and Consul does not say." + consequence
}

func readsEverything(policy *api.ACLLink) bool {
	return policy.ID == globalManagement || policy.ID == globalReadOnly
}

// TrustDomain identifies the cluster. It is empty where Connect has no CA.
func (c *Consul) TrustDomain(ctx context.Context) (string, error) {
	var roots struct{ TrustDomain string }
	_, err := c.api.Raw().Query("/v1/connect/ca/roots", &roots, c.reading(ctx))
	if err != nil && status(err) == 0 {
		return "", fmt.Errorf("read the trust domain at %s: %w", c.ep.Address, explain(err))
	}
	return roots.TrustDomain, nil
}

// Registered reports whether this datacenter has an instance of each service.
func (c *Consul) Registered(ctx context.Context) (func(service string) bool, error) {
	services, err := c.services(ctx, "")
	return func(service string) bool { return slices.Contains(services, strings.ToLower(service)) }, err
}

// services lists a datacenter's services in lower case. The list shows whatever
// the token has service:read on, which reading a gateway's entry takes too.
func (c *Consul) services(ctx context.Context, datacenter string) ([]string, error) {
	options := &api.QueryOptions{Datacenter: datacenter, RequireConsistent: true}
	services, _, err := c.api.Catalog().Services(options.WithContext(ctx))
	if err != nil {
		return nil, explain(err)
	}
	var names []string
	for name := range services {
		names = append(names, strings.ToLower(name))
	}
	return names, nil
}

func (c *Consul) reading(ctx context.Context) *api.QueryOptions {
	return (&api.QueryOptions{Datacenter: c.primary, RequireConsistent: true}).WithContext(ctx)
}

// status returns the HTTP status behind an error, or 0 if Consul sent none.
func status(err error) int {
	if reply, ok := errors.AsType[api.StatusError](err); ok {
		return reply.Code
	}
	return 0
}

// explain keeps Consul's own message, without the prefixes that forwarding adds, and
// adds the likely fix.
func explain(err error) error {
	reply, ok := errors.AsType[api.StatusError](err)
	switch {
	case errors.Is(err, context.Canceled):
		return errInterrupted
	case errors.Is(err, consulapi.ErrBadReply):
		return neterr.Plain(err)
	case neterr.Unverified(err):
		return neterr.WithFix(err, "check CONSUL_CACERT and CONSUL_TLS_SERVER_NAME")
	case !ok:
		return neterr.WithFix(err, "check the agent and CONSUL_HTTP_ADDR")
	case reply.Code == http.StatusForbidden:
		return fmt.Errorf("%s; check the token in CONSUL_HTTP_TOKEN", replyText(reply))
	}
	return errors.New(replyText(reply))
}

func replyText(reply api.StatusError) string {
	text := cmp.Or(strings.TrimSpace(strings.ReplaceAll(reply.Body, "rpc error making call: ", "")), http.StatusText(reply.Code))
	return fmt.Sprintf("%s (HTTP %d)", text, reply.Code)
}

var errInterrupted = errors.New("interrupted")

package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consulapi"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/discover"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/endpoint"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

const (
	needsConsul = "needs Consul"
	rootWarning = 30 * 24 * time.Hour
)

// reachConsul returns a client with the plugin's token, or nil unless the agent
// answers and knows a leader.
func reachConsul(ctx context.Context, ep endpoint.Endpoint) *consulapi.Agent {
	client, err := consulapi.New(ep)
	if err != nil {
		return nil
	}
	leader, err := client.Status().LeaderWithQueryOptions((&api.QueryOptions{Token: consulapi.Anonymous}).WithContext(ctx))
	if err != nil || leader == "" {
		return nil
	}
	return client
}

func (c *checker) checkConsul(context.Context) Result {
	address := c.plugin.Consul.Address
	if c.consulIsElsewhere() {
		return c.adviseOnDefaultConsul()
	}
	// The plugin's own first request gives the clearest error.
	_, err := c.roots()
	if err == nil || c.consulAPI() != nil {
		return ok("the agent at %s answers, and its servers have a leader", address)
	}
	if errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("no answer in time from %s", address)
	}
	result := failWith(err, "check the Consul agent's log, and that its servers have a leader")
	if own, configured := c.agent.ownConsul(); configured && lacksAnyOf(c.plugin.Consul.Endpoint, own) {
		return withBlock(result, "consul", settingsOf(own)...)
	}
	return result
}

func (c *checker) adviseOnDefaultConsul() Result {
	outcome := fail
	if report := c.running.Report; report != nil && report.Health.Ready {
		outcome = warn // an agent may listen at both addresses
	}
	own, _ := c.agent.ownConsul()
	found := outcome("the plugin uses the default %s, but Nomad uses %s", c.plugin.Consul.Address, own.Address)
	return withBlock(Result(found), "consul", settingsOf(own)...)
}

func (c *checker) checkCA(context.Context) Result {
	if c.consulAPI() == nil {
		return skip(needsConsul)
	}
	roots, err := c.roots()
	if err != nil {
		return failWith(err, "see the log of Consul's leader")
	}
	const rotate = "rotate the root with consul connect ca set-config"
	expiry := roots.Active().NotAfter
	date := expiry.Format(time.DateOnly)
	switch left := expiry.Sub(c.host.Now()); {
	case left <= 0:
		return fail("the active root expired on %s", date).fix(rotate)
	case left < rootWarning:
		return warn("the active root expires on %s", date).fix(rotate)
	}
	return ok("trust domain %s, %s, the active one valid until %s", roots.TrustDomain(), plural(roots.Count(), "root"), date)
}

func (c *checker) checkConsulServers(ctx context.Context) Result {
	dialer, dials := c.issuer.(issuer.ServerDialer)
	if !dials {
		return skip("the " + string(c.plugin.Issuer) + " issuer does not dial them")
	}
	if c.consulAPI() == nil {
		return skip(needsConsul)
	}
	if c.lacksPluginToken() && len(c.plugin.Consul.Servers) == 0 {
		return skip(needsPluginToken)
	}
	servers, err := dialer.ProbeServers(ctx)
	if errors.Is(err, discover.ErrHiddenByACLs) && !c.plugin.Consul.HasToken() {
		return skip("the plugin has no token, so each task's will find them; to check with one, set CONSUL_HTTP_TOKEN")
	}
	if err != nil {
		return failWith(err, "check the Consul agent and the plugin's token")
	}
	result := checkServerProbes(servers, "open the route from this node to those addresses, or list ones that it can reach as servers in the plugin's consul block")
	if risk := discover.ClearTextRisk(c.plugin.Consul); risk != nil && result.Outcome == OK {
		problem, fix := errfix.Split(risk)
		return warn("%s, but %s", result.Detail, problem).fix("%s", fix)
	}
	return result
}

func checkServerProbes(servers []discover.Server, fix string) Result {
	var live []string
	failed := slices.DeleteFunc(servers, func(server discover.Server) bool {
		if server.Err == nil {
			live = append(live, server.Address)
		}
		return server.Err == nil
	})
	if len(failed) == 0 {
		return ok("reached %s", strings.Join(live, ", "))
	}
	// The first fix that a failure carries knows more than the caller's.
	var fixes []string
	for i, server := range failed {
		problem, carried := errfix.Split(server.Err)
		failed[i].Err, fixes = errors.New(problem), append(fixes, carried)
	}
	found := fail("none is reachable: %v", discover.Failures(failed))
	if len(live) > 0 {
		found = warn("reached %s, but not %v", strings.Join(live, ", "), discover.Failures(failed))
	}
	return found.fix("%s", cmp.Or(cmp.Or(fixes...), fix))
}

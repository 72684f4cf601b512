package doctor

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consulapi"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/neterr"
)

const (
	// anyText stands for whatever a pattern leaves open.
	anyText = "any-name"

	needsPluginToken = "the plugin's token is the Nomad client's CONSUL_HTTP_TOKEN; set the same here to check with it"
)

// lacksPluginToken reports whether the plugin has a token that we cannot see.
func (c *checker) lacksPluginToken() bool {
	client := c.running.environment()
	return client != nil && client.SuppliesConsulToken && !c.plugin.Consul.HasToken()
}

func (c *checker) checkToken(ctx context.Context) Result {
	if c.lacksPluginToken() {
		return skip(needsPluginToken)
	}
	token, err := c.plugin.Consul.CurrentToken()
	if err != nil {
		return failWith(err, fixForFile(err, "correct token_file in the plugin's consul block"))
	}
	client := c.consulAPI()
	if client == nil {
		return skip(needsConsul)
	}
	_, _, err = client.ACL().TokenReadSelf((&api.QueryOptions{Token: cmp.Or(token, consulapi.Anonymous)}).WithContext(ctx))
	says := func(text string) bool { return err != nil && strings.Contains(err.Error(), text) }
	services := config.GrantedServices(c.plugin.Rules)
	switch {
	case says("ACL support disabled") && c.plugin.RequireRule:
		return ok("Consul's ACLs are off, so the allow rules alone decide")
	case says("ACL support disabled"):
		return ok("Consul's ACLs are off and require_rule is not set, so any job can have any service's certificate")
	case token == "":
		return ok("the plugin has no token, so each task needs its own with service:write")
	case says("ACL not found"):
		return fail("Consul does not know the plugin's token").fix("give the SecretID, not the AccessorID, of a token that still exists")
	case err == nil && len(services) == 0:
		return ok("known to Consul; no allow rule grants a service, so each task needs its own with service:write")
	}

	var denied []string
	if err == nil {
		denied, err = deniedServices(ctx, client, services)
	}
	switch {
	case err != nil:
		return warn("Consul would not say what the token may do: %v", neterr.Plain(err)).
			fix("check with consul acl token read -self that it has service:write on each service in the allow rules")
	case len(denied) > 0:
		return adviseOnDenied(denied)
	case c.plugin.Proxy == config.ProxyAllowed && !readsUpstreams(ctx, client):
		return warn("the rules lend the plugin's token to proxies, but it cannot read every service and node, so Consul hides their upstreams' instances").
			fix(`give its policy service_prefix "" { policy = "read" } and node_prefix "" { policy = "read" }`)
	}
	return ok("has service:write on every service that the allow rules grant")
}

func readsUpstreams(ctx context.Context, agent *consulapi.Agent) bool {
	allowed, err := agent.Allowed(ctx, "", consulapi.MayRead("service", anyText), consulapi.MayRead("node", anyText))
	return err == nil && !slices.Contains(allowed, false)
}

func adviseOnDenied(patterns []string) Result {
	isOpen := func(pattern string) bool { return sampleOf(pattern) != pattern }
	if names := slices.DeleteFunc(slices.Clone(patterns), isOpen); len(names) > 0 {
		return fail("the plugin's token lacks service:write on %s, which allow rules grant", strings.Join(names, ", ")).
			fix(`give its policy service %q { policy = "write" }, and the same for any others`, names[0])
	}
	prefix, _, _ := strings.Cut(sampleOf(patterns[0]), anyText)
	return warn("the plugin's token lacks service:write on some names that match %s", strings.Join(patterns, ", ")).
		fix(`give its policy each service in use, or service_prefix %q { policy = "write" }`, prefix)
}

func sampleOf(pattern string) string { return strings.ReplaceAll(pattern, "*", anyText) }

// deniedServices returns the patterns on which the plugin's token lacks service:write.
func deniedServices(ctx context.Context, agent *consulapi.Agent, patterns []string) (denied []string, err error) {
	samples := make([]string, len(patterns))
	for i, pattern := range patterns {
		samples[i] = sampleOf(pattern)
	}
	allowed, err := agent.MayWrite(ctx, "", samples...)
	if err != nil {
		return nil, err
	}
	for i, pattern := range patterns {
		if !allowed[i] {
			denied = append(denied, pattern)
		}
	}
	return denied, nil
}

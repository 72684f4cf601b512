package watch

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consulapi"
)

const (
	// The agent answers for rights from its own cache, and a server for a token's class.
	ownRightsInterval = 5 * time.Second
	rightsInterval    = time.Minute

	// noSuchName is a name that only a rule for all names matches.
	noSuchName = "0-any-name"
	// noACLs is the class of every token where Consul has none.
	noACLs = "no ACLs"
)

// classQuestion asks for a text that two tokens have in common only if they see the
// same services and nodes. Consul filters a list and does not refuse it, so a read that
// succeeds proves nothing.
func classQuestion(token string) question[string] {
	return question[string]{
		queryKey: queryKey{"class", token}, schedule: schedule{operation: "acl", pool: rulePool, interval: rightsInterval},
		read: (*call).class,
	}
}

func (c *call) class() (string, error) {
	readsAll, err := c.agent.Allowed(c.ctx, c.token, consulapi.MayRead("service", noSuchName), consulapi.MayRead("node", noSuchName))
	if errors.Is(err, consulapi.ErrACLsOff) {
		// The servers may enforce ACLs even so, and then only the same token is sure to be alike.
		return c.classWithoutACLs()
	}
	var token struct {
		Namespace, Partition string
		Local                bool
		// Rules is set in a token from before Consul 1.4.
		Rules             string
		Policies, Roles   []struct{ ID string }
		NodeIdentities    []struct{ NodeName, Datacenter string }
		ServiceIdentities []struct {
			ServiceName string
			Datacenters []string
		}
		TemplatedPolicies []struct {
			TemplateName      string
			TemplateVariables struct{ Name string }
			Datacenters       []string
		}
	}
	// This is asked whatever the agent said, since one that reaches no server denies all.
	if _, selfErr := c.agent.Read(c.ctx, consulapi.Request{Path: "/v1/acl/token/self", Token: c.token}, &token); selfErr != nil || err != nil {
		return "", agentsCache(selfErr, err)
	}
	// Every service identity reads all services and nodes, so its name matters only
	// if a policy takes that away again.
	name := func(text string) string {
		if readsAll[0] && readsAll[1] {
			return ""
		}
		return text
	}
	parts := []string{fmt.Sprintf("%q %q %t %q", token.Namespace, token.Partition, token.Local, token.Rules)}
	for _, link := range slices.Concat(token.Policies, token.Roles) {
		parts = append(parts, link.ID)
	}
	for _, node := range token.NodeIdentities {
		parts = append(parts, fmt.Sprintf("node %q", node))
	}
	for _, service := range token.ServiceIdentities {
		parts = append(parts, fmt.Sprintf("service %q %q", name(service.ServiceName), service.Datacenters))
	}
	for _, policy := range token.TemplatedPolicies {
		if policy.TemplateName == "builtin/service" {
			policy.TemplateVariables.Name = name(policy.TemplateVariables.Name)
		}
		parts = append(parts, fmt.Sprintf("template %q", policy))
	}
	slices.Sort(parts)
	return strings.Join(slices.Compact(parts), "\n"), nil
}

func (c *call) classWithoutACLs() (string, error) {
	switch err := c.agent.ProbeToken(c.ctx, consulapi.PlaceholderToken); {
	case err == nil:
		return noACLs, nil
	case consul.IsTokenRefused(consul.ExplainAgent(c.hub.settings, err)):
		return c.token, nil
	default:
		return "", err
	}
}

// agentsCache prefers the servers' word on a token to the agent's.
func agentsCache(serversErr, agentErr error) error {
	if serversErr != nil {
		return serversErr
	}
	return errors.New("the servers know the token, but the agent does not: " + agentErr.Error())
}

// confirmClass fails unless the call's token still has the class.
func (c *call) confirmClass(want string) error {
	class, err := c.class()
	if err == nil && class != want {
		return consul.ErrDenied
	}
	return err
}

// rightsKey has the class in it, so that a token which has changed is asked about afresh.
// Its former rights would make a list that Consul has filtered look whole.
func rightsKey(kind, token, class, service string) queryKey {
	return queryKey{fmt.Sprintf("%s %q %q", kind, service, class), token}
}

// ownRights are what a token needs for its own service.
type ownRights struct{ write, readIntentions bool }

func ownRightsQuestion(token, class, service string) question[ownRights] {
	return question[ownRights]{
		queryKey: rightsKey("own rights", token, class, service), schedule: schedule{operation: "acl", pool: rulePool, interval: ownRightsInterval},
		read: func(c *call) (ownRights, error) {
			allowed, err := c.allowed(consulapi.MayWriteService(service), consulapi.MayRead("intention", service))
			return ownRights{allowed[0], allowed[1]}, err
		},
	}
}

// targetRights are what a token needs to find another service's instances.
type targetRights struct{ service, sidecars, nodes bool }

func targetRightsQuestion(token, class, service string) question[targetRights] {
	return question[targetRights]{
		queryKey: rightsKey("rights", token, class, service), schedule: schedule{operation: "acl", pool: localPool, interval: rightsInterval},
		read: func(c *call) (targetRights, error) {
			allowed, err := c.allowed(consulapi.MayRead("service", service), consulapi.MayRead("service", service+"-sidecar-proxy"), consulapi.MayRead("node", noSuchName))
			return targetRights{allowed[0], allowed[1], allowed[2]}, err
		},
	}
}

// allowed has an answer for each question, even with an error. A refusal counts only
// if the servers can be reached. The first question is about a service.
func (c *call) allowed(questions ...consulapi.Question) ([]bool, error) {
	allowed, err := c.agent.Allowed(c.ctx, c.token, questions...)
	switch {
	case errors.Is(err, consulapi.ErrACLsOff):
		return slices.Repeat([]bool{true}, len(questions)), nil
	case err != nil:
		return make([]bool, len(questions)), agentsCache(c.agent.FindToken(c.ctx, c.token), err)
	case slices.Contains(allowed, false):
		if err := c.agent.FindToken(c.ctx, c.token); err != nil || allowed[0] {
			return allowed, err
		}
		return allowed, c.agent.ConfirmDenial(c.ctx, c.token, questions[0])
	default:
		return allowed, nil
	}
}

// Package policy decides which token, names, user and paths a job gets on this node.
//
// Decisions follow from the plugin's configuration and from what Nomad reports of the
// job, never from anything that a job can set in its environment. Consul checks none
// of a certificate's DNS names or addresses, so for those this package is the only
// guard.
package policy

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
)

// Grant is what a job may have.
type Grant struct {
	// usePluginToken is set where the plugin has a token and a rule grants the
	// service. Otherwise the task's own token is used.
	usePluginToken bool
	// tokenWithheld is set where only a proxy block keeps the task from that token.
	tokenWithheld bool

	job    nomad.Task
	task   config.Task
	issuer issuer.Capabilities
	consul config.Consul
	// withoutRule holds the names that no rule grants. Each must turn out to be one
	// of the service's own, which depends on the datacenter.
	withoutRule []string
}

// Authorize refuses a task that asks for what this node does not allow or
// cannot honour. The error says what would allow it.
func Authorize(p config.Plugin, offered issuer.Capabilities, job nomad.Task, t config.Task) (Grant, error) {
	if err := config.CheckServiceName(t.Service); err != nil {
		return Grant{}, err
	}
	if err := checkNode(p, offered, t); err != nil {
		return Grant{}, err
	}
	rules := rulesFor(p.Rules, job)
	hasRule := rules.grantService(t.Service)
	lend := hasRule && p.Consul.HasToken()
	withheld := lend && t.Proxy != nil && p.Proxy != config.ProxyAllowed
	grant := Grant{usePluginToken: lend && !withheld, tokenWithheld: withheld, job: job, task: t, issuer: offered, consul: p.Consul}

	paths, err := missingPaths(p, job, t)
	if err != nil {
		return Grant{}, err
	}
	missing := refusal{job: job, paths: paths}
	if p.RequireRule && !hasRule {
		missing.service = t.Service
	}
	for _, name := range t.DNSNames {
		if err := checkName(name, p.Consul.Domain, "", ""); err != nil {
			return Grant{}, err
		}
		switch {
		case rules.grantName(name, t.Service):
		case mayBeOwnName(name, t.Service, p.Consul.Domain):
			grant.withoutRule = append(grant.withoutRule, name)
		default:
			missing.names = append(missing.names, name)
		}
	}
	for _, address := range t.IPAddresses {
		if !rules.grantAddress(address) {
			missing.addresses = append(missing.addresses, address)
		}
	}
	if err := missing.err(); err != nil {
		return Grant{}, err
	}
	return grant, nil
}

func checkNode(p config.Plugin, offered issuer.Capabilities, t config.Task) error {
	if t.Command != "" && !p.AllowCommands {
		return errors.New("command: this node only supplies files; run the program in another task and add a deliver block, " +
			"or set allow_commands = true in the plugin's config")
	}
	if offered.Names {
		return nil
	}
	var key string
	switch {
	case len(t.DNSNames) > 0:
		key = "dns_names"
	case len(t.IPAddresses) > 0:
		key = "ip_addresses"
	case t.KeyType != "" && t.KeyType != identity.EC256:
		key = "key_type"
	default:
		return nil
	}
	return fmt.Errorf(`%s: this node's certificates come from Consul's agent, which offers no choice of names or key; `+
		`set issuer = "servers" in the plugin's config, or remove %[1]s`, key)
}

// Credential returns the token to ask with. It is never empty, since an empty
// token would get the rights of the Consul agent's default one.
func (g Grant) Credential(taskToken string) (issuer.Credential, error) {
	if !g.usePluginToken {
		return issuer.Credential{Token: cmp.Or(taskToken, anonymous)}, nil
	}
	token, err := g.consul.CurrentToken()
	return issuer.Credential{Token: token, PluginToken: true}, err
}

// TokenWithheld reports whether allow_proxy = true would get the task the plugin's token.
func (g Grant) TokenWithheld() bool { return g.tokenWithheld }

// Spec returns what to ask for: the job's names and the service's own. The
// arguments matter only if the issuer signs names.
func (g Grant) Spec(datacenter, trustDomain string) (identity.Spec, error) {
	if !g.issuer.Names {
		return identity.Spec{Service: g.task.Service}, nil
	}
	if datacenter == "" {
		return identity.Spec{}, errors.New("the certificate's names depend on Consul's datacenter, which is not known")
	}
	names := ownNames(g.task.Service, datacenter, g.consul.Domain)
	missing := refusal{job: g.job}
	for _, name := range g.withoutRule {
		if !slices.Contains(names, name) {
			missing.names = append(missing.names, name)
		}
	}
	if err := missing.err(); err != nil {
		return identity.Spec{}, err
	}
	optional := slices.DeleteFunc(slices.Clone(names), func(name string) bool { return slices.Contains(g.task.DNSNames, name) })
	for _, name := range g.task.DNSNames {
		if !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	for _, name := range names {
		if err := checkName(name, g.consul.Domain, datacenter, trustDomain); err != nil {
			return identity.Spec{}, err
		}
	}
	return identity.Spec{
		Service:       g.task.Service,
		DNSNames:      names,
		OptionalNames: optional,
		IPAddresses:   slices.Clone(g.task.IPAddresses),
		KeyType:       g.task.KeyType,
	}, nil
}

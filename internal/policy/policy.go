// Package policy decides which token, names and user a job gets on this node.
//
// Decisions follow from the plugin's configuration and from what Nomad vouches
// for, never from anything that a job can set in its environment. Consul checks
// none of a certificate's DNS names or addresses, so for those this package is
// the only guard.
package policy

import (
	"errors"
	"fmt"
	"slices"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
)

// Job is what Nomad vouches for. Nomad 1.4 and 1.5 send none of it, and then no
// rule matches.
type Job struct {
	Namespace string
	ID        string
	// ParentID is set for a dispatched or periodic job.
	ParentID string
}

// Grant is what a job may have.
type Grant struct {
	// UsePluginToken is set where the plugin has a token and a rule grants the
	// service. Otherwise the task's own token is used.
	UsePluginToken bool

	job    Job
	task   config.Task
	issuer config.Issuer
	domain string
	// unruled holds the names that no rule grants. Each must turn out to be one
	// of the service's own, which depends on the datacenter.
	unruled []string
}

// Authorize refuses a task that asks for what this node does not allow or
// cannot honour. The error says what would allow it.
func Authorize(p config.Plugin, job Job, t config.Task) (Grant, error) {
	if err := config.CheckServiceName(t.Service); err != nil {
		return Grant{}, err
	}
	if err := checkNode(p, t); err != nil {
		return Grant{}, err
	}
	rules := rulesFor(p.Rules, job)
	ruled := rules.grantService(t.Service)
	grant := Grant{UsePluginToken: ruled && p.Consul.HasToken(), job: job, task: t, issuer: p.Issuer, domain: p.Consul.Domain}

	missing := refusal{job: job}
	if p.RequireRule && !ruled {
		missing.service = t.Service
	}
	for _, name := range t.DNSNames {
		if err := checkName(name, grant.domain, "", ""); err != nil {
			return Grant{}, err
		}
		switch {
		case rules.grantName(name, t.Service):
		case mayBeOwnName(name, t.Service, grant.domain):
			grant.unruled = append(grant.unruled, name)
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

func checkNode(p config.Plugin, t config.Task) error {
	if t.Command != "" && !p.AllowCommands {
		return errors.New("command: this node only supplies files; run the program in another task and add a deliver block, " +
			"or set allow_commands = true in the plugin's config")
	}
	if len(t.Unveil) > 0 && !p.UnveilByTask {
		return errors.New("unveil: jobs may not open paths on this node; " +
			"list them in unveil_paths, or set unveil_by_task = true, in the plugin's config")
	}
	if p.Issuer == config.IssuerServers {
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

// Spec returns what to ask Consul for: the job's names and the service's own.
// The agent issuer has no use for either argument.
func (g Grant) Spec(datacenter, trustDomain string) (identity.Spec, error) {
	if g.issuer != config.IssuerServers {
		return identity.Spec{Service: g.task.Service}, nil
	}
	if datacenter == "" {
		return identity.Spec{}, errors.New("the certificate's names depend on Consul's datacenter, which is not known")
	}
	names := ownNames(g.task.Service, datacenter, g.domain)
	missing := refusal{job: g.job}
	for _, name := range g.unruled {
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
		if err := checkName(name, g.domain, datacenter, trustDomain); err != nil {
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

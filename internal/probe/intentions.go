package probe

import (
	"context"
	"fmt"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
)

// applyIntentions asks Consul about each service that got as far as judging the caller.
// A handshake alone does not show a deny: for HTTP, or from Envoy, that follows the first data.
func (p *prober) applyIntentions(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	byService := map[identity.ID][]*call{}
	var services []identity.ID
	for _, c := range p.calls {
		if c.Cause != OK && c.Cause != Closed {
			continue
		}
		// The name goes into a request's path.
		if id, _ := serviceOf(c.seen.Chain[0]); config.CheckServiceName(id.Service) == nil {
			if byService[id] = append(byService[id], c); len(byService[id]) == 1 {
				services = append(services, id)
			}
		}
	}
	for _, id := range services {
		if err := p.applyTo(ctx, id, byService[id]); err != nil {
			p.notef("The intentions of %s were not checked: %v", id.Service, err)
		}
	}
}

func (p *prober) applyTo(ctx context.Context, service identity.ID, calls []*call) error {
	intentions, protocol, err := p.Directory.Intentions(ctx, service.Service)
	if err != nil {
		return err
	}
	caller := p.Bundle.ID()
	rule, decision := intentions.RuleFor(caller), intentions.Connection(caller, protocol)
	if rule != nil {
		for _, c := range calls {
			c.Intention = rule.String()
		}
	}
	if decision.Allowed {
		if rule != nil && rule.Action == mesh.ByPermissions {
			p.notef("The intention %s has HTTP permissions, so a request can still get 403; the server's proxy logs which one denied it", rule)
		}
		return nil
	}
	found, err := p.Directory.Registered(ctx, service)
	if err != nil {
		return err
	}
	for _, c := range calls {
		if found.InMesh > 0 || c.Cause == Closed && rule != nil {
			c.set(because(Denied, "%s may not call %s: %s", caller.Service, service.Service, decision.Reason).withFix("%s", fixForDenial(rule, caller, service)))
		} else {
			p.notef("%s is not registered in the mesh, so it may ignore intentions; by those %s may not call it: %s", service.Service, caller.Service, decision.Reason)
		}
	}
	return nil
}

func fixForDenial(rule *mesh.Rule, caller, service identity.ID) string {
	command := "consul intention create -allow"
	if rule != nil && rule.Source == caller.Service && rule.Destination == service.Service {
		if command += " -replace"; rule.Action == mesh.ByPermissions || rule.Refusal != "" {
			return fmt.Sprintf("change the source %q in the service-intentions entry %q", caller.Service, service.Service)
		}
	}
	return fmt.Sprintf("if it should, run: %s %s %s", command, caller.Service, service.Service)
}

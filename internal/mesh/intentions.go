package mesh

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/httprule"
)

// Wildcard matches any name or namespace in a rule.
const Wildcard = "*"

// Action is what a rule does. An unknown value denies.
type Action string

// The values of Action.
const (
	Allow Action = "allow"
	Deny  Action = "deny"
	// ByPermissions leaves each request to the rule's Permissions, and denies a TCP connection.
	ByPermissions Action = "permissions"
)

// Intentions says who may call the proxy's service.
type Intentions struct {
	// Rules is in order of falling precedence.
	Rules []Rule `json:"rules,omitempty"`
	// Default applies where no rule does. It is empty while it is unknown.
	Default Action `json:"default,omitempty"`
	// ConsulDefault is what Consul last said of that, which the node may override.
	ConsulDefault Action `json:"consul_default,omitempty"`
}

// Rule is one intention.
type Rule struct {
	// Partition is empty for the default one, as in identity.ID.
	Partition string `json:"partition,omitempty"`
	Namespace string `json:"namespace"`
	Source    string `json:"source"`
	// Destination is the proxy's service, or Wildcard.
	Destination string `json:"destination"`
	Action      Action `json:"action"`
	// Refusal is why a rule denies that Consul would not simply deny by.
	Refusal string `json:"refusal,omitempty"`
	// The first of the Permissions that matches decides, and the default if none does.
	Permissions []Permission `json:"permissions,omitempty"`
}

// Permission allows or denies some of a caller's requests.
type Permission struct {
	Action Action         `json:"action"`
	Match  httprule.Match `json:"match,omitzero"`
	// Refusal is as for a rule.
	Refusal string `json:"refusal,omitempty"`
}

func (r Rule) String() string { return r.SourceName() + " -> " + r.Destination }

// SourceName has the namespace and the partition too, unless they are the default.
func (r Rule) SourceName() string {
	source := r.Source
	if r.Namespace != "default" || r.Partition != "" {
		source = r.Namespace + "/" + source
	}
	if r.Partition != "" {
		source = r.Partition + "/" + source
	}
	return source
}

// matches ignores the datacenter, as Consul does.
func (r Rule) matches(caller identity.ID) bool {
	samePartition := r.Partition == Wildcard || cmp.Or(r.Partition, "default") == cmp.Or(caller.Partition, "default")
	return samePartition && (r.Namespace == Wildcard || r.Namespace == caller.Namespace) && (r.Source == Wildcard || r.Source == caller.Service)
}

// Decision is the answer for one caller.
type Decision struct {
	Allowed bool
	// Reason is set for a denial.
	Reason string
}

// Authorize decides whether a caller, whose certificate has been verified, may have a TCP
// connection to the program.
func (s *Snapshot) Authorize(caller identity.ID) Decision { return s.authorize(caller, asTCP) }

func asTCP(rule *Rule) Decision {
	return Decision{Reason: fmt.Sprintf("the intention %s has HTTP permissions, and this connection is carried as TCP", rule)}
}

// AuthorizeRequest decides for one request, which has been normalised.
func (s *Snapshot) AuthorizeRequest(caller identity.ID, r *httprule.Request) Decision {
	return s.authorize(caller, func(rule *Rule) Decision {
		for i, p := range rule.Permissions {
			if p.Action == Allow && p.Match.SurelyMatches(r) {
				return Decision{Allowed: true}
			} else if p.Action != Allow && p.Match.MayMatch(r) {
				return Decision{Reason: fmt.Sprintf("permission %d of the intention %s %s", i+1, rule, cmp.Or(p.Refusal, "denies it"))}
			}
		}
		return s.Intentions.byDefault(rule)
	})
}

// AuthorizeSome denies a caller only if it would deny each of its requests.
func (s *Snapshot) AuthorizeSome(caller identity.ID) Decision {
	return s.authorize(caller, s.Intentions.allowsSome)
}

func (i *Intentions) allowsSome(rule *Rule) Decision {
	if slices.ContainsFunc(rule.Permissions, func(p Permission) bool { return p.Action == Allow }) {
		return Decision{Allowed: true}
	}
	return i.byDefault(rule)
}

func (s *Snapshot) authorize(caller identity.ID, byPermissions func(*Rule) Decision) Decision {
	switch {
	case !s.Listeners.TakesCalls():
		return Decision{Reason: cmp.Or(s.Refusal, "the service takes no calls")}
	case s.TLS.Incoming.Refusal != "":
		return Decision{Reason: s.TLS.Incoming.Refusal}
	case s.Intentions == nil:
		return Decision{Reason: "the intentions are not known yet"}
	}
	return s.Intentions.decide(caller, byPermissions)
}

// Connection decides as the proxy of a service with that protocol does for a new connection.
func (i *Intentions) Connection(caller identity.ID, protocol Protocol) Decision {
	if protocol.IsHTTP() {
		return i.decide(caller, i.allowsSome)
	}
	return i.decide(caller, asTCP)
}

// RuleFor returns the rule that applies to a caller, or nil.
func (i *Intentions) RuleFor(caller identity.ID) *Rule {
	for n := range i.Rules {
		if rule := &i.Rules[n]; rule.matches(caller) {
			return rule
		}
	}
	return nil
}

func (i *Intentions) decide(caller identity.ID, byPermissions func(*Rule) Decision) Decision {
	switch rule := i.RuleFor(caller); {
	case rule == nil:
		return i.byDefault(nil)
	case rule.Action == Allow:
		return Decision{Allowed: true}
	case rule.Action == ByPermissions:
		return byPermissions(rule)
	default:
		return Decision{Reason: fmt.Sprintf("the intention %s %s", rule, cmp.Or(rule.Refusal, "denies it"))}
	}
}

// byDefault takes the rule whose permissions did not decide, if there is one.
func (i *Intentions) byDefault(rule *Rule) Decision {
	if i.Default == Allow {
		return Decision{Allowed: true}
	}
	nothing := "no intention allows it"
	if rule != nil {
		nothing = fmt.Sprintf("no permission of the intention %s allows it", rule)
	}
	if i.Default == Deny {
		return Decision{Reason: nothing + ", and the default is to deny"}
	}
	return Decision{Reason: nothing + ", and Consul has not said what the default is"}
}

package mesh

import (
	"cmp"
	"fmt"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
)

// Wildcard matches any name or namespace in a rule.
const Wildcard = "*"

// Action is what a rule does. Every value but Allow denies.
type Action string

// The values of Action.
const (
	Allow Action = "allow"
	Deny  Action = "deny"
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

// Authorize decides whether a caller, whose certificate has been verified, may reach
// the program.
func (s *Snapshot) Authorize(caller identity.ID) Decision {
	switch {
	case !s.Listeners.TakesCalls():
		return Decision{Reason: cmp.Or(s.Refusal, "the service takes no calls")}
	case s.TLS.Incoming.Refusal != "":
		return Decision{Reason: s.TLS.Incoming.Refusal}
	case s.Intentions == nil:
		return Decision{Reason: "the intentions are not known yet"}
	}
	for _, rule := range s.Intentions.Rules {
		switch {
		case !rule.matches(caller):
		case rule.Action == Allow:
			return Decision{Allowed: true}
		default:
			return Decision{Reason: fmt.Sprintf("the intention %s %s", rule, cmp.Or(rule.Refusal, "denies it"))}
		}
	}
	switch s.Intentions.Default {
	case Allow:
		return Decision{Allowed: true}
	case Deny:
		return Decision{Reason: "no intention allows it, and the default is to deny"}
	default:
		return Decision{Reason: "no intention allows it, and Consul has not said what the default is"}
	}
}

package watch

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consulapi"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
)

// followIntentions wakes these queries at least once in blockFor, so this is a fallback.
const rulesInterval = time.Minute

// intention has the fields of every release. consul/api drops JWT, which would fail open.
type intention struct {
	SourcePartition, SourceNS, SourceName string
	SourcePeer, SourceSamenessGroup       string
	DestinationName                       string
	Action                                string
	Precedence                            int
	Permissions                           []permission
	JWT                                   jwtRequirement
}

type permission struct {
	Action string
	HTTP   httpMatch
	JWT    jwtRequirement
}

type jwtRequirement struct{ Providers []json.RawMessage }

const needsJWT = "requires a JWT, which this proxy cannot check"

// convert turns what cannot be checked into a deny of all that it might match.
func (p permission) convert() mesh.Permission {
	match, err := p.HTTP.match()
	converted := mesh.Permission{Action: mesh.Deny, Match: match}
	switch {
	case err != nil:
		converted.Refusal = "has " + err.Error()
	case len(p.JWT.Providers) > 0:
		converted.Refusal = needsJWT
	case p.Action == string(mesh.Allow):
		converted.Action = mesh.Allow
	}
	return converted
}

func rulesQuestion(class, service string) question[[]mesh.Rule] {
	return question[[]mesh.Rule]{
		queryKey: queryKey{"intentions " + service, class},
		schedule: schedule{operation: "intentions", pool: rulePool, interval: rulesInterval, followsIntentions: true},
		read: func(c *call) ([]mesh.Rule, error) {
			var matches map[string][]intention
			err := c.get("/v1/connect/intentions/match", url.Values{"by": {"destination"}, "name": {service}}, &matches)
			if _, listed := matches[service]; err == nil && !listed {
				err = errNotConsuls
			}
			return rulesFrom(matches[service]), err
		},
	}
}

func rulesFrom(intentions []intention) (rules []mesh.Rule) {
	slices.SortStableFunc(intentions, func(a, b intention) int { return cmp.Compare(b.Precedence, a.Precedence) })
	for _, i := range intentions {
		rule := mesh.Rule{Partition: i.SourcePartition, Namespace: cmp.Or(i.SourceNS, "default"), Source: i.SourceName, Destination: i.DestinationName, Action: mesh.Deny}
		if rule.Partition == "default" {
			rule.Partition = ""
		}
		switch {
		case i.SourcePeer != "":
			continue // a peer's callers have another trust domain, and never get this far
		case len(i.JWT.Providers) > 0:
			rule.Refusal = needsJWT
		case len(i.Permissions) > 0 && i.SourceSamenessGroup != "":
			rule.Refusal = "has HTTP permissions for a sameness group, whose members Consul does not list"
		case len(i.Permissions) > 0:
			rule.Action = mesh.ByPermissions
			for _, p := range i.Permissions {
				rule.Permissions = append(rule.Permissions, p.convert())
			}
		case i.Action == string(mesh.Allow):
			rule.Action = mesh.Allow
		}
		if i.SourceSamenessGroup != "" {
			// Consul does not say which partitions are in the group.
			if rule.Partition = mesh.Wildcard; rule.Action == mesh.Allow {
				continue
			}
		}
		rules = append(rules, rule)
	}
	return rules
}

// defaultQuestion asks the agent about a caller that no intention can name. No other
// call heeds default_intention_policy. The answer is empty if Consul will not say.
func defaultQuestion(trustDomain string, hasACLs bool) question[mesh.Action] {
	return question[mesh.Action]{
		queryKey: queryKey{name: fmt.Sprint("default ", trustDomain, hasACLs)},
		schedule: schedule{operation: "intentions", pool: rulePool, interval: rulesInterval, followsIntentions: true},
		read: func(c *call) (mesh.Action, error) {
			request := struct{ Target, ClientCertURI string }{c.service, "spiffe://" + trustDomain + "/ns/" + noSuchName + "/dc/dc1/svc/" + noSuchName}
			var reply struct {
				Authorized bool
				Reason     string
			}
			// An agent that reaches no server answers by its down_policy, which may be to allow.
			reachesServers := func() error {
				if !hasACLs {
					return nil
				}
				if err := c.agent.FindToken(c.ctx, c.token); !errors.Is(err, consulapi.ErrACLsOff) {
					return err
				}
				return nil
			}
			switch err := cmp.Or(reachesServers(), c.post("/v1/agent/connect/authorize", nil, request, &reply), reachesServers()); {
			case isNotFound(err):
				return "", nil
			case err != nil, strings.HasPrefix(reply.Reason, "Matched"):
				return "", err
			case reply.Authorized:
				return mesh.Allow, nil
			default:
				return mesh.Deny, nil
			}
		},
	}
}

// intentions returns nil while they have never been known.
func (b *builder) intentions() *mesh.Intentions {
	rules, byDefault := ask(b.Watcher, rulesQuestion(b.class, b.task.Service)), ask(b.Watcher, defaultQuestion(b.self.TrustDomain, b.class != noACLs))
	if need(b, "read the intentions", rules); !rules.known {
		return b.task.withDefault(b.previous.Intentions)
	}
	next := &mesh.Intentions{Rules: rules.value, ConsulDefault: byDefault.value}
	switch {
	case byDefault.known:
	case b.previous.Intentions != nil && b.previous.Intentions.ConsulDefault != "":
		next.ConsulDefault = b.previous.Intentions.ConsulDefault
	case byDefault.pending() || !consul.IsTokenRefused(byDefault.err) && b.task.DefaultIntention == "":
		need(b, "read the default for intentions", byDefault)
	}
	next = b.task.withDefault(next)
	if next.Default == "" && !byDefault.pending() {
		b.notef("Consul does not say whether intentions allow by default, so callers without one are denied; set default_intention_policy in the plugin's config")
	}
	for _, rule := range next.Rules {
		b.noteRefusals(rule)
	}
	return next
}

func (b *builder) noteRefusals(rule mesh.Rule) {
	switch {
	case rule.Refusal != "":
		b.notef("The intention %s %s, so it denies", rule, rule.Refusal)
	case rule.Action != mesh.ByPermissions:
	case b.task.Version < mesh.HTTPVersion:
		b.notef("The intention %s has HTTP permissions, so it denies until a restart of the task brings a newer proxy", rule)
	case !b.Snapshot.Protocol.IsHTTP() && b.Waiting == nil:
		b.notef("The intention %s has HTTP permissions, so it denies while the service's protocol is tcp", rule)
	}
	for i, p := range rule.Permissions {
		if p.Refusal != "" {
			b.notef("Permission %d of the intention %s %s, so it denies", i+1, rule, p.Refusal)
		}
	}
}

// withDefault applies the node's setting. If that and Consul disagree, it is deny.
func (t Task) withDefault(intentions *mesh.Intentions) *mesh.Intentions {
	if intentions == nil {
		return nil
	}
	next := *intentions
	if next.Default = cmp.Or(t.DefaultIntention, next.ConsulDefault); next.ConsulDefault == mesh.Deny {
		next.Default = mesh.Deny
	}
	return &next
}

package plan

import (
	"errors"
	"fmt"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/printable"
)

// Usage is what is known of who uses ingress gateways.
type Usage struct {
	// Datacenters holds, by a service's name in lower case, where it is registered.
	Datacenters map[string][]string
	// Jobs holds, by a gateway's name in lower case, the jobs that declare it.
	Jobs map[string][]Job
	// Incomplete says why a user of a gateway could be missing from the above.
	Incomplete []string
}

// A Job is a Nomad job that declares an ingress gateway.
type Job struct {
	Region, Namespace, ID string
	Stopped               bool
}

func (j Job) String() string {
	return fmt.Sprintf("Nomad job %q (namespace %s, region %s)", j.ID, j.Namespace, j.Region)
}

// Users lists what is known to use a gateway.
func (u Usage) Users(gateway string) []string {
	var users []string
	if datacenters := u.Datacenters[fold(gateway)]; len(datacenters) > 0 {
		users = append(users, "an instance registered in "+strings.Join(datacenters, ", "))
	}
	for _, job := range u.Jobs[fold(gateway)] {
		if !job.Stopped {
			users = append(users, job.String())
		}
	}
	return users
}

// unused reports whether a gateway is sure to have no user.
func (u Usage) unused(gateway string) bool { return len(u.Users(gateway))+len(u.Incomplete) == 0 }

// describe says in a few words whether a gateway is in use.
func (u Usage) describe(gateway string) string {
	if users := u.Users(gateway); len(users) > 0 {
		return "in use by " + strings.Join(users, " and ")
	}
	text := "unused, with no registered instance and no live Nomad job"
	if len(u.Incomplete) > 0 {
		text = "no user found, but the search was incomplete"
	}
	for _, job := range u.Jobs[fold(gateway)] {
		text += fmt.Sprintf("; %s is stopped", job)
	}
	return text
}

// Advise returns what an operator should know about the gateways that steps change.
func (u Usage) Advise(steps []Step) []string {
	var advice []string
	for _, o := range Originals(steps) {
		if o.Kind != Ingress {
			continue
		}
		for _, job := range u.Jobs[fold(o.Name)] {
			advice = append(advice, fmt.Sprintf("%s writes %s whenever it is submitted. Change the listeners in its job file to match.", job, o))
		}
		switch {
		case u.unused(o.Name):
			advice = append(advice, fmt.Sprintf("Nothing uses %s now; `protocol prune` can delete it.", o))
		case len(u.Incomplete) > 0 && len(u.Jobs[fold(o.Name)]) == 0:
			advice = append(advice, fmt.Sprintf("If a Nomad job declares %s, change the listeners in its job file to match.", o))
		}
	}
	return advice
}

// Prune plans the deletion of the named ingress gateway entries or, with no
// names, of all that are sure to be unused. Naming an entry overrides an incomplete survey,
// but not a known user.
func Prune(mesh Mesh, usage Usage, names []string) (Plan, error) {
	var p Plan
	gateways := mesh.ofKind(Ingress)
	if len(names) > 0 {
		gateways = nil
		for _, name := range distinct(names) {
			gateway := mesh[KeyOf(Ingress, name)]
			switch {
			case gateway == nil:
				p.Summary = append(p.Summary, fmt.Sprintf("There is no %s %q.", Ingress, name))
			case len(usage.Users(name)) > 0:
				return Plan{}, fmt.Errorf("%s is %s; stop the gateway first", gateway, usage.describe(name))
			default:
				gateways = append(gateways, gateway)
			}
		}
	} else if len(gateways) == 0 {
		p.Summary = []string{"There are no ingress gateway entries."}
	}

	var candidates []string
	for _, gateway := range gateways {
		verb := "Keep"
		if len(usage.Users(gateway.Name)) == 0 {
			verb = "Delete"
			candidates = append(candidates, gateway.Name)
			p.Steps = append(p.Steps, Step{Before: gateway})
		}
		p.Summary = append(p.Summary, fmt.Sprintf("%s %s: %s.", verb, gateway, usage.describe(gateway.Name)))
	}
	if len(candidates) == 0 {
		return p, nil
	}
	if len(names) == 0 && len(usage.Incomplete) > 0 {
		return Plan{}, errors.New(strings.Join([]string{
			fmt.Sprintf("no user of %s was found, but the search was incomplete:", printable.Quoted(candidates)),
			"  " + strings.Join(usage.Incomplete, "\n  "),
			"Fix that, or name the entries that you know to be unused.",
		}, "\n"))
	}
	p.Warnings = append(p.Warnings, usage.Incomplete...)
	p.Warnings = append(p.Warnings, "An entry does not record who wrote it. If another Nomad cluster uses this Consul, one of its jobs may own the entry.")
	return p, nil
}

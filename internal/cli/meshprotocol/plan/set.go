package plan

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/printable"
)

// A Switch asks for services to speak one protocol.
type Switch struct {
	Services []string
	Protocol Protocol
	// Intentions replaces L7 intentions on the way to tcp. If it is empty, a
	// switch that meets one is refused.
	Intentions Action
}

// An IncompleteError says what a Switch must also ask for.
type IncompleteError struct {
	// Services must move too.
	Services []string
	// NeedsIntentions is set if the Switch must choose an action.
	NeedsIntentions bool

	message string
}

func (e *IncompleteError) Error() string { return e.message }

// A switcher builds the entries that a Switch should end with.
type switcher struct {
	Switch
	start, goal Mesh
	// moving holds the folded names of the services whose callers see a change.
	moving map[string]bool
	plan   Plan
}

func (s *switcher) losef(format string, args ...any) {
	s.plan.Losses = append(s.plan.Losses, fmt.Sprintf(format, args...))
}

func (s *switcher) warnf(format string, args ...any) {
	s.plan.Warnings = append(s.plan.Warnings, fmt.Sprintf(format, args...))
}

// Set plans a switch. It never writes proxy-defaults, which every service
// shares, and never moves a service's defaults unless the service is named.
func Set(mesh Mesh, request Switch) (Plan, error) {
	request.Services = distinct(request.Services)
	s := &switcher{Switch: request, start: mesh, goal: mesh.clone(), moving: map[string]bool{}}
	for _, name := range s.Services {
		s.switchService(name)
	}
	for _, gateway := range mesh.ofKind(Ingress) {
		if slices.ContainsFunc(gateway.links(), func(l link) bool { return s.moving[l.to] }) {
			s.switchListeners(gateway)
		}
	}
	s.warnOfSideEffects()

	steps, err := s.steps()
	var others []tie
	if err != nil {
		others = mesh.mustJoin(s.Services, s.Protocol)
	}
	if incomplete := s.incomplete(others); incomplete != nil {
		return Plan{}, incomplete
	}
	if err != nil {
		return Plan{}, fmt.Errorf("no order of writes would pass Consul's checks: %w; correct that first", err)
	}
	if _, err := newMove(s.goal, mesh, anyEntry).steps(); err != nil {
		s.warnf("A restore could not undo this switch, since Consul would not take today's entries again: %v.", err)
	}
	s.plan.Steps = steps
	return s.plan, nil
}

// steps also checks that the goal is the switch that was asked for. A splitter
// can keep a named service from following its defaults, or take another along.
func (s *switcher) steps() ([]Step, error) {
	m := newMove(s.start, s.goal, anyEntry)
	unasked := m.moving()
	for _, name := range s.Services {
		delete(unasked, fold(name))
		if p := s.goal.effective(fold(name)); p != s.Protocol {
			return nil, fmt.Errorf("%q would be %s", name, p)
		}
	}
	if len(unasked) > 0 {
		return nil, fmt.Errorf("%s would change too", printable.Quoted(slices.Sorted(maps.Keys(unasked))))
	}
	return m.steps()
}

func distinct(names []string) []string {
	seen := map[string]bool{}
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool {
		repeated := seen[fold(name)]
		seen[fold(name)] = true
		return repeated
	})
}

func (s *switcher) switchService(name string) {
	service, to := fold(name), s.Protocol
	from := s.start.effective(service)
	written := s.declare(name)

	summary := fmt.Sprintf("%q is already %s.", name, to)
	switch {
	case from != to:
		summary = fmt.Sprintf("Switch %q from %s to %s.", name, from, to)
		s.moving[service] = true
	case written:
		summary = fmt.Sprintf("%q is already %s for its callers; say so in its service-defaults.", name, to)
	}
	s.plan.Summary = append(s.plan.Summary, summary)

	if from == to || to.httpLike() {
		return
	}
	for _, kind := range []Kind{Router, Splitter} {
		if e := s.start[Key{kind, service}]; e != nil {
			delete(s.goal, e.Key())
			s.losef("%s is deleted, since a tcp service can have none. Its traffic goes to %q itself.", e, name)
		}
	}
	// With no action chosen the plan is refused, but only once it is known what
	// else the request lacks.
	s.flattenIntentions(s.start[Key{Intentions, service}], cmp.Or(s.Intentions, Deny))
}

// declare puts the protocol in the service's defaults if it is not there, and
// reports whether it had to.
func (s *switcher) declare(name string) bool {
	key := KeyOf(ServiceDefaults, name)
	global, _ := s.start.global()
	defaults := s.start[key]
	switch {
	case defaults == nil && global == s.Protocol:
		return false
	case defaults == nil:
		defaults = object{"Kind": encode(ServiceDefaults), "Name": encode(name)}.entry()
	// With no Protocol here callers use tcp, but the service's own proxy still
	// follows proxy-defaults.
	case s.start.declared(key.Name) == s.Protocol && (defaults.spec.Protocol != "" || global == s.Protocol):
		return false
	}
	s.goal[key] = defaults.edited(func(fields object) { fields.set("Protocol", encode(s.Protocol)) })
	return true
}

// incomplete returns everything that the request lacks, so that one more try is
// enough.
func (s *switcher) incomplete(others []tie) *IncompleteError {
	var e IncompleteError
	var lines []string
	if len(others) > 0 {
		for _, t := range others {
			e.Services = append(e.Services, t.service)
		}
		lines = append(lines, fmt.Sprintf("%s cannot move to %s without %s:", printable.Quoted(s.Services), s.Protocol, printable.Quoted(e.Services)))
		for _, t := range others {
			lines = append(lines, "  "+t.reason)
		}
		lines = append(lines, "Switch them together, or take those references out of the entries first.")
	}
	for _, name := range slices.Concat(s.Services, e.Services) {
		intentions := s.start[KeyOf(Intentions, name)]
		sources := intentions.l7Sources()
		if len(sources) > 0 && s.Protocol == TCP && s.Intentions == "" && s.start.effective(fold(name)) != TCP {
			e.NeedsIntentions = true
			lines = append(lines, fmt.Sprintf("%s checks each request of %s, which tcp cannot do.", intentions, printable.Quoted(sources)))
		}
	}
	if e.NeedsIntentions {
		lines = append(lines, "Choose -intentions deny to refuse all their connections, or -intentions allow to admit them all.")
	}
	if len(lines) == 0 {
		return nil
	}
	e.message = strings.Join(lines, "\n")
	return &e
}

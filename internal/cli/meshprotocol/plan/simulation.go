package plan

import (
	"cmp"
	"fmt"
	"slices"
)

// A simulation tries writes on a copy of the entries, and keeps those that Consul
// would accept.
type simulation struct {
	start, goal Mesh
	referrers   referrers

	now   Mesh
	steps []Step
}

// A write is a step that has no place in the order yet.
type write struct {
	key       Key
	entry     *Entry
	temporary bool
}

func newSimulation(start, goal Mesh, r referrers) *simulation {
	return &simulation{start: start, goal: goal, referrers: r, now: start.clone()}
}

// run makes as many of the writes as it can, in their order where that works.
// It returns the others, and why the first of them is refused.
func (s *simulation) run(writes []write) ([]write, error) {
	for {
		var refused []write
		var reason error
		for _, w := range writes {
			if err := s.try(w); err != nil {
				refused, reason = append(refused, w), cmp.Or(reason, err)
			}
		}
		if len(refused) == 0 || len(refused) == len(writes) {
			return refused, reason
		}
		writes = refused
	}
}

func (s *simulation) try(w write) error {
	step := Step{Before: s.now[w.key], After: w.entry, Temporary: w.temporary}
	s.now.Set(w.key, w.entry)
	if err := s.check(step); err != nil {
		s.now.Set(w.key, step.Before)
		return fmt.Errorf("cannot %s: %w", step, err)
	}
	s.steps = append(s.steps, step)
	return nil
}

// check validates a step that is already in s.now.
func (s *simulation) check(step Step) error {
	key := step.Entry().Key()
	switch {
	case key.Kind == Ingress:
		return s.checkGateway(step.After)
	case key.Kind == Intentions && step.After == nil:
		return nil
	case key.Kind == Intentions:
		p, err := s.now.compile(key.Name)
		if err != nil {
			return err
		}
		return checkPermissions(step.After, p)
	}
	for _, service := range s.referrers.upstream(key.Name) {
		err := s.checkService(service)
		if err != nil && (s.oneLinkApart(service, key.Name) || s.soundBefore(step, service)) {
			return err
		}
	}
	return nil
}

// oneLinkApart reports whether Consul itself checks service when written is
// written. It looks no further, so a more distant chain may be broken already;
// we only take care not to break one.
func (s *simulation) oneLinkApart(service, written string) bool {
	return service == written || slices.ContainsFunc([]Kind{Router, Splitter, Resolver}, func(k Kind) bool {
		return s.now[Key{k, service}].linksTo(written)
	})
}

func (s *simulation) soundBefore(step Step, service string) bool {
	key := step.Entry().Key()
	s.now.Set(key, step.Before)
	defer s.now.Set(key, step.After)
	return s.checkService(service) == nil
}

// checkService validates a service's chain, intentions and listeners.
func (s *simulation) checkService(service string) error {
	p, err := s.now.compile(service)
	if err != nil {
		return err
	}
	if err := checkPermissions(s.now[Key{Intentions, service}], p); err != nil {
		return err
	}
	for _, key := range s.referrers[service] {
		if key.Kind != Ingress {
			continue
		}
		for _, l := range s.now[key].listenersOf(service) {
			if l.protocol() != p && !s.tolerated(key, l, service) {
				return mismatch(s.now[key], l, service, p)
			}
		}
	}
	return nil
}

// tolerated reports whether a listener may disagree with its service. Consul
// lets a tcp listener stay in front of a service with no router or splitter,
// until the gateway is next written. Plans count on that only where the
// disagreement exists without them, and bring it back only once the gateway
// needs no more writes.
func (s *simulation) tolerated(gateway Key, l listener, service string) bool {
	if l.protocol() != TCP || s.now[Key{Router, service}] != nil || s.now[Key{Splitter, service}] != nil {
		return false
	}
	return s.start.tolerates(gateway, service) || s.goal.tolerates(gateway, service) && s.now[gateway].Equal(s.goal[gateway])
}

// tolerates reports whether a gateway has a tcp listener for a service that is not tcp.
func (m Mesh) tolerates(gateway Key, service string) bool {
	return slices.ContainsFunc(m[gateway].listenersOf(service), func(l listener) bool {
		return l.protocol() == TCP && m.effective(service) != TCP
	})
}

func (s *simulation) checkGateway(gateway *Entry) error {
	if gateway == nil {
		return nil
	}
	for _, l := range gateway.spec.Listeners {
		for _, listed := range l.Services {
			service, ok := gateway.named(listed)
			if !ok {
				continue
			}
			p, err := s.now.compile(service)
			if err != nil {
				return err
			}
			if p != l.protocol() {
				return mismatch(gateway, l, service, p)
			}
		}
	}
	return nil
}

func mismatch(gateway *Entry, l listener, service string, p Protocol) error {
	return fmt.Errorf("%s listens for %s on port %d, and %q behind it would be %s", gateway, l.protocol(), l.Port, service, p)
}

func checkPermissions(intentions *Entry, p Protocol) error {
	if intentions.hasPermissions() && !p.httpLike() {
		return fmt.Errorf("%s has L7 permissions, which do not work on %s", intentions, p)
	}
	return nil
}

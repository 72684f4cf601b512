package plan

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
)

// A move is the way from one set of entries to another.
type move struct {
	start, goal Mesh
	// mayDetach says which entries can be taken apart for a while.
	mayDetach func(Key) bool

	referrers referrers
	// changed holds the keys whose entries differ, in the order of compareKeys.
	changed []Key
}

func anyEntry(Key) bool { return true }

func newMove(start, goal Mesh, mayDetach func(Key) bool) *move {
	m := &move{start: start, goal: goal, mayDetach: mayDetach, referrers: referrersIn(start, goal)}
	for key, e := range start {
		if !e.Equal(goal[key]) {
			m.changed = append(m.changed, key)
		}
	}
	for key := range goal {
		if start[key] == nil {
			m.changed = append(m.changed, key)
		}
	}
	slices.SortFunc(m.changed, compareKeys)
	return m
}

// steps orders the writes so that Consul accepts each of them.
func (m *move) steps() ([]Step, error) {
	if steps, err := m.direct(); err == nil {
		return steps, nil
	}
	return m.detaching()
}

// direct writes each entry once, which interrupts the least. With an error it
// returns the steps that are possible.
func (m *move) direct() ([]Step, error) {
	early, defaults, late := m.phases(nil)
	r := newSimulation(m.start, m.goal, m.referrers)
	_, err := r.run(slices.Concat(early, defaults, late))
	return r.steps, err
}

// detaching breaks a deadlock in three phases:
//
//  1. Remove whatever ties a moving service to another, or to its old protocol.
//  2. Write the defaults.
//  3. Put back what the goal has.
//
// Some defaults are needed early or late: those of a service whose splitter gives
// it the protocol of others, or whose tcp listener Consul only tolerates.
func (m *move) detaching() ([]Step, error) {
	detached, err := m.detachedForms()
	if err != nil {
		return nil, err
	}
	early, defaults, late := m.phases(detached)
	r := newSimulation(m.start, m.goal, m.referrers)

	left, _ := r.run(early)
	left, err = r.run(append(left, defaults...))
	if slices.ContainsFunc(left, func(w write) bool { return w.key.Kind != ServiceDefaults }) {
		return nil, err
	}
	if _, err := r.run(append(left, late...)); err != nil {
		return nil, err
	}
	return r.steps, nil
}

// phases sorts the writes. Entries are taken apart from the gateway inwards,
// and put together from the resolvers outwards.
func (m *move) phases(detached map[Key]*Entry) (early, defaults, late []write) {
	keys := slices.AppendSeq(slices.Clone(m.changed), maps.Keys(detached))
	slices.SortFunc(keys, compareKeys)
	for _, key := range slices.Compact(keys) {
		final := write{key: key, entry: m.goal[key]}
		form, isDetached := detached[key]
		switch {
		case key.Kind == ServiceDefaults:
			defaults = append(defaults, final)
		case final.entry == nil, isDetached && form.Equal(final.entry):
			early = append(early, final)
		case key.Kind == Intentions && !m.goal.effective(key.Name).httpLike():
			early = append(early, final)
		case isDetached:
			early = append(early, write{key, form, true})
			late = append(late, final)
		default:
			late = append(late, final)
		}
	}
	slices.SortStableFunc(late, func(a, b write) int {
		return compareKeys(Key{Kind: b.key.Kind}, Key{Kind: a.key.Kind})
	})
	return early, defaults, late
}

// moving returns the services whose protocol differs at the goal.
func (m *move) moving() map[string]bool {
	var written []string
	for _, key := range m.changed {
		if key.Kind == ServiceDefaults || key.Kind.inChain() {
			written = append(written, key.Name)
		}
	}
	moving := map[string]bool{}
	for _, s := range m.referrers.upstream(written...) {
		if m.start.declared(s) != m.goal.declared(s) || m.start.effective(s) != m.goal.effective(s) {
			moving[s] = true
		}
	}
	return moving
}

// detachedForms returns, for each entry that ties a moving service down, the
// form in which it does not; nil where that is no entry at all.
func (m *move) detachedForms() (map[Key]*Entry, error) {
	moving := m.moving()
	forms := map[Key]*Entry{}
	for _, e := range m.start.ofKind(Ingress, Router, Splitter, Resolver) {
		key := e.Key()
		tied := slices.ContainsFunc(e.links(), func(l link) bool {
			return moving[l.to] || key.Kind.inChain() && moving[key.Name]
		})
		if !tied || !m.mayDetach(key) {
			continue
		}
		switch key.Kind {
		case Ingress:
			form := withoutServices(e, func(l listener, service string) bool {
				stays := l.protocol() == TCP && m.goal.tolerates(key, service)
				return moving[service] && l.protocol() == m.start.effective(service) && !stays
			})
			if !form.Equal(e) {
				forms[key] = form
			}
		case Resolver:
			if err := m.checkNotExported(e); err != nil {
				return nil, err
			}
			forms[key] = withoutOtherServices(e)
		default:
			forms[key] = nil
		}
	}
	return forms, nil
}

// checkNotExported refuses to detach a resolver that could not be put back:
// Consul lets no tcp service that is exported to a peer gain a target.
func (m *move) checkNotExported(resolver *Entry) error {
	service := fold(resolver.Name)
	if m.start.effective(service).httpLike() && m.goal.effective(service).httpLike() || !m.start.exportedToPeer(service) {
		return nil
	}
	return fmt.Errorf("%q is exported to a peer, and while it is tcp Consul would not take back the targets of %s; remove it from exported-services for the switch",
		resolver.Name, resolver)
}

// withoutOtherServices strips a resolver of redirects and failovers to other
// services. Its subsets stay, since routes may use them.
func withoutOtherServices(resolver *Entry) *Entry {
	leaves := func(t target) bool {
		_, ok := resolver.other(t)
		return ok
	}
	return resolver.edited(func(fields object) {
		if redirect := resolver.spec.Redirect; redirect != nil && leaves(*redirect) {
			fields.remove("Redirect")
		}
		sections := decode[object](fields.get("Failover"))
		maps.DeleteFunc(sections, func(subset string, _ json.RawMessage) bool {
			return slices.ContainsFunc(resolver.spec.Failover[subset].targets(), leaves)
		})
		fields.remove("Failover")
		if len(sections) > 0 {
			fields.set("Failover", encode(sections))
		}
	})
}

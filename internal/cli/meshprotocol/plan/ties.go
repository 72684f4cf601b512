package plan

import "fmt"

// A tie is a service that shares its protocol with another, and why.
type tie struct {
	// service is spelled as the entry that ties it has it.
	service string
	reason  string
}

// tied returns the services that are tied to the given ones, directly or
// through each other. A link of entry e leads from a service in the group to
// one outside it only if binds says so.
func (m Mesh) tied(services []string, binds func(e *Entry, inside, outside string) bool) []tie {
	referrers := referrersIn(m)
	var queue []string
	inGroup := map[string]bool{}
	for _, name := range services {
		inGroup[fold(name)] = true
		queue = append(queue, fold(name))
	}
	var ties []tie
	for ; len(queue) > 0; queue = queue[1:] {
		inside := queue[0]
		join := func(e *Entry, l link, name string) {
			if outside := fold(name); !inGroup[outside] && binds(e, inside, outside) {
				inGroup[outside] = true
				queue = append(queue, outside)
				ties = append(ties, tie{name, fmt.Sprintf("%s %s %q", e, l.verb, l.spelled)})
			}
		}
		for _, key := range append([]Key{{Router, inside}, {Splitter, inside}, {Resolver, inside}}, referrers[inside]...) {
			e := m[key]
			if e == nil || !key.Kind.inChain() {
				continue
			}
			for _, l := range e.links() {
				switch inside {
				case key.Name:
					join(e, l, l.spelled)
				case l.to:
					join(e, l, e.Name)
				}
			}
		}
	}
	return ties
}

// mustJoin returns the services that have to move to p with the given ones.
func (m Mesh) mustJoin(services []string, p Protocol) []tie {
	return m.tied(services, func(e *Entry, inside, outside string) bool {
		deleted := p == TCP && e.Kind != Resolver && fold(e.Name) == inside
		return !deleted && !m.settled(inside, p) && !m.settled(outside, p)
	})
}

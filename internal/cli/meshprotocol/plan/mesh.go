package plan

import (
	"cmp"
	"encoding/json"
	"maps"
	"slices"
)

// A Mesh is a set of config entries.
type Mesh map[Key]*Entry

// Set stores e under key, or removes the key if e is nil.
func (m Mesh) Set(key Key, e *Entry) {
	if e == nil {
		delete(m, key)
		return
	}
	m[key] = e
}

func (m Mesh) clone() Mesh {
	clone := make(Mesh, len(m))
	maps.Copy(clone, m)
	return clone
}

// ofKind returns the entries of some kinds in a stable order.
func (m Mesh) ofKind(kinds ...Kind) []*Entry {
	var entries []*Entry
	for key, e := range m {
		if slices.Contains(kinds, key.Kind) {
			entries = append(entries, e)
		}
	}
	slices.SortFunc(entries, func(a, b *Entry) int {
		return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.Kind, b.Kind))
	})
	return entries
}

// Unmentioned returns the names that no entry is about or links to.
func (m Mesh) Unmentioned(names []string) []string {
	referrers := referrersIn(m)
	return slices.DeleteFunc(distinct(names), func(name string) bool {
		return len(referrers[fold(name)]) > 0 || slices.ContainsFunc(writableKinds(), func(k Kind) bool { return m[KeyOf(k, name)] != nil })
	})
}

// global returns the protocol that proxy-defaults sets, and that entry if it
// sets one.
func (m Mesh) global() (Protocol, *Entry) {
	var name string
	e := m[Key{ProxyDefaults, "global"}]
	if e == nil || json.Unmarshal(e.spec.Config.Protocol, &name) != nil || name == "" {
		return TCP, nil
	}
	return storedProtocol(name), e
}

// declared returns the protocol that the defaults give a service. A
// service-defaults entry with no Protocol means tcp, whatever proxy-defaults says.
func (m Mesh) declared(service string) Protocol {
	if e := m[Key{ServiceDefaults, service}]; e != nil {
		return storedProtocol(e.spec.Protocol)
	}
	p, _ := m.global()
	return p
}

// effective returns the protocol that callers of a service use. It differs from
// the declared one where a splitter sends all traffic to other services.
func (m Mesh) effective(service string) Protocol {
	p, _ := m.compile(service)
	return p
}

// settled reports whether a service needs nothing more to be on protocol p.
func (m Mesh) settled(service string, p Protocol) bool {
	return m.declared(service) == p && m.effective(service) == p
}

// exportedToPeer reports whether a cluster peer may call the service.
func (m Mesh) exportedToPeer(service string) bool {
	for _, e := range m.ofKind(ExportedServices) {
		for _, s := range e.spec.Services {
			for _, c := range s.Consumers {
				if (s.Name == wildcard || fold(s.Name) == service) && c.Peer+c.PeerName+c.SamenessGroup != "" {
					return true
				}
			}
		}
	}
	return false
}

// referrers holds, for each service, the entries that link to it.
type referrers map[string][]Key

// referrersIn indexes the links that any of the meshes has.
func referrersIn(meshes ...Mesh) referrers {
	index := referrers{}
	for _, m := range meshes {
		for key, e := range m {
			for _, l := range e.links() {
				index[l.to] = append(index[l.to], key)
			}
		}
	}
	for service, keys := range index {
		slices.SortFunc(keys, compareKeys)
		index[service] = slices.Compact(keys)
	}
	return index
}

// upstream returns the services, followed by all whose chains can reach them.
func (r referrers) upstream(services ...string) []string {
	var found []string
	seen := map[string]bool{}
	for queue := slices.Clone(services); len(queue) > 0; queue = queue[1:] {
		service := queue[0]
		if seen[service] {
			continue
		}
		seen[service] = true
		found = append(found, service)
		for _, key := range r[service] {
			if key.Kind.inChain() {
				queue = append(queue, key.Name)
			}
		}
	}
	return found
}

// compareKeys orders entries as traffic passes through them.
func compareKeys(a, b Key) int {
	kinds := writableKinds()
	return cmp.Or(cmp.Compare(slices.Index(kinds, a.Kind), slices.Index(kinds, b.Kind)), cmp.Compare(a.Name, b.Name))
}

package plan

import (
	"encoding/json"
	"fmt"
	"slices"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/printable"
)

func (l listener) protocol() Protocol { return storedProtocol(l.Protocol) }

// listenersOf returns the gateway's listeners that name a service.
func (e *Entry) listenersOf(service string) []listener {
	if e == nil {
		return nil
	}
	var found []listener
	for _, l := range e.spec.Listeners {
		if slices.ContainsFunc(l.Services, func(s exposed) bool {
			name, ok := e.named(s)
			return ok && name == service
		}) {
			found = append(found, l)
		}
	}
	return found
}

// editListeners gives each listener the protocol that edit returns, less the
// services that it marks. Consul refuses an empty listener, so those go.
func editListeners(gateway *Entry, edit func(listener) (p Protocol, drop []bool)) *Entry {
	return gateway.edited(func(fields object) {
		kept := []object{}
		for i, raw := range decode[[]object](fields.get("Listeners")) {
			l := gateway.spec.Listeners[i]
			p, drop := edit(l)
			var services []json.RawMessage
			for j, service := range decode[[]json.RawMessage](raw.get("Services")) {
				if !drop[j] {
					services = append(services, service)
				}
			}
			if len(services) == 0 {
				continue
			}
			raw.set("Services", encode(services))
			if p != l.protocol() {
				raw.set("Protocol", encode(p))
			}
			kept = append(kept, raw)
		}
		fields.set("Listeners", encode(kept))
	})
}

// marked says of each service behind a listener whether it matches.
func marked(gateway *Entry, l listener, match func(l listener, service string) bool) []bool {
	marks := make([]bool, len(l.Services))
	for i, s := range l.Services {
		service, ok := gateway.named(s)
		marks[i] = ok && match(l, service)
	}
	return marks
}

func withoutServices(gateway *Entry, match func(l listener, service string) bool) *Entry {
	return editListeners(gateway, func(l listener) (Protocol, []bool) {
		return l.protocol(), marked(gateway, l, match)
	})
}

// switchListeners moves a gateway's listeners along with their services. Where
// the new protocol has no form that admits the same traffic, the service is
// left out and reported.
func (s *switcher) switchListeners(gateway *Entry) {
	to := s.Protocol
	switched := editListeners(gateway, func(l listener) (Protocol, []bool) {
		moves := marked(gateway, l, func(l listener, service string) bool {
			return s.moving[service] && l.protocol() != to && l.protocol() == s.start.effective(service)
		})
		if !slices.Contains(moves, true) {
			return l.protocol(), moves
		}
		obstacle := whyNot(to, l, moves)
		if obstacle == "" {
			s.warnOfHostMatching(gateway, l)
			return to, make([]bool, len(moves))
		}
		var names []string
		for i, service := range l.Services {
			if moves[i] {
				names = append(names, service.Name)
			}
		}
		s.losef("%s no longer serves %s on port %d: %s. Add a %s listener afterwards.",
			gateway, printable.Quoted(names), l.Port, obstacle, to)
		return l.protocol(), moves
	})
	if !switched.Equal(gateway) {
		s.goal[gateway.Key()] = switched
	}
}

// whyNot says why a listener cannot take protocol p, if it cannot.
func whyNot(p Protocol, l listener, moves []bool) string {
	if stays := slices.Index(moves, false); stays >= 0 {
		return fmt.Sprintf("the listener stays %s for %q", l.protocol(), l.Services[stays].Name)
	}
	switch first := l.Services[0]; {
	case p.httpLike():
		return ""
	case len(l.Services) > 1:
		return "a tcp listener takes only one service"
	case len(first.Hosts) > 0:
		return fmt.Sprintf("a tcp listener cannot be limited to the hosts %s", printable.Quoted(first.Hosts))
	case first.RequestHeaders != nil || first.ResponseHeaders != nil:
		return "a tcp listener cannot apply its header rules"
	}
	return ""
}

func (s *switcher) warnOfHostMatching(gateway *Entry, l listener) {
	service := l.Services[0].Name
	switch {
	case l.protocol() == TCP:
		s.warnf("Port %d of %s will pass on only requests for the host %s.ingress.*; set Hosts for other names.", l.Port, gateway, service)
	case s.Protocol == TCP:
		s.warnf("Port %d of %s will pass every connection to %q, whatever host it asks for.", l.Port, gateway, service)
	}
}

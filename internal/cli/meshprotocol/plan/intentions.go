package plan

import (
	"fmt"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/printable"
)

// needsHTTP reports whether a source's access depends on a check of each
// request. Consul refuses Permissions on tcp. It accepts a JWT requirement
// there, but only an HTTP filter can enforce one.
func (e *Entry) needsHTTP(s source) bool {
	return len(s.Permissions) > 0 || len(e.spec.JWT.Providers) > 0 && s.Action == Allow
}

// l7Sources names the sources of an intentions entry that need HTTP.
func (e *Entry) l7Sources() []string {
	if e == nil {
		return nil
	}
	var names []string
	for _, s := range e.spec.Sources {
		switch {
		case !e.needsHTTP(s):
		case s.Peer != "":
			names = append(names, fmt.Sprintf("%s of peer %s", s.Name, s.Peer))
		default:
			names = append(names, s.Name)
		}
	}
	return names
}

// flattenIntentions gives each L7 source one action for all its connections.
// Deleting the source instead would hand the decision to a wildcard or to the
// default policy.
func (s *switcher) flattenIntentions(e *Entry, action Action) {
	names := e.l7Sources()
	if len(names) == 0 {
		return
	}
	s.goal[e.Key()] = e.edited(func(fields object) {
		sources := decode[[]object](fields.get("Sources"))
		for i, raw := range sources {
			if e.needsHTTP(e.spec.Sources[i]) {
				raw.remove("Permissions")
				raw.set("Action", encode(action))
			}
		}
		fields.set("Sources", encode(sources))
	})
	outcome := "every connection from there is DENIED"
	if action == Allow {
		outcome = "every connection from there is ALLOWED, with requests that are refused today"
	}
	s.losef("%s no longer checks the requests of %s: %s.", e, printable.Quoted(names), outcome)
}

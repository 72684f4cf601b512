package watch

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consulapi"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

var (
	errNoAnswer   = errors.New("no answer from Consul yet")
	errNotConsuls = fmt.Errorf("%w: it is JSON, but not as Consul sends it", consulapi.ErrBadReply)
)

// Result is a snapshot, and what is wrong with it.
type Result struct {
	// Snapshot has what Consul says, and the previous one's parts where that is not known.
	Snapshot mesh.Snapshot
	// Waiting is why the listeners or the rules have not been read, if they have not.
	Waiting error
	// RoutesPending means that the first answer for some upstream is on its way.
	RoutesPending bool
	// Refused is a problem that a start should fail for. It is among the Problems.
	Refused error
	// Problems stop some traffic or some updates. Notices only need telling.
	Problems, Notices []string
	// Outage is why the rules cannot be read just now.
	Outage error
	// ConfirmedAt is when the oldest part of the rules was last read.
	ConfirmedAt time.Time
}

// builder builds one snapshot.
type builder struct {
	*Watcher
	Result

	self     identity.ID
	previous *mesh.Snapshot
	issuer   issuer.Credential
	class    string
}

// Build never waits. self is the task's identity, and previous its last snapshot.
func (w *Watcher) Build(self identity.ID, previous mesh.Snapshot) Result {
	defer w.release()
	b := &builder{Watcher: w, self: self, previous: &previous}
	if !w.task.Listeners.IsEmpty() {
		previous.Listeners = w.task.Listeners
	}
	previous.Version, previous.Service = min(mesh.Version, w.task.Version), w.task.Service
	if b.Snapshot = previous; !b.checkToken() {
		b.Snapshot.Intentions = w.task.withDefault(previous.Intentions)
		return b.Result
	}

	next := &b.Snapshot
	if w.task.Listeners.IsEmpty() {
		next.Listeners, next.Refusal = b.registeredListeners()
	}
	next.TLS, next.HTTP = b.meshEntry()
	protocolKnown := true
	if next.Listeners.TakesCalls() {
		next.Protocol, protocolKnown = b.protocol(next.Listeners.Inbound)
	}
	if next.Intentions = nil; next.Listeners.TakesCalls() || previous.Listeners.TakesCalls() {
		next.Intentions = b.intentions()
	}
	next.Routes = nil
	opensTooSoon := b.addRoutes(next.Listeners) || next.Listeners.TakesCalls() && (next.Intentions == nil || !protocolKnown)
	if opensTooSoon && (!previous.Listeners.IsEmpty() || previous.Refusal != "") {
		// A new listener waits for what it serves. A deny does not.
		next.Listeners, next.Refusal = previous.Listeners, previous.Refusal
		if b.addRoutes(next.Listeners); next.Refusal != "" {
			b.problemf(aboutRegistration+"%s", next.Refusal)
		}
	}
	return b.Result
}

// addRoutes reports whether an upstream has no route yet.
func (b *builder) addRoutes(listeners mesh.Listeners) (missing bool) {
	for _, u := range listeners.Upstreams {
		if _, added := b.Snapshot.Route(u.Destination); added {
			continue
		}
		route, settled := b.route(u.Destination)
		b.RoutesPending = b.RoutesPending || !settled
		if _, had := b.previous.Route(u.Destination); settled || had {
			b.Snapshot.Routes = append(b.Snapshot.Routes, route)
		} else {
			missing = true
		}
	}
	return missing
}

// checkToken reports whether Consul says that the task may have its rules. If not, the
// task gets no answer that another task's token has fetched.
func (b *builder) checkToken() bool {
	var err error
	if b.issuer, err = b.task.Credential(); err == nil {
		err = consul.CheckCredential(b.issuer)
	}
	if err != nil {
		b.Waiting, b.Outage = err, err
		return false
	}
	b.hub.mu.Lock()
	b.token = b.issuer.Token
	b.hub.mu.Unlock()

	class := ask(b.Watcher, classQuestion(b.token))
	if b.class = class.value; b.class == noACLs {
		return true // and each question of rights would be an error in the agent's log
	}
	var rights answer[ownRights]
	if !class.pending() {
		rights = ask(b.Watcher, ownRightsQuestion(b.token, b.class, b.task.Service))
	}
	switch refusal := cmp.Or(refusalIn(rights), refusalIn(class)); {
	case refusal != nil:
		b.refuseToken(refusal)
	case rights.known && !rights.value.write:
		b.refuseToken(consul.ErrDenied)
	case rights.known && !rights.value.readIntentions:
		b.refuseToken(errfix.With(fmt.Errorf("%s may not read the service's intentions", b.tokenName()), `remove intentions = "deny" from its policy`))
	case !class.known || !rights.known:
		b.Outage = cmp.Or(class.err, rights.err)
		b.Waiting = fmt.Errorf("check the token: %w", cmp.Or(b.Outage, errNoAnswer))
	default:
		return true
	}
	return false
}

func refusalIn[T any](a answer[T]) error {
	if consul.IsTokenRefused(a.err) {
		return a.err
	}
	return nil
}

func (b *builder) refuseToken(err error) {
	b.Waiting = consul.ExplainDenial(err, issuer.Request{Credential: b.issuer, Spec: identity.Spec{Service: b.task.Service}})
	b.refusef("its rules and instances cannot be updated: %w", b.Waiting)
}

func (b *builder) tokenName() string {
	switch {
	case b.issuer.PluginToken:
		return "the plugin's Consul token"
	case b.task.Service == "":
		return "the token in CONSUL_HTTP_TOKEN" // of a Lookup for no task
	default:
		return "the task's Consul token"
	}
}

// need notes the state of a query without which there is no first snapshot.
func need[T any](b *builder, action string, a answer[T]) {
	if !a.known {
		b.Waiting = cmp.Or(b.Waiting, fmt.Errorf("%s: %w", action, cmp.Or(a.err, errNoAnswer)))
	} else if b.ConfirmedAt.IsZero() || a.confirmedAt.Before(b.ConfirmedAt) {
		b.ConfirmedAt = a.confirmedAt
	}
	if a.err != nil && b.Outage == nil {
		b.Outage = fmt.Errorf("%s: %w", action, a.err)
	}
}

func (b *builder) refusef(format string, args ...any) {
	err := fmt.Errorf(format, args...)
	b.Refused = cmp.Or(b.Refused, err)
	b.problemf("%v", err)
}

func (b *builder) problemf(format string, args ...any) {
	b.Problems = addOnce(b.Problems, format, args)
}
func (b *builder) notef(format string, args ...any) { b.Notices = addOnce(b.Notices, format, args) }

func addOnce(list []string, format string, args []any) []string {
	if text := fmt.Sprintf(format, args...); !slices.Contains(list, text) {
		return append(list, text)
	}
	return list
}

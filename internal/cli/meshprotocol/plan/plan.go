// Package plan works out which writes move Consul's config entries from one
// protocol to another, and in which order. It does no I/O.
//
// Consul checks every write against the entries that would result and has no
// transaction for them, so entries that demand each other's protocol cannot be
// changed one at a time. A plan takes the ties out, changes the protocol, and
// puts back what is still legal. Each step is first tried on a model of Consul's
// rules, so a switch with no way through is refused before anything is written.
package plan

import (
	"cmp"
	"fmt"
	"strings"
)

// A Plan is a list of writes, and what an operator should know before they run.
type Plan struct {
	// Summary says what the plan is for, or why it has no steps.
	Summary []string
	Steps   []Step
	// Losses is what the plan removes permanently.
	Losses   []string
	Warnings []string
}

// A Step is one write. Before is nil for a new entry, After for a deletion.
type Step struct {
	Before, After *Entry
	// Temporary marks a form that a later step replaces.
	Temporary bool
}

// Entry returns the entry that the step writes or deletes.
func (s Step) Entry() *Entry { return cmp.Or(s.After, s.Before) }

// String names the step, as in `delete service-router "web"`.
func (s Step) String() string {
	verb := "update"
	switch {
	case s.Before == nil:
		verb = "create"
	case s.After == nil:
		verb = "delete"
	}
	return fmt.Sprintf("%s %s", verb, s.Entry())
}

// A Protocol is what a service speaks, in lower case.
type Protocol string

// The protocols that Consul knows.
const (
	TCP   Protocol = "tcp"
	HTTP  Protocol = "http"
	HTTP2 Protocol = "http2"
	GRPC  Protocol = "grpc"
)

// ParseProtocol takes a protocol's name in any letter case.
func ParseProtocol(name string) (Protocol, error) {
	p := Protocol(strings.ToLower(strings.TrimSpace(name)))
	if p != TCP && !p.httpLike() {
		return "", fmt.Errorf("%q is not a protocol; use tcp, http, http2 or grpc", name)
	}
	return p, nil
}

func (p Protocol) httpLike() bool { return p == HTTP || p == HTTP2 || p == GRPC }

// storedProtocol reads a protocol as Consul does: none means tcp.
func storedProtocol(name string) Protocol { return cmp.Or(Protocol(strings.ToLower(name)), TCP) }

// An Action is what an intention does with a connection.
type Action string

// The actions of an intention.
const (
	Allow Action = "allow"
	Deny  Action = "deny"
)

// ParseAction takes an action's name in any letter case.
func ParseAction(name string) (Action, error) {
	a := Action(strings.ToLower(strings.TrimSpace(name)))
	if a != Allow && a != Deny {
		return "", fmt.Errorf("%q is neither allow nor deny", name)
	}
	return a, nil
}

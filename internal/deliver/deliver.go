// Package deliver defines who gets a task's bundle. The packages beneath it
// deliver one as files and on a socket, to the task itself and to its siblings.
package deliver

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
)

// ErrNotNeeded means that a program already has the published bundle, or will
// load it when it starts.
var ErrNotNeeded = errors.New("the program needs no reload")

// Subscriber is anything that needs a task's current bundle. Its functions are
// called from one goroutine, and a slow one delays no other subscriber.
type Subscriber struct {
	// Name is its key in the task's record. A task's files go by that task's name.
	// Any other subscriber adds a slash and its kind, as in "web/proxy".
	Name string
	// Publish makes the bundle available, and reports whether that changed
	// anything. It is called again from time to time, to repair damage.
	Publish func(*identity.Bundle) (changed bool, err error)
	// Reload, if set, tells the program after a change. Neither wait.ErrNotReady
	// nor ErrNotNeeded counts as a failure.
	Reload func(context.Context, config.ChangeMode) error
	// Method goes with Reload, and says how and when a change is to be told.
	Method func(Change) Method
	// Check, if set, finds out what the program serves.
	Check *Check
	// AtStart returns the program's state when the task that owns the bundle starts.
	AtStart func() ProgramState
	// Events is the zero value for a task's files.
	Events Events
}

// Events has the words in which a job's owner hears of Publish.
type Events struct {
	// Failing is followed by the error.
	Failing, Mended, Repaired string
}

// Wording returns Events, or those for files.
func (s Subscriber) Wording() Events {
	files := fmt.Sprintf("certificate files of task %q", s.Name)
	return cmp.Or(s.Events, Events{
		Failing: "Cannot write the " + files, Mended: "The " + files + " are up to date again",
		Repaired: "The " + files + " were changed, removed or mounted over; wrote them again",
	})
}

// Unreloaded returns a subscriber whose program has each bundle once it is published.
func Unreloaded(name string, publish func(*identity.Bundle) (bool, error), events Events) Subscriber {
	return Subscriber{Name: name, Publish: publish, Events: events, AtStart: func() ProgramState { return NotStarted }}
}

// ProgramState says what a program may have loaded.
type ProgramState int

const (
	// NotStarted means that it will load what is published next.
	NotStarted ProgramState = iota
	// MayBeRunning means that it has the bundle that it was last notified of.
	MayBeRunning
	// MayLackBundle means that it may be running with none.
	MayLackBundle
)

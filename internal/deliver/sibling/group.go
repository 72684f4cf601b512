// Package sibling delivers a task's set to other tasks of its allocation,
// whatever their driver, and has Nomad signal or restart them after a change.
//
// A prestart supplier runs before Nomad has made its siblings' directories. So
// we mount a sibling's secrets/ ourselves and leave in it the marker by which
// Nomad knows its own mounts. Nomad then keeps ours, and removes it with the
// allocation.
package sibling

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/deliver/certdir"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
)

// ConfigError is a deliver block that cannot work on this node as it is written.
type ConfigError struct{ error }

func (e ConfigError) Unwrap() error { return e.error }

// Supplier is a task of this driver, with or without deliver blocks.
type Supplier struct {
	AllocDir  string
	AllocID   string
	Namespace string
	Task      string
	Config    config.Task

	Nomad config.Endpoint
	// NomadToken is the task's own token. If set, it replaces the endpoint's.
	NomadToken string
	// Recovered is set by Resume. The agent's API may then be down for a while,
	// since it opens only after Nomad has restored every task.
	Recovered bool

	// Event shows a line to the job's owner.
	Event func(string)
}

// Group is the siblings of one supplier.
type Group struct {
	supplier Supplier
	agent    *agent
	siblings []*Sibling
	opened   time.Time
	// started is set by Watch, which only a supplier that started gets to call.
	started atomic.Bool
	// jobRead is set once the job has been read from Nomad and checked.
	jobRead atomic.Bool
}

func newGroup(s Supplier) *Group {
	return &Group{supplier: s, agent: newAgent(s), opened: time.Now()}
}

// Open claims each sibling and mounts its secrets/, or finds that done. It
// uses no network. It also refuses a task that is itself being delivered to.
func Open(s Supplier) (*Group, error) {
	if other, err := supplierOf(s.AllocDir, s.Task); ignoreMissing(err) != nil {
		return nil, err
	} else if other != "" {
		return nil, ConfigError{fmt.Errorf("task %q delivers to this task, which has a certificate of its own; remove that deliver block", other)}
	}
	if len(s.Config.Deliver) > 0 && os.Geteuid() != 0 {
		return nil, ConfigError{errors.New("deliver needs a Nomad client that runs as root, to mount the sibling's secrets/ in memory")}
	}
	group := newGroup(s)
	for _, deliver := range s.Config.Deliver {
		if err := group.add(deliver); err != nil {
			group.Close()
			return nil, fmt.Errorf("deliver to task %q: %w", deliver.Task, err)
		}
	}
	return group, nil
}

func (g *Group) add(deliver config.Deliver) (err error) {
	switch {
	case deliver.Task == g.supplier.Task:
		return ConfigError{errors.New("that is this task, which has the files already; name another task of the group")}
	case taskfs.CheckName(deliver.Task) != nil || deliver.Task == sharedDir || deliver.Task == claimsDir:
		return ConfigError{errors.New("that cannot be a task's name; name another task of the group")}
	}
	s := g.newSibling(deliver)
	if s.firstDelivery, err = s.open(); err != nil {
		return err
	}
	g.siblings = append(g.siblings, s)
	s.built = s.home.builtByNomad()
	s.lackedFiles.Store(s.MayBeRunning() && !certdir.Published(s.home.allocDir, s.Name()))
	return s.home.prepare()
}

// Resume is Open for a task that an earlier plugin started. It cannot fail: each
// sibling's Publish does what remains to be done, and can be tried again.
func Resume(s Supplier) *Group {
	s.Recovered = true
	group := newGroup(s)
	for _, deliver := range s.Config.Deliver {
		sibling := group.newSibling(deliver)
		sibling.withheld = sibling.unclaimed() && !certdir.Published(s.AllocDir, deliver.Task)
		group.siblings = append(group.siblings, sibling)
	}
	return group
}

// Siblings returns one sibling for each deliver block.
func (g *Group) Siblings() []*Sibling { return g.siblings }

// Close ends delivery. A real task keeps its files, since it may outlive the
// supplier. The mount of a name that no task has taken is removed, because
// Nomad unmounts only for tasks that it knows.
func (g *Group) Close() {
	// A short job can end before Watch has learnt of a poststop sibling.
	if g.started.Load() && g.hasUnclaimed() {
		g.learnTasks(context.Background())
	}
	for _, sibling := range g.siblings {
		sibling.close()
	}
}

func (g *Group) hasUnclaimed() bool { return slices.ContainsFunc(g.siblings, (*Sibling).unclaimed) }

func (g *Group) warn(format string, args ...any) {
	g.supplier.Event(fmt.Sprintf(format, args...))
}

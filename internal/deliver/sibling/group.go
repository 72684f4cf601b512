// Package sibling delivers a task's bundle to other tasks of its allocation,
// whatever their driver, and has Nomad signal or restart them after a change.
//
// A prestart supplier runs before Nomad has made its siblings' directories. So
// we mount a sibling's secrets/ ourselves and leave in it the marker by which
// Nomad knows its own mounts. Nomad then keeps ours, and removes it with the
// allocation.
package sibling

import (
	"context"
	"fmt"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/deliver"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/deliver/certdir"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/endpoint"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

// Supplier is a task of this driver, with or without deliver blocks.
type Supplier struct {
	nomad.Task

	Config config.Task

	Nomad endpoint.Endpoint
	// NomadToken is the task's own token. If set, it replaces the endpoint's.
	NomadToken string
	// Event shows a line to the job's owner.
	Event func(string)
}

// Group is the siblings of one supplier.
type Group struct {
	supplier Supplier
	agent    *agent
	siblings []*Sibling
	// opened is zero until Open or Resume is called.
	opened time.Time
	// recovered is set by Resume. The agent's API may then be down for a while,
	// since it opens only after Nomad has restored every task.
	recovered bool
	// started is set by Watch, which only a supplier that started gets to call.
	started atomic.Bool
	// jobRead is set once the job has been read from Nomad and checked.
	jobRead atomic.Bool
}

// New returns a group with one sibling for each deliver block. It touches nothing.
// Call Open for a task that is starting, and Resume for one that was recovered.
func New(s Supplier) *Group {
	g := &Group{supplier: s, agent: newAgent(s)}
	for _, block := range s.Config.Deliver {
		g.siblings = append(g.siblings, g.newSibling(block))
	}
	return g
}

// Open claims each sibling and mounts its secrets/, or finds that done. It uses no
// network. It also refuses a task that is itself being delivered to.
func (g *Group) Open() error {
	if other, err := supplierOf(g.supplier.AllocDir, g.supplier.Name); taskfs.IgnoreMissing(err) != nil {
		return err
	} else if other != "" {
		return errfix.JobErrorf("task %q delivers to this task, which has a certificate of its own; remove that deliver block", other)
	}
	if len(g.siblings) > 0 && os.Geteuid() != 0 {
		return errfix.JobErrorf("deliver needs a Nomad client that runs as root, to mount the sibling's secrets/ in memory")
	}
	// Close must touch only the siblings that were claimed.
	all := g.siblings
	g.siblings, g.opened = nil, time.Now()
	for _, s := range all {
		if err := g.add(s); err != nil {
			g.Close()
			return fmt.Errorf("deliver to task %q: %w", s.Name(), err)
		}
	}
	return nil
}

func (g *Group) add(s *Sibling) (err error) {
	if err := checkName(g.supplier.Name, s.Name()); err != nil {
		return err
	}
	if s.firstDelivery, err = s.open(); err != nil {
		return err
	}
	g.siblings = append(g.siblings, s)
	s.built = s.taskDir.builtByNomad()
	s.lackedFiles.Store(s.built && !s.firstDelivery && !certdir.Published(s.taskDir.allocDir, s.Name()))
	return s.taskDir.prepare()
}

// Resume is Open for a task that an earlier plugin started. It cannot fail: each
// sibling's Publish does what remains to be done, and can be tried again.
func (g *Group) Resume() {
	g.opened, g.recovered = time.Now(), true
	for _, s := range g.siblings {
		s.withheld = s.notSeenInJob() && !certdir.Published(g.supplier.AllocDir, s.Name())
	}
}

// Siblings returns one for each deliver block.
func (g *Group) Siblings() []*Sibling { return g.siblings }

// Subscribers returns the siblings, as subscribers to the supplier's bundle.
func (g *Group) Subscribers() (subscribers []deliver.Subscriber) {
	for _, s := range g.siblings {
		subscribers = append(subscribers, deliver.Subscriber{Name: s.Name(), Publish: s.Publish, Reload: s.Reload, Method: s.method, Check: s.check(), AtStart: s.atStart})
	}
	return subscribers
}

// Close ends delivery. A real task keeps its files, since it may outlive the
// supplier. The mount of a name that no task has taken is removed, because
// Nomad unmounts only for tasks that it knows.
func (g *Group) Close() {
	if g.opened.IsZero() {
		return
	}
	// A short job can end before Watch has learnt of a poststop sibling.
	if g.started.Load() && g.hasUnseen() {
		g.lookUpTasks(context.Background())
	}
	for _, sibling := range g.siblings {
		sibling.close()
	}
}

func (g *Group) hasUnseen() bool { return slices.ContainsFunc(g.siblings, (*Sibling).notSeenInJob) }

func (g *Group) warn(format string, args ...any) {
	g.supplier.Event(fmt.Sprintf(format, args...))
}

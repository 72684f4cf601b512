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

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/certdir"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
)

// closeTimeout is how long Close waits for Nomad to name the group's tasks.
const closeTimeout = 2 * time.Second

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
	// Recovered says that the task is not new. The agent's API may then be down
	// for a while, since it opens only after Nomad has restored every task.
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
}

// Open claims each sibling and mounts its secrets/, or finds that done. It
// uses no network. It also refuses a task that is itself being delivered to.
func Open(s Supplier) (*Group, error) {
	if other, err := supplierOf(s.AllocDir, s.Task); ignoreMissing(err) != nil {
		return nil, err
	} else if other != "" {
		return nil, fmt.Errorf("task %q delivers to this task, which has a certificate of its own; remove that deliver block", other)
	}
	group := &Group{supplier: s, opened: time.Now()}
	if len(s.Config.Deliver) == 0 {
		return group, nil
	}
	if os.Geteuid() != 0 {
		return nil, errors.New("deliver needs a Nomad client that runs as root, to mount the sibling's secrets/ in memory")
	}
	var err error
	if group.agent, err = newAgent(s); err != nil {
		return nil, err
	}
	for _, deliver := range s.Config.Deliver {
		if err := group.add(deliver); err != nil {
			group.Close()
			return nil, fmt.Errorf("deliver to task %q: %w", deliver.Task, err)
		}
	}
	if err := keepOwnKeyOffDisk(s); err != nil {
		group.Close()
		return nil, err
	}
	return group, nil
}

// keepOwnKeyOffDisk mounts the supplier's own secrets/, which holds the same key
// as its siblings', and which Nomad leaves on disk after a reboot. That would
// hide what Nomad has just put there, so it is done only where no process looks.
func keepOwnKeyOffDisk(s Supplier) error {
	own := home{allocDir: s.AllocDir, task: s.Task}
	if s.Config.Command != "" || !own.builtByNomad() {
		return nil
	}
	return own.prepare()
}

func (g *Group) add(deliver config.Deliver) error {
	s := g.supplier
	switch {
	case deliver.Task == s.Task:
		return errors.New("that is this task, which has the files already; name another task of the group")
	case taskfs.CheckName(deliver.Task) != nil || deliver.Task == sharedDir || deliver.Task == claimsDir:
		return errors.New("that cannot be a task's name; name another task of the group")
	}
	owner, err := lookUpOwner(deliver.Owner)
	if err != nil {
		return err
	}
	isNew, err := claim(s.AllocDir, deliver.Task, s.Task)
	if err != nil {
		return err
	}
	sibling := &Sibling{
		group:   g,
		deliver: deliver,
		home:    home{allocDir: s.AllocDir, task: deliver.Task},
		files: certdir.New(s.AllocDir, deliver.Task, certdir.Options{
			UID: owner.UID, GID: owner.GID, KeyPerms: s.Config.KeyPerms, PKCS12: s.Config.PKCS12,
		}),
	}
	sibling.startedFirst = isNew && sibling.home.builtByNomad()
	g.siblings = append(g.siblings, sibling)
	return sibling.home.prepare()
}

// Siblings returns one sibling for each deliver block.
func (g *Group) Siblings() []*Sibling { return g.siblings }

// Close ends delivery. A real task keeps its files, since it may outlive the
// supplier. The mount of a name that no task has taken is removed, because
// Nomad unmounts only for tasks that it knows.
func (g *Group) Close() {
	// A short job can end before Watch has learnt of a poststop sibling.
	var inJob []string
	if g.started.Load() && slices.ContainsFunc(g.siblings, (*Sibling).unclaimed) {
		ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
		defer cancel()
		if group, _ := g.agent.jobGroup(ctx); group != nil {
			for _, task := range group.Tasks {
				inJob = append(inJob, task.Name)
			}
		}
	}
	for _, sibling := range g.siblings {
		sibling.close(slices.Contains(inJob, sibling.Name()))
	}
}

func (g *Group) warn(format string, args ...any) {
	g.supplier.Event(fmt.Sprintf(format, args...))
}

package driver

import (
	"context"
	"errors"
	"fmt"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/record"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/rotate"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/sibling"
)

// openSiblings prepares the directories of the tasks that t delivers to, and
// refuses a task that another already delivers to.
func (d *Driver) openSiblings(t *task, nomadToken string, recovered bool) error {
	for _, deliver := range t.Config.Deliver {
		if d.tasks.in(record.SlotFor(d.config.StateDir, t.AllocID, deliver.Task)) != nil {
			return fmt.Errorf("deliver to task %q: it has a certificate of its own; remove the deliver block", deliver.Task)
		}
	}
	group, err := sibling.Open(sibling.Supplier{
		AllocDir: t.AllocDir, AllocID: t.AllocID, Namespace: t.Namespace, Task: t.Name,
		Config: t.Config, Nomad: d.config.Nomad.Endpoint, NomadToken: nomadToken, Event: t.event, Recovered: recovered,
	})
	if err != nil {
		return err
	}
	t.siblings = group
	return nil
}

func (t *task) siblingReaders() []rotate.Reader {
	if t.siblings == nil {
		return nil
	}
	var readers []rotate.Reader
	for _, s := range t.siblings.Siblings() {
		reader := rotate.Reader{Name: s.Name(), Publish: s.Publish, Splay: t.Config.SplayFor(s.Mode())}
		if s.Mode() != config.ChangeNoop {
			reader.Reload = func(ctx context.Context) error {
				err := s.Reload(ctx)
				if errors.Is(err, sibling.ErrPending) {
					return rotate.ErrNotNow
				}
				return err
			}
		}
		readers = append(readers, reader)
	}
	return readers
}

func (t *task) closeSiblings() {
	if t.siblings != nil {
		t.siblings.Close()
	}
}

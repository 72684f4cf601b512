package driver

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/deliver/sibling"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/rotate"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
)

func (d *Driver) supplier(t *task, rec *state.Record) sibling.Supplier {
	return sibling.Supplier{
		AllocDir: t.AllocDir, AllocID: t.AllocID, Namespace: t.Namespace, Task: t.Name,
		Config: t.Config, Nomad: d.config.Nomad.Endpoint, NomadToken: rec.NomadToken, Event: t.event,
	}
}

// openSiblings prepares the directories of the tasks that t delivers to, and
// refuses a task that another already delivers to.
func (d *Driver) openSiblings(ctx context.Context, t *task, rec *state.Record) error {
	for _, deliver := range t.Config.Deliver {
		if d.tasks.in(state.SlotFor(d.config.StateDir, t.AllocID, deliver.Task)) != nil {
			return jobError{fmt.Errorf("deliver to task %q: it has a certificate of its own; remove the deliver block", deliver.Task)}
		}
	}
	group, err := sibling.Open(d.supplier(t, rec))
	if err != nil {
		return err
	}
	t.siblings = group
	group.Check(ctx)
	for _, s := range group.Siblings() {
		if s.LackedFiles() {
			delete(rec.Notified, s.Name())
		}
	}
	return nil
}

func (t *task) siblingReaders() []rotate.Reader {
	var readers []rotate.Reader
	for _, s := range t.siblings.Siblings() {
		readers = append(readers, rotate.Reader{
			Name: s.Name(), Publish: s.Publish, MayBeRunning: s.MayBeRunning(),
			Reload: func(ctx context.Context) error { return reloadSibling(ctx, s) },
			Splay: func() time.Duration {
				if s.Mode() == config.ChangeNoop || s.LackedFiles() {
					return 0
				}
				return t.Config.SplayFor(s.Mode())
			},
		})
	}
	return readers
}

func reloadSibling(ctx context.Context, s *sibling.Sibling) error {
	switch err := s.Reload(ctx); {
	case errors.Is(err, sibling.ErrPending):
		return rotate.ErrNotNow
	case errors.Is(err, sibling.ErrNotNeeded):
		return rotate.ErrNotNeeded
	default:
		return err
	}
}

package meshprotocol

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	"github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/cli/meshprotocol/plan"
)

// errConflict means that a step was not carried out, because its entry is no
// longer what the plan saw.
var errConflict = errors.New("someone else changed the entry after it was read")

// rawEntry sends an entry's own JSON through consul/api, whose types would drop
// the fields that they do not know.
type rawEntry struct {
	api.ConfigEntry
	entry *plan.Entry
}

func (r rawEntry) MarshalJSON() ([]byte, error) { return r.entry.MarshalJSON() }

// indexFor reads a step's entry again, and returns its index if it is as the step
// expects. Consul's reply to a write has no new index for a later step to use,
// and before 1.11 a delete ignores its index altogether.
func (c *Consul) indexFor(ctx context.Context, step plan.Step) (uint64, error) {
	now, err := c.get(ctx, step.Entry())
	switch {
	case err != nil:
		return 0, err
	case !now.Equal(step.Before):
		return 0, errConflict
	case now == nil:
		return 0, nil
	case step.Before.Index != 0 && step.Before.Index != now.Index:
		return 0, errConflict
	}
	return now.Index, nil
}

// write carries out one step if its entry is still at index.
func (c *Consul) write(ctx context.Context, step plan.Step, index uint64) error {
	e := step.Entry()
	options := (&api.WriteOptions{Datacenter: c.primary}).WithContext(ctx)
	if step.After != nil {
		named := &api.ServiceConfigEntry{Kind: string(e.Kind), Name: e.Name}
		written, _, err := c.api.ConfigEntries().CAS(rawEntry{named, e}, index, options)
		if err != nil {
			return refusal(e, err)
		}
		if !written {
			return errConflict
		}
		return nil
	}

	// The reply says false before 1.11 even when the entry is gone.
	if _, _, err := c.api.ConfigEntries().DeleteCAS(string(e.Kind), e.Name, index, options); err != nil {
		return refusal(e, err)
	}
	now, err := c.get(ctx, e)
	if now != nil {
		return errConflict
	}
	return err
}

// get returns the stored form of e, or nil.
func (c *Consul) get(ctx context.Context, e *plan.Entry) (*plan.Entry, error) {
	var now *plan.Entry
	_, err := c.api.Raw().Query(fmt.Sprintf("/v1/config/%s/%s", e.Kind, e.Name), &now, c.reading(ctx))
	if err != nil && status(err) != http.StatusNotFound {
		return nil, refusal(e, err)
	}
	return now, nil
}

func refusal(e *plan.Entry, err error) error {
	if status(err) != http.StatusForbidden {
		return explain(err)
	}
	need := fmt.Sprintf("service:write on %q and service:read on each service that the entry names", e.Name)
	switch e.Kind {
	case plan.Ingress:
		need = "mesh:write or operator:write"
	case plan.Intentions:
		need = fmt.Sprintf("intentions:write on %q", e.Name)
	}
	return fmt.Errorf("%w, which for this step needs %s", explain(err), need)
}

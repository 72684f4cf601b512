package driver

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/record"
)

// registry holds the tasks that this plugin has started or recovered.
type registry struct {
	mu   sync.Mutex
	byID map[string]*task
	// busy has an entry, closed on release, for each slot that is being worked on.
	busy map[record.Slot]chan struct{}
	// dynamicUsers says which slot has each dynamic uid.
	dynamicUsers map[uint32]record.Slot
}

func newRegistry() *registry {
	return &registry{byID: map[string]*task{}, busy: map[record.Slot]chan struct{}{}, dynamicUsers: map[uint32]record.Slot{}}
}

func (r *registry) get(id string) (*task, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if t := r.byID[id]; t != nil {
		return t, nil
	}
	return nil, fmt.Errorf("%w: %s", ErrTaskNotFound, id)
}

// in returns the task that occupies a slot, or nil. There is at most one.
func (r *registry) in(slot record.Slot) *task {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, t := range r.byID {
		if t.slot == slot {
			return t
		}
	}
	return nil
}

func (r *registry) all() []*task {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Collect(maps.Values(r.byID))
}

func (r *registry) add(t *task) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.byID[t.id] = t
}

func (r *registry) remove(t *task) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.byID, t.id)
}

// lock makes starting, recovering and destroying one task take turns, without
// holding up any other task.
func (r *registry) lock(ctx context.Context, slot record.Slot) (unlock func(), err error) {
	for {
		r.mu.Lock()
		released, busy := r.busy[slot]
		if !busy {
			released = make(chan struct{})
			r.busy[slot] = released
		}
		r.mu.Unlock()
		if !busy {
			return func() {
				r.mu.Lock()
				defer r.mu.Unlock()
				delete(r.busy, slot)
				close(released)
			}, nil
		}
		select {
		case <-released:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// claimUser reports whether the slot may run as a dynamic uid. Nomad hands each
// out once, but a job can also spell one as its user.
func (r *registry) claimUser(uid uint32, slot record.Slot) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if holder, held := r.dynamicUsers[uid]; held && holder != slot {
		return false
	}
	r.dynamicUsers[uid] = slot
	return true
}

func (r *registry) releaseUser(uid uint32, slot record.Slot) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.dynamicUsers[uid] == slot {
		delete(r.dynamicUsers, uid)
	}
}

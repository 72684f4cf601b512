package driver

import (
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
)

// registry holds the tasks that this plugin has started or recovered.
type registry struct {
	mu     sync.Mutex
	byID   map[string]*task
	bySlot map[state.Slot]*task
	// dynamicUsers says which task has each dynamic uid.
	dynamicUsers map[uint32]*task
}

func newRegistry() *registry {
	return &registry{byID: map[string]*task{}, bySlot: map[state.Slot]*task{}, dynamicUsers: map[uint32]*task{}}
}

func (r *registry) get(id string) (*task, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if t := r.byID[id]; t != nil {
		return t, nil
	}
	return nil, fmt.Errorf("%w: %s", ErrTaskNotFound, id)
}

func (r *registry) all() []*task {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Collect(maps.Values(r.byID))
}

// claimUser takes t's dynamic user, if it has one, or returns the other task that
// has it. Nomad hands each out once, but a job can also spell one as its user.
func (r *registry) claimUser(t *task) (holder *task) {
	if !t.DynamicUser {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if holder := r.dynamicUsers[t.UID]; holder != nil && holder.slot != t.slot {
		return holder
	}
	r.dynamicUsers[t.UID] = t
	return nil
}

func (r *registry) releaseUser(t *task) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.dynamicUsers[t.UID] == t {
		delete(r.dynamicUsers, t.UID)
	}
}

// usersOf returns the dynamic users of an allocation's tasks, sorted, and with them
// those of unclaimed that no task has.
func (r *registry) usersOf(allocID string, unclaimed []uint32) (uids []uint32) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for uid, t := range r.dynamicUsers {
		if t.AllocID == allocID {
			uids = append(uids, uid)
		}
	}
	for _, uid := range unclaimed {
		if r.dynamicUsers[uid] == nil {
			uids = append(uids, uid)
		}
	}
	slices.Sort(uids)
	return uids
}

// in returns the task that occupies a slot, or nil.
func (r *registry) in(slot state.Slot) *task {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.bySlot[slot]
}

func (r *registry) add(t *task) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.byID[t.id], r.bySlot[t.slot] = t, t
}

func (r *registry) remove(t *task) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.byID, t.id)
	delete(r.bySlot, t.slot)
}

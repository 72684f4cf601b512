package driver

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
)

// registry holds the tasks that this plugin has started or recovered.
type registry struct {
	mu   sync.Mutex
	byID map[string]*task
	// unsavedEnds holds the tasks that were destroyed before their records could
	// say that they had stopped.
	unsavedEnds map[state.Slot]*task
	// busy has an entry, closed on release, for each slot that is being worked on.
	busy map[state.Slot]chan struct{}
	// dynamicUsers says which task has each dynamic uid.
	dynamicUsers map[uint32]*task
}

func newRegistry() *registry {
	return &registry{
		byID: map[string]*task{}, unsavedEnds: map[state.Slot]*task{},
		busy: map[state.Slot]chan struct{}{}, dynamicUsers: map[uint32]*task{},
	}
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
func (r *registry) in(slot state.Slot) *task {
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
	delete(r.unsavedEnds, t.slot)
}

func (r *registry) remove(t *task) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.byID, t.id)
	if t.unsaved.Load() && t.ended() {
		r.unsavedEnds[t.slot] = t
	}
}

// withUnsavedEnds is all, and the destroyed tasks whose records are behind.
func (r *registry) withUnsavedEnds() []*task {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.AppendSeq(slices.Collect(maps.Values(r.byID)), maps.Values(r.unsavedEnds))
}

// hasUnsavedEnd reports whether t is destroyed, and its record is behind.
func (r *registry) hasUnsavedEnd(t *task) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.unsavedEnds[t.slot] == t
}

func (r *registry) forgetEnd(slot state.Slot) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.unsavedEnds, slot)
}

// claimed reports whether a task occupies the slot, or is on its way in or out.
func (r *registry) claimed(slot state.Slot) bool {
	r.mu.Lock()
	_, busy := r.busy[slot]
	r.mu.Unlock()
	// In this order, since a start adds its task before it unlocks the slot.
	return busy || r.in(slot) != nil
}

// lock makes starting, recovering and destroying one task take turns, without
// holding up any other task.
func (r *registry) lock(ctx context.Context, slot state.Slot) (unlock func(), err error) {
	for {
		unlock, released := r.tryLock(slot)
		if unlock != nil {
			return unlock, nil
		}
		select {
		case <-released:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// tryLock returns unlock if the slot was free, and otherwise a channel that is
// closed when its holder is done.
func (r *registry) tryLock(slot state.Slot) (unlock func(), released <-chan struct{}) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if released, busy := r.busy[slot]; busy {
		return nil, released
	}
	done := make(chan struct{})
	r.busy[slot] = done
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(r.busy, slot)
		close(done)
	}, nil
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

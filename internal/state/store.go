package state

import (
	"context"
	"maps"
	"sync"
	"time"
)

// Store is the running plugin's view of state_dir: the records of its tasks, and
// a lock for each slot. It is safe for concurrent use.
type Store struct {
	dir string

	mu      sync.Mutex
	tracked map[Slot]*tracked
	// locked has a channel, closed on release, for each slot that is being worked on.
	locked map[Slot]chan struct{}
}

type tracked struct {
	*Record

	allocDir string
	// destroyed marks a task that is gone, but whose record does not say so yet.
	destroyed bool
	// intactAt is the file's modification time when Repair last read it.
	intactAt time.Time
}

// NewStore returns a store that tracks nothing. It does not touch dir.
func NewStore(dir string) *Store {
	return &Store{dir: dir, tracked: map[Slot]*tracked{}, locked: map[Slot]chan struct{}{}}
}

// Slot returns a task's slot.
func (s *Store) Slot(allocID, task string) Slot { return SlotFor(s.dir, allocID, task) }

// Lock makes the start, recovery and removal of one task take turns, without
// delaying any other task.
func (s *Store) Lock(ctx context.Context, slot Slot) (unlock func(), err error) {
	for {
		unlock, released := s.TryLock(slot)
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

// TryLock returns unlock if the slot was free, and otherwise a channel that is
// closed when its holder is done.
func (s *Store) TryLock(slot Slot) (unlock func(), released <-chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if released, locked := s.locked[slot]; locked {
		return nil, released
	}
	done := make(chan struct{})
	s.locked[slot] = done
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.locked, slot)
		close(done)
	}, nil
}

// Track includes a record in Statuses and Repair, in place of the slot's last one.
func (s *Store) Track(slot Slot, record *Record, allocDir string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.tracked[slot] = &tracked{Record: record, allocDir: allocDir}
}

// Untrack undoes Track, as soon as the record is saved.
func (s *Store) Untrack(slot Slot) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if t := s.tracked[slot]; t != nil && t.unsaved.Load() && t.Status().Stopped {
		t.destroyed = true
	} else {
		delete(s.tracked, slot)
	}
}

// Remove deletes a slot with all that is in it. The caller holds its lock.
func (s *Store) Remove(slot Slot) error {
	s.mu.Lock()
	delete(s.tracked, slot)
	s.mu.Unlock()
	return slot.Remove()
}

func (s *Store) snapshot() map[Slot]*tracked {
	s.mu.Lock()
	defer s.mu.Unlock()
	return maps.Clone(s.tracked)
}

// Statuses comes from memory, so it is right even when state_dir cannot be written.
func (s *Store) Statuses() (statuses []Status) {
	for _, t := range s.snapshot() {
		statuses = append(statuses, t.Status())
	}
	return statuses
}

// Unclaimed lists the tasks that are running by their records, but that are
// neither tracked nor being worked on.
func (s *Store) Unclaimed() (tasks []TaskID) {
	summaries, _ := List(s.dir) // the status command names the records that cannot be read
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, summary := range summaries {
		status := summary.Status
		slot := s.Slot(status.AllocID, status.Task)
		if t := s.tracked[slot]; !status.Stopped && s.locked[slot] == nil && (t == nil || t.destroyed) {
			tasks = append(tasks, status.ID())
		}
	}
	return tasks
}

// Repair saves each tracked record that is missing, damaged or behind, since it
// has the only copy of a task's tokens that outlives the plugin. Calls must not
// overlap.
func (s *Store) Repair() {
	for slot, t := range s.snapshot() {
		changedAt := slot.ChangedAt()
		if !t.unsaved.Load() && !changedAt.IsZero() && (changedAt.Equal(t.intactAt) || isReadable(slot)) {
			t.intactAt = changedAt
		} else if unlock, _ := s.TryLock(slot); unlock != nil {
			// Another start of the task may have taken the slot since the snapshot.
			if s.snapshot()[slot] == t {
				if t.SaveAgain(); t.destroyed {
					s.Untrack(slot)
				}
			}
			unlock()
		}
	}
}

func isReadable(slot Slot) bool {
	_, err := slot.Load()
	return err == nil
}

// AllocDir returns the directory whose removal ends a slot. It reports false for a
// slot that is being worked on, and for one where nothing says whose it is.
func (s *Store) AllocDir(slot Slot) (allocDir string, known bool) {
	unlock, _ := s.TryLock(slot)
	if unlock == nil {
		return "", false
	}
	defer unlock()
	s.mu.Lock()
	t := s.tracked[slot]
	s.mu.Unlock()
	if t != nil {
		return t.allocDir, true
	}
	allocDir, err := slot.AllocDir()
	return allocDir, err == nil
}

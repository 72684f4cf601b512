package watch

import (
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// Task is what a watcher needs to know of a task.
type Task struct {
	AllocID, Service string
	// Version is the newest snapshot that the task's proxy serves.
	Version int
	// Listeners are the job's, checked. If it is empty, the registration's are used.
	Listeners mesh.Listeners
	// Check applies the node's policy to a registration's listeners.
	Check func(mesh.Listeners) (mesh.Listeners, error)
	// DefaultIntention is the node's setting, if it has one.
	DefaultIntention mesh.Action
	// Credential returns the token to read with.
	Credential func() (issuer.Credential, error)
}

// Watcher builds one task's snapshots. Build and Close must not overlap.
type Watcher struct {
	hub     *Hub
	task    Task
	changed wait.Signal

	// These are guarded by the hub's mu. Only Build writes token, and so may read it without.
	token string
	// asked holds the watcher's queries, and whether the present build has asked for each.
	asked map[*query]bool
}

// Watch returns a watcher, which asks for nothing until its first Build.
func (h *Hub) Watch(task Task) *Watcher {
	return &Watcher{hub: h, task: task, changed: wait.NewSignal(), asked: map[*query]bool{}}
}

// Changed receives when Build may give another result.
func (w *Watcher) Changed() <-chan struct{} { return w.changed }

// Recheck asks Consul again what the task's token may do.
func (w *Watcher) Recheck() {
	w.hub.mu.Lock()
	defer w.hub.mu.Unlock()
	for q := range w.asked {
		if q.audience == w.token {
			q.wake.Notify()
		}
	}
}

func (w *Watcher) currentToken() string {
	w.hub.mu.Lock()
	defer w.hub.mu.Unlock()
	return w.token
}

// Close leaves every query. Those that others need go on with another task's token.
func (w *Watcher) Close() { w.release() }

// release leaves the queries that have not been asked for since the last call.
func (w *Watcher) release() {
	w.hub.mu.Lock()
	defer w.hub.mu.Unlock()
	for q, asked := range w.asked {
		if w.asked[q] = false; !asked {
			delete(w.asked, q)
			w.hub.leave(q, w)
		}
	}
}

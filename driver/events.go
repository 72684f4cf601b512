package driver

import (
	"context"
	"sync"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/printable"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const (
	// eventBacklog is how many events are kept while Nomad is not listening.
	eventBacklog = 1024
	// keptByNomad is how many of a task's events Nomad shows.
	keptByNomad = 10
)

// Events delivers task events, those from before the call included, until ctx ends.
func (d *Driver) Events(ctx context.Context) <-chan Event {
	out := make(chan Event)
	go func() {
		defer close(out)
		for {
			select {
			case <-ctx.Done():
				return
			case event := <-d.events:
				if !wait.Send(ctx, out, event) {
					d.enqueue(event) // for the stream that Nomad opens next
					return
				}
			}
		}
	}()
	return out
}

func (d *Driver) emit(t *task, message string) {
	event := Event{TaskID: t.id, AllocID: t.AllocID, TaskName: t.Name, Time: time.Now(), Message: printable.Line(message)}
	b := &t.events
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.buffering {
		b.held = append(b.held[max(len(b.held)-keptByNomad+1, 0):], event)
		return
	}
	d.enqueue(event)
}

// eventBuffer holds a task's events while Nomad would drop them, as a client that
// is starting does until it has restored the allocation. That is from a recovery,
// or the loss of the client, until Nomad waits for the task.
type eventBuffer struct {
	mu        sync.Mutex
	waiters   int
	buffering bool
	held      []Event
}

// beginWait notes that Nomad is waiting for t, until endWait is called.
func (d *Driver) beginWait(t *task) (endWait func()) {
	b := &t.events
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, event := range b.held {
		d.enqueue(event)
	}
	b.waiters++
	b.buffering, b.held = false, nil
	return func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.waiters--
		b.buffering = b.waiters == 0 && !t.ended()
	}
}

// enqueue never blocks: past the backlog, the oldest event goes.
func (d *Driver) enqueue(event Event) {
	for {
		select {
		case d.events <- event:
			return
		default:
		}
		select {
		case <-d.events:
		default:
		}
	}
}

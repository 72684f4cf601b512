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
	a := &t.audience
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.away {
		a.held = append(a.held[max(len(a.held)-keptByNomad+1, 0):], event)
		return
	}
	d.enqueue(event)
}

// audience is whether Nomad would show a task's events. A client that is
// starting drops those of an allocation that it has not yet taken up, so they
// are held from a recovery, or the loss of the client, until it waits for the task.
type audience struct {
	mu      sync.Mutex
	waiters int
	away    bool
	held    []Event
}

// attend notes that Nomad is waiting for t, until leave is called.
func (d *Driver) attend(t *task) (leave func()) {
	a := &t.audience
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, event := range a.held {
		d.enqueue(event)
	}
	a.waiters++
	a.away, a.held = false, nil
	return func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		a.waiters--
		a.away = a.waiters == 0 && !t.ended()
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

package driver

import (
	"context"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/pace"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/printable"
)

// eventBacklog is how many events are kept while Nomad is not listening.
const eventBacklog = 1024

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
				if !pace.Send(ctx, out, event) {
					d.enqueue(event) // for the stream that Nomad opens next
					return
				}
			}
		}
	}()
	return out
}

func (d *Driver) emit(t *task, message string) {
	d.enqueue(Event{TaskID: t.id, AllocID: t.AllocID, TaskName: t.Name, Time: time.Now(), Message: printable.Line(message)})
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

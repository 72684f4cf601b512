package driver

import (
	"context"
	"strconv"
	"strings"
	"testing"

	"github.com/hashicorp/go-hclog"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestEventsWaitForNomadAndTheOldestGiveWay(t *testing.T) {
	d := New(hclog.NewNullLogger())
	for i := range eventBacklog + 1 {
		d.emit(&task{}, strconv.Itoa(i)+"\x1b[2J\n")
	}
	if got := (<-d.Events(t.Context())).Message; !strings.HasPrefix(got, "1") || strings.ContainsAny(got, "\x1b\n") {
		t.Errorf("first event %q, want the second one sent, as plain text", got)
	}
}

func TestEventsAreHeldWhileNomadDoesNotWaitForTheTask(t *testing.T) {
	t.Parallel()
	n := newClient(t, nil)
	spec, other := n.spec(nil), n.spec(nil)
	handle := n.start(spec)
	n.launch(nil)
	testkit.Must(t, n.Recover(handle))
	n.start(other)
	emit := func(spec TaskSpec, message string) {
		task, err := n.tasks.get(spec.ID)
		testkit.Must(t, err)
		task.event(message)
	}
	lostClient, cancel := context.WithCancel(t.Context())
	cancel()

	for i, message := range []string{"after recovery", "after the client died"} {
		emit(spec, message)
		emit(other, message) // events keep their order, so this one marks the time
		n.waitEvent(other, message)
		if got := n.messages(spec); len(got) != i {
			t.Fatalf("events %q were sent while Nomad would drop them", got)
		}
		_, _ = n.Wait(lostClient, spec.ID)
		n.waitEvent(spec, message)
	}
}

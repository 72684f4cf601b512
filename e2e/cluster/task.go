package cluster

import (
	"crypto/tls"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// Task is one task in one allocation.
type Task struct {
	Name     string
	AllocID  string
	AllocDir string
	Client   *NomadAgent

	job *Job
}

// Alloc reads the allocation from the servers.
func (k *Task) Alloc(t TB) *nomad.Allocation {
	t.Helper()
	alloc, _, err := k.job.cluster.Nomad.Allocations().Info(k.AllocID, k.job.queryOptions())
	testkit.Must(t, err)
	return alloc
}

// State reads the task's state, restart count and last ten events.
func (k *Task) State(t TB) *nomad.TaskState {
	t.Helper()
	state := k.Alloc(t).TaskStates[k.Name]
	if state == nil {
		t.Fatalf("allocation %s has no task %s", k.AllocID, k.Name)
	}
	return state
}

// WaitState waits until done accepts the task's state. It fails at once if the
// task ends first.
func (k *Task) WaitState(t TB, what string, done func(*nomad.TaskState) bool) (state *nomad.TaskState) {
	t.Helper()
	Eventually(t, "task "+k.Name+" "+what, func() error {
		if state = k.State(t); done(state) {
			return nil
		}
		err := fmt.Errorf("it is %s, after:\n%s", state.State, describeEvents(state.Events))
		if state.State == "dead" {
			return GiveUp(err)
		}
		return err
	})
	return state
}

// WaitRunning waits until the task runs.
func (k *Task) WaitRunning(t TB) *nomad.TaskState {
	t.Helper()
	return k.WaitState(t, "to run", func(s *nomad.TaskState) bool { return s.State == "running" })
}

// WaitDead waits until the task has ended for good, well or badly.
func (k *Task) WaitDead(t TB) *nomad.TaskState {
	t.Helper()
	return k.WaitState(t, "to end", func(s *nomad.TaskState) bool { return s.State == "dead" })
}

// WaitEvent waits for an event whose "Type: message" holds text, and returns the latest.
func (k *Task) WaitEvent(t TB, text string) *nomad.TaskEvent {
	t.Helper()
	var found []*nomad.TaskEvent
	k.WaitState(t, fmt.Sprintf("to have an event with %q", text), func(s *nomad.TaskState) bool {
		found = eventsWith(s.Events, text)
		return len(found) > 0
	})
	return found[len(found)-1]
}

// Events returns the events whose "Type: message" holds text, oldest first.
func (k *Task) Events(t TB, text string) []*nomad.TaskEvent {
	t.Helper()
	return eventsWith(k.State(t).Events, text)
}

func eventsWith(events []*nomad.TaskEvent, text string) (found []*nomad.TaskEvent) {
	for _, event := range events {
		if strings.Contains(event.Type+": "+event.DisplayMessage, text) {
			found = append(found, event)
		}
	}
	return found
}

func describeEvents(events []*nomad.TaskEvent) string {
	lines := make([]string, len(events))
	for i, event := range events {
		lines[i] = fmt.Sprintf("  %s %s: %s", time.Unix(0, event.Time).Format("15:04:05.000"), event.Type, event.DisplayMessage)
	}
	return strings.Join(lines, "\n")
}

// Stdout returns what Nomad has collected of the task's standard output.
func (k *Task) Stdout() string { return k.log("stdout") }

// Stderr returns what Nomad has collected of the task's standard error.
func (k *Task) Stderr() string { return k.log("stderr") }

func (k *Task) log(stream string) string {
	var all strings.Builder
	for i := 0; ; i++ {
		part, err := os.ReadFile(fmt.Sprintf("%s/alloc/logs/%s.%s.%d", k.AllocDir, k.Name, stream, i))
		if err != nil {
			return all.String()
		}
		all.Write(part)
	}
}

// WaitLog waits until text has appeared count times in the task's output, on
// either stream.
func (k *Task) WaitLog(t TB, text string, count int) {
	t.Helper()
	Eventually(t, fmt.Sprintf("task %s to log %q %d times", k.Name, text, count), func() error {
		if n := strings.Count(k.Stdout()+k.Stderr(), text); n < count {
			return fmt.Errorf("it has done so %d times", n)
		}
		return nil
	})
}

// Path returns the host's path for a name in the task's directory, such as
// "secrets/tls/cert.pem".
func (k *Task) Path(name string) string { return filepath.Join(k.AllocDir, k.Name, name) }

// ReadFile waits until a file in the task's directory has content, and returns it.
func (k *Task) ReadFile(t TB, name string) string {
	t.Helper()
	var content []byte
	Eventually(t, "task "+k.Name+" to have "+name, func() (err error) {
		if content, err = os.ReadFile(k.Path(name)); err == nil && len(content) == 0 {
			return errors.New("it is empty")
		}
		return err
	})
	return string(content)
}

// Certificate returns the key and chain in the task's secrets/tls.
func (k *Task) Certificate(t TB) tls.Certificate {
	t.Helper()
	combined := []byte(k.ReadFile(t, "secrets/tls/combined.pem"))
	pair, err := tls.X509KeyPair(combined, combined)
	testkit.Must(t, err)
	return pair
}

// WaitNewCertificate waits until the task's files hold another leaf than old.
func (k *Task) WaitNewCertificate(t TB, old tls.Certificate) (current tls.Certificate) {
	t.Helper()
	Within(t, 2*defaultTimeout, "task "+k.Name+" to get a new certificate", func() error {
		if current = k.Certificate(t); current.Leaf.Equal(old.Leaf) {
			return fmt.Errorf("it still has serial %x", old.Leaf.SerialNumber)
		}
		return nil
	})
	return current
}

// Addr returns the host and port of a port label in the task's group.
func (k *Task) Addr(t TB, label string) string {
	t.Helper()
	for _, port := range k.Alloc(t).AllocatedResources.Shared.Ports {
		if port.Label == label {
			return hostPort(port.HostIP, port.Value)
		}
	}
	t.Fatalf("allocation %s has no port %q", k.AllocID, label)
	return ""
}

// Collect asks Nomad to garbage-collect the task's allocation, which has ended.
func (k *Task) Collect(t TB) {
	t.Helper()
	// The API's own call for this fails on the empty reply.
	reply, err := k.job.cluster.Nomad.Raw().Response("/v1/client/allocation/"+k.AllocID+"/gc", nil)
	testkit.Must(t, err)
	testkit.Must(t, reply.Close())
}

// Restart asks Nomad to restart the task, and waits until it has started again.
func (k *Task) Restart(t TB) {
	t.Helper()
	before := k.State(t).StartedAt
	testkit.Must(t, k.job.cluster.Nomad.Allocations().Restart(&nomad.Allocation{ID: k.AllocID}, k.Name, k.job.queryOptions()))
	k.WaitState(t, "to start again", func(s *nomad.TaskState) bool {
		return s.State == "running" && s.StartedAt.After(before)
	})
}

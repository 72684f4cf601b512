package plan

import (
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/cli/meshprotocol/protocoltest"
)

// The model is its own judge here, which shows that an order is always found,
// there and back. That Consul accepts the order is shown in e2e/protocol.
func TestEverySwitchHasAWayThereAndBackFromEachStep(t *testing.T) {
	detaching := 0
	for seed := range uint64(300) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			graph := protocoltest.RandomGraph(seed)
			start := soundMesh(t, graph)
			request, p := completeSwitch(t, start, graph)
			defer func() {
				if t.Failed() {
					t.Logf("entries: %s\n%s", protocoltest.JSON(start.ofKind(Kinds()...)), p.Text())
				}
			}()
			if slices.ContainsFunc(p.Steps, func(s Step) bool { return s.Temporary }) {
				detaching++
			}

			end := after(t, start, p.Steps)
			for _, service := range request.Services {
				if !end.settled(service, request.Protocol) {
					t.Errorf("%q ends as %s", service, end.effective(service))
				}
			}
			if again, err := Set(end, request); err != nil || len(again.Steps) > 0 {
				t.Errorf("a second run gives %v, %v; want no steps", again.Steps, err)
			}
			for done := range len(p.Steps) + 1 {
				checkWaysBack(t, start, p.Steps, done)
			}
		})
	}
	if detaching < 75 {
		t.Errorf("only %d graphs had a deadlock to break", detaching)
	}
}

func checkWaysBack(t *testing.T, start Mesh, steps []Step, done int) {
	t.Helper()
	middle := after(t, start, steps[:done])
	if err := unsound(middle); err != nil && unsound(start) == nil {
		t.Errorf("after step %d: %v", done, err)
	}
	restore, err := Restore(middle, Originals(steps))
	if err != nil || len(restore.Losses) > 0 {
		t.Fatalf("restore after step %d: %v %v", done, err, restore.Losses)
	}
	for name, back := range map[string][]Step{"restore": restore.Steps, "rollback": Rollback(middle, steps[:done])} {
		if diff := differences(start, after(t, middle, back)); diff != "" {
			t.Errorf("%s after step %d (-want +got):\n%s", name, done, diff)
		}
	}
}

// completeSwitch adds what a refusal asks for, and demands that this is enough.
func completeSwitch(t *testing.T, m Mesh, graph protocoltest.Graph) (Switch, Plan) {
	t.Helper()
	request := Switch{Services: graph.Switched, Protocol: Protocol(graph.Protocol)}
	p, err := Set(m, request)
	if incomplete, ok := errors.AsType[*IncompleteError](err); ok {
		request.Services = append(request.Services, incomplete.Services...)
		if incomplete.NeedsIntentions {
			request.Intentions = Deny
		}
		p, err = Set(m, request)
	}
	if err != nil {
		t.Fatalf("%+v: %v\nentries: %s", request, err, protocoltest.JSON(m.ofKind(Kinds()...)))
	}
	return request, p
}

func soundMesh(t *testing.T, graph protocoltest.Graph) Mesh {
	t.Helper()
	m := Mesh{}
	for _, text := range graph.Entries {
		e := parse(t, text)
		next := m.clone()
		next[e.Key()] = e
		if unsound(next) == nil {
			m = next
		}
	}
	return m
}

func unsound(m Mesh) error {
	r := newSimulation(nil, nil, referrersIn(m))
	r.now = m
	for key, e := range m {
		if err := r.checkService(key.Name); err != nil {
			return err
		}
		if err := r.checkGateway(e); err != nil {
			return err
		}
	}
	return nil
}

package protocol

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/cli/meshprotocol"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/cli/meshprotocol/plan"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/cli/meshprotocol/protocoltest"
)

func TestFaultAtEachStepLosesNothing(t *testing.T) { losesNothing(t, 0, 2) }

func losesNothing(t *testing.T, seed uint64, graphs int) {
	for ; graphs > 0 && !t.Failed(); seed++ {
		g := loadGraph(t, seed)
		steps := g.plan(t)
		if !hasDeadlock(steps) {
			continue
		}
		graphs--
		for i := range steps.Steps {
			for name, fault := range map[string]func(*testing.T, []plan.Step, int){
				"kill": g.killed, "refusal": g.refused, "lost reply": g.replyLost, "other writer": g.raced,
			} {
				if !t.Run(fmt.Sprintf("%d/%s at step %d", seed, name, i+1), func(t *testing.T) { fault(t, g.plan(t).Steps, i) }) {
					t.Fatalf("the plan was:\n%s", steps.Text())
				}
			}
		}
	}
}

func (g *graph) killed(t *testing.T, steps []plan.Step, i int) {
	if err := g.apply(t, steps[:i+1]); err != nil {
		t.Fatal(err)
	}
	g.restore(t, steps)
}

// failAt runs the steps with a fault in the place of one write.
func (g *graph) failAt(t *testing.T, steps []plan.Step, i int, fault protocoltest.Interceptor) *meshprotocol.ApplyError {
	t.Helper()
	var writes atomic.Int64
	g.Intercept(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if protocoltest.IsWrite(r) && writes.Add(1) == int64(i+1) {
			fault(w, r, next)
			return
		}
		next.ServeHTTP(w, r)
	})
	defer g.Intercept(nil)
	failure, ok := errors.AsType[*meshprotocol.ApplyError](g.apply(t, steps))
	if !ok {
		t.Fatal("the fault went unnoticed")
	}
	return failure
}

func (g *graph) wantRolledBack(t *testing.T, failure *meshprotocol.ApplyError) {
	t.Helper()
	if failure.Unfinished != nil {
		t.Error(failure)
	}
	g.wantContent(t, "after the rollback", g.start)
}

func (g *graph) refused(t *testing.T, steps []plan.Step, i int) {
	g.wantRolledBack(t, g.failAt(t, steps, i, func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
		http.Error(w, "No cluster leader", http.StatusInternalServerError)
	}))
}

func (g *graph) replyLost(t *testing.T, steps []plan.Step, i int) {
	g.wantRolledBack(t, g.failAt(t, steps, i, func(_ http.ResponseWriter, r *http.Request, next http.Handler) {
		next.ServeHTTP(httptest.NewRecorder(), r)
		panic(http.ErrAbortHandler)
	}))
}

// raced lets another writer change a step's entry between our read and our
// write. For a delete it comes just before the read: until Consul 1.11 nothing
// guards the time after it.
func (g *graph) raced(t *testing.T, steps []plan.Step, i int) {
	step := steps[i]
	key := fmt.Sprintf("%s/%s", step.Entry().Kind, step.Entry().Name)
	var theirs atomic.Value
	race := func() {
		if err := g.tryPut(marked(step)); err != nil {
			t.Errorf("the other writer: %v", err)
		}
		theirs.Store(g.entries(t).content()[key])
	}
	var failure *meshprotocol.ApplyError
	if step.After == nil {
		applier := meshprotocol.Applier{Consul: g.consul, Progress: func(line string) { t.Log(line) }, Check: func(_ context.Context, s plan.Step) error {
			if s == step {
				race()
			}
			return nil
		}}
		if !errors.As(applier.Apply(t.Context(), steps), &failure) {
			t.Fatal("the other writer went unnoticed")
		}
	} else {
		failure = g.failAt(t, steps, i, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
			race()
			next.ServeHTTP(w, r)
		})
	}

	want, got := g.start.content(), g.entries(t).content()
	if got[key] != theirs.Load() {
		t.Errorf("the other writer's %s became %s", theirs.Load(), got[key])
	}
	delete(want, key)
	delete(got, key)
	if failure.Unfinished == nil && !maps.Equal(want, got) {
		t.Errorf("the rollback claims to be whole, and left %v of %v", got, want)
	}
	g.restore(t, steps)
}

// marked returns the entry that a step finds, or else creates, with a harmless change.
func marked(step plan.Step) string {
	e := step.Before
	if e == nil {
		e = step.After
	}
	var fields map[string]json.RawMessage
	if err := json.Unmarshal([]byte(protocoltest.JSON(e)), &fields); err != nil {
		panic(err)
	}
	switch e.Kind {
	case plan.ServiceDefaults:
		fields["MeshGateway"] = json.RawMessage(`{"Mode":"remote"}`)
	case plan.Resolver:
		fields["ConnectTimeout"] = json.RawMessage(`"99s"`)
	case plan.Router:
		fields["Routes"] = json.RawMessage(`[{"Match":{"HTTP":{"PathPrefix":"/theirs"}}}]`)
	case plan.Splitter:
		var splits []map[string]json.RawMessage
		if err := json.Unmarshal(fields["Splits"], &splits); err != nil {
			panic(err)
		}
		splits[0]["Weight"], splits[1]["Weight"] = json.RawMessage("1"), json.RawMessage("99")
		fields["Splits"] = json.RawMessage(protocoltest.JSON(splits))
	default:
		fields["Meta"] = json.RawMessage(`{"owner":"them"}`)
	}
	return protocoltest.JSON(fields)
}

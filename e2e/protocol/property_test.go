package protocol

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/cli/meshprotocol"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/cli/meshprotocol/plan"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/cli/meshprotocol/protocoltest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/endpoint"
)

func TestConsulAcceptsEveryPlannedStep(t *testing.T) { acceptsEveryStep(t, 0, 30) }

func acceptsEveryStep(t *testing.T, firstSeed, graphs uint64) {
	deadlocks := uint64(0)
	for seed := firstSeed; seed < firstSeed+graphs; seed++ {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			g := loadGraph(t, seed)
			p := g.plan(t)
			if hasDeadlock(p) {
				deadlocks++
			}
			if err := g.apply(t, p.Steps); err != nil {
				t.Fatal(err)
			}
			g.wantProtocol(t, g.Protocol, g.request.Services...)
			g.wantUnrelatedUntouched(t)
			if again := g.plan(t); len(again.Steps) > 0 {
				t.Errorf("a second run would do this:\n%s", again.Text())
			}
			g.restore(t, p.Steps)
		})
	}
	t.Logf("%d of %d graphs had a deadlock to break", deadlocks, graphs)
	if deadlocks < graphs/5 {
		t.Error("that is too few to show anything")
	}
}

func hasDeadlock(p plan.Plan) bool {
	return slices.ContainsFunc(p.Steps, func(s plan.Step) bool { return s.Temporary })
}

// A graph is a random graph as Consul accepted it.
type graph struct {
	*front
	protocoltest.Graph
	consul  *meshprotocol.Consul
	request plan.Switch
	start   entries
}

func loadGraph(t *testing.T, seed uint64) *graph {
	t.Helper()
	g := &graph{front: emptyMesh(t), Graph: protocoltest.RandomGraph(seed)}
	g.request = plan.Switch{Services: g.Switched, Protocol: plan.Protocol(g.Protocol), Intentions: plan.Deny}
	for _, entry := range g.Entries {
		g.offer(t, entry)
	}
	g.start = g.entries(t)
	var err error
	if g.consul, err = meshprotocol.Connect(t.Context(), endpoint.Endpoint{Address: g.server.URL}); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("seed %d: %+v on\n%s", seed, g.request, strings.Join(slices.Sorted(maps.Values(g.start.content())), "\n"))
		}
	})
	return g
}

// offer keeps an entry if Consul takes it and can still compile every chain.
// Consul itself checks only the chains one link away.
func (g *graph) offer(t *testing.T, entry string) {
	t.Helper()
	var id struct{ Kind, Name string }
	if err := json.Unmarshal([]byte(entry), &id); err != nil {
		t.Fatal(err)
	}
	var before json.RawMessage
	_, _ = g.api.Raw().Query("/v1/config/"+id.Kind+"/"+id.Name, &before, nil)
	if g.tryPut(entry) != nil || strings.HasSuffix(id.Kind, "defaults") || !slices.ContainsFunc(g.Services, func(service string) bool {
		_, err := g.standIn.protocolOf(service)
		return err != nil
	}) {
		return
	}
	if before != nil {
		g.put(t, string(before))
	} else if err := g.remove(id.Kind + "/" + id.Name); err != nil {
		t.Fatal(err)
	}
}

func (g *graph) mesh(t *testing.T) plan.Mesh {
	t.Helper()
	snapshot, err := g.consul.Read(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	return snapshot.Mesh
}

// plan adds the services that a refusal names, as an operator would.
func (g *graph) plan(t *testing.T) plan.Plan {
	t.Helper()
	mesh := g.mesh(t)
	p, err := plan.Set(mesh, g.request)
	if incomplete, ok := errors.AsType[*plan.IncompleteError](err); ok {
		g.request.Services = slices.Concat(g.request.Services, incomplete.Services)
		p, err = plan.Set(mesh, g.request)
	}
	// Consul overlooks a missing subset while no chain leads there, and would
	// refuse any write that makes one.
	if err != nil && strings.Contains(err.Error(), "does not define") {
		t.Logf("refused: %v", err)
		g.request.Services = nil
	} else if err != nil {
		t.Fatal(err)
	}
	return p
}

func (g *graph) apply(t *testing.T, steps []plan.Step) error {
	applier := meshprotocol.Applier{Consul: g.consul, Progress: func(line string) { t.Log(line) }, RollbackTimeout: cluster.Scale(10 * time.Second)}
	return applier.Apply(t.Context(), steps)
}

// restore goes through a backup file, and demands the entries of the start.
func (g *graph) restore(t *testing.T, steps []plan.Step) {
	t.Helper()
	if len(steps) > 0 {
		path, err := meshprotocol.Backup{Entries: plan.Originals(steps)}.Save(t.TempDir() + "/backup.json")
		if err != nil {
			t.Fatal(err)
		}
		backup, err := meshprotocol.LoadBackup(path)
		if err != nil {
			t.Fatal(err)
		}
		p, err := plan.Restore(g.mesh(t), backup.Entries)
		if err == nil {
			err = g.apply(t, p.Steps)
		}
		if err != nil {
			t.Fatalf("restore: %v", err)
		}
	}
	g.wantContent(t, "after the restore", g.start)
}

// wantUnrelatedUntouched takes an entry to be related if its JSON names a switched service.
func (g *graph) wantUnrelatedUntouched(t *testing.T) {
	t.Helper()
	now := g.entries(t)
	for _, side := range []entries{g.start, now} {
		for key, fields := range side {
			related := slices.ContainsFunc(g.request.Services, func(service string) bool {
				return strings.Contains(protocoltest.JSON(g.start[key])+protocoltest.JSON(fields), `"`+service+`"`)
			})
			if !related && protocoltest.JSON(g.start[key]) != protocoltest.JSON(now[key]) {
				t.Errorf("%s was written, and names none of %v", key, g.request.Services)
			}
		}
	}
}

package feed

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/endpoint"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/meshtest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/watch"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func storedIn(t *testing.T, version int) (text string, status mesh.Status) {
	data, err := os.ReadFile(fmt.Sprintf("testdata/proxy-v%d.json", version))
	testkit.Must(t, errors.Join(err, json.Unmarshal(data, &status)))
	return strings.TrimSpace(string(data)), status
}

func TestSnapshotOfEachVersionOpensWhole(t *testing.T) {
	for version := 1; version <= mesh.Version; version++ {
		want, status := storedIn(t, version)
		if got, err := json.Marshal(status); err != nil || string(got) != want {
			t.Errorf("got %s and %v, want %s", got, err, want)
		}
	}
}

// withoutConsul returns a task that has its bundle, on a node whose agent is down.
func withoutConsul(t *testing.T) (*watch.Hub, Task) {
	bundle := meshtest.NewCA(t, "td.consul").Bundle(t, "web")
	hub := watch.NewHub(config.Consul{Endpoint: endpoint.Endpoint{Address: "unix://" + t.TempDir() + "/none"}}, func(string, error) {})
	t.Cleanup(hub.Close)
	return hub, Task{
		Name: "proxy", Slot: state.SlotFor(t.TempDir()+"/state", "a1", "proxy"), Logger: hclog.NewNullLogger(),
		Record: state.NewRecord(state.Contents{Current: bundle}, hclog.NewNullLogger()), Event: func(string) {}, DynamicUsers: func() []uint32 { return nil },
		Task: watch.Task{
			AllocID: "a1", Service: "web", Version: mesh.Version, Check: func(l mesh.Listeners) (mesh.Listeners, error) { return l, nil },
			Credential: func() (issuer.Credential, error) { return issuer.Credential{Token: "token"}, nil },
		},
	}
}

func TestStartWithoutConsulNeedsAStoredSnapshotThatPassesThePresentPolicy(t *testing.T) {
	hub, task := withoutConsul(t)
	if _, err := New(hub, task).First(t.Context(), 300*time.Millisecond); err == nil || errfix.IsJobError(err) || !strings.Contains(err.Error(), "start the Consul agent") {
		t.Errorf("with nothing stored, got %v", err)
	}

	_, stored := storedIn(t, 1)
	testkit.Must(t, task.Slot.SaveProxy(stored, ""))
	task.DefaultIntention = mesh.Deny
	first, err := New(hub, task).First(t.Context(), time.Minute)
	testkit.Must(t, err)
	defer first.Snapshot.Close()
	var served mesh.Snapshot
	testkit.Must(t, json.NewDecoder(io.NewSectionReader(first.Snapshot, 0, 1<<20)).Decode(&served))
	if len(first.Listeners) != 3 || served.Intentions.Default != mesh.Deny || len(served.Routes) != 1 || served.Credentials.Key == "" || served.DynamicUsers != nil {
		t.Errorf("the proxy would serve %+v on %v", served, first.Listeners)
	}
	if saved, err := task.Slot.LoadProxy(); err != nil || saved.Snapshot.Credentials != (mesh.Credentials{}) {
		t.Errorf("the stored snapshot has credentials, or %v", err)
	}

	task.Check = func(mesh.Listeners) (mesh.Listeners, error) { return mesh.Listeners{}, errors.New("no low ports") }
	if _, err := New(hub, task).First(t.Context(), time.Minute); !errfix.IsJobError(err) || !strings.Contains(err.Error(), "no low ports") {
		t.Errorf("under a stricter policy, got %v", err)
	}
}

// talkative is a proxy that has been taken over.
type talkative struct{ configured int }

func (p *talkative) ConfigureProxy(context.Context, shim.ProxyConfig, any) error {
	p.configured++
	return nil
}

func (*talkative) ProxyReport(_ context.Context, report any) error {
	return json.Unmarshal([]byte(`{"upstreams": {"made-up": {"ok": 1}, "query:db@dc2": {"ok": 2}}}`), report)
}

func TestRecoveredProxyKeepsItsOwnSnapshotIfOursIsLost(t *testing.T) {
	hub, task := withoutConsul(t)
	f, proxy := New(hub, task), &talkative{}
	if f.Attach(proxy); f.Update(t.Context()) || proxy.configured > 0 {
		t.Error("the proxy was given a snapshot without rules")
	}
}

func TestProxyCannotInventLabels(t *testing.T) {
	hub, task := withoutConsul(t)
	_, stored := storedIn(t, 1)
	testkit.Must(t, task.Slot.SaveProxy(stored, ""))
	f := New(hub, task)
	f.Attach(&talkative{})
	if got := f.Status(t.Context()).Report.Upstreams; len(got) != 1 || got["query:db@dc2"].OK != 2 {
		t.Errorf("got %v", got)
	}
}

func TestOutageIsReportedOnceAndOnlyIfItLasts(t *testing.T) {
	hub, task := withoutConsul(t)
	var events []string
	task.Event = func(message string) { events = append(events, message) }
	f := New(hub, task)
	synctest.Test(t, func(t *testing.T) {
		for _, step := range []struct {
			outage  string
			failing bool
			events  int
		}{{"refused", false, 0}, {"", false, 0}, {"refused", false, 0}, {"no leader", true, 1}, {"refused", true, 1}, {"", false, 2}} {
			var result watch.Result
			if step.outage != "" {
				result.Outage = errors.New(step.outage)
			}
			if f.report(result, nil); task.Record.Status().Failing != step.failing || len(events) != step.events {
				t.Fatalf("at %+v, failing is %t after the events %q", step, task.Record.Status().Failing, events)
			}
			time.Sleep(outageGracePeriod)
		}
	})
}

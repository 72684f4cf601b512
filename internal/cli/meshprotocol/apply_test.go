package meshprotocol

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/cli/meshprotocol/plan"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/cli/meshprotocol/protocoltest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/endpoint"
)

const (
	allHTTP  = `{"Kind":"proxy-defaults","Name":"global","Config":{"protocol":"http"}}`
	router   = `{"Kind":"service-router","Name":"a","Routes":[{"Destination":{"Service":"b"}}],"Future":{"Big":18446744073709551615}}`
	resolver = `{"Kind":"service-resolver","Name":"a","Failover":{"*":{"Service":"b"}}}`
)

type fixture struct {
	*protocoltest.Agents
	consul *Consul
}

func start(t testing.TB, entries ...string) fixture {
	t.Helper()
	f := fixture{Agents: protocoltest.StartAgents(t)}
	f.Put(entries...)
	f.consul = f.connect(t, "")
	return f
}

func (f fixture) connect(t testing.TB, token string) *Consul {
	t.Helper()
	consul, err := Connect(t.Context(), endpoint.Endpoint{Address: f.URL, Token: token})
	if err != nil {
		t.Fatal(err)
	}
	return consul
}

func (f fixture) read(t testing.TB) Snapshot {
	t.Helper()
	snapshot, err := f.consul.Read(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	return snapshot
}

// toTCP plans the switch of a and b. With the router and the resolver that is a
// delete, a detach, two creates and a reattach.
func (f fixture) toTCP(t testing.TB) []plan.Step {
	t.Helper()
	p, err := plan.Set(f.read(t).Mesh, plan.Switch{Services: []string{"a", "b"}, Protocol: plan.TCP})
	if err != nil {
		t.Fatal(err)
	}
	return p.Steps
}

func (f fixture) applier(t testing.TB, timeout time.Duration) Applier {
	return Applier{Consul: f.consul, Progress: func(line string) { t.Log(line) }, RollbackTimeout: timeout}
}

// beforeWrite calls do just before the store sees its nth write.
func (f fixture) beforeWrite(n int64, do func()) {
	var writes atomic.Int64
	f.Intercept(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if protocoltest.IsWrite(r) && writes.Add(1) == n {
			do()
		}
		next.ServeHTTP(w, r)
	})
}

func (f fixture) wantEntries(t *testing.T, want map[string]string) {
	t.Helper()
	if diff := cmp.Diff(want, f.Dump()); diff != "" {
		t.Errorf("entries (-want +got):\n%s", diff)
	}
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("error %v, want one with %q", err, part)
		}
	}
}

func TestDeleteSparesAnEntryWrittenAfterOurRead(t *testing.T) {
	f := start(t, allHTTP, router, resolver)
	const theirs = `{"Kind":"service-router","Name":"a"}`
	f.beforeWrite(1, func() { f.Put(theirs) })
	wantError(t, f.applier(t, 0).Apply(t.Context(), f.toTCP(t)), "someone else changed", "None of this command's changes remain")
	if got := f.Dump()["service-router/a"]; got != theirs {
		t.Errorf("their router is now %q", got)
	}
}

func TestSecondOperatorDoesNotUndoTheFirst(t *testing.T) {
	f := start(t, allHTTP, router, resolver)
	steps := f.toTCP(t)
	if err := f.applier(t, 0).Apply(t.Context(), steps); err != nil {
		t.Fatal(err)
	}
	switched := f.Dump()
	wantError(t, f.applier(t, 0).Apply(t.Context(), steps), "someone else changed")
	f.wantEntries(t, switched)
}

func TestInterruptFinishesTheWriteInFlightAndRollsBack(t *testing.T) {
	f := start(t, allHTTP, router, resolver)
	before := f.Dump()
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	f.beforeWrite(3, interrupt)
	wantError(t, f.applier(t, 0).Apply(ctx, f.toTCP(t)), `create service-defaults "b": interrupted`)
	f.wantEntries(t, before)
}

func TestRollbackOutlastsAnOutageOrSaysThatItIsIncomplete(t *testing.T) {
	for _, recovers := range []bool{true, false} {
		t.Run(fmt.Sprint("recovers ", recovers), func(t *testing.T) {
			f := start(t, allHTTP, router, resolver)
			before, steps := f.Dump(), f.toTCP(t)
			var writes, failures atomic.Int64
			f.Intercept(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
				if protocoltest.IsWrite(r) {
					writes.Add(1)
				}
				if writes.Load() >= 4 && (failures.Add(1) <= 3 || !recovers) {
					http.Error(w, "rpc error making call: No cluster leader", http.StatusInternalServerError)
					return
				}
				next.ServeHTTP(w, r)
			})
			if !recovers {
				wantError(t, f.applier(t, 0).Apply(t.Context(), steps), `"b": No cluster leader`, "INCOMPLETE")
				return
			}
			wantError(t, f.applier(t, time.Minute).Apply(t.Context(), steps), "None of this command's changes remain")
			f.wantEntries(t, before)
		})
	}
}

func TestRollbackNamesWhatAnotherWriterHolds(t *testing.T) {
	f := start(t, allHTTP, router, resolver)
	const theirs = `{"ConnectTimeout":"9s","Kind":"service-resolver","Name":"a"}`
	want := f.Dump()
	want["service-resolver/a"] = theirs
	f.beforeWrite(5, func() { f.Put(theirs) })
	err := f.applier(t, 0).Apply(t.Context(), f.toTCP(t))
	if failure, ok := errors.AsType[*ApplyError](err); !ok || failure.Unfinished == nil {
		t.Fatalf("error %v, want an unfinished rollback", err)
	}
	wantError(t, err, `putting back service-resolver "a" would undo someone else's change`)
	f.wantEntries(t, want)
}

func TestNamesStayNamesInARequest(t *testing.T) {
	const name = "a?cas=0&dc=x#%2F é"
	f := start(t, allHTTP, fmt.Sprintf(`{"Kind":"service-router","Name":%q}`, name), router)
	p, err := plan.Set(f.read(t).Mesh, plan.Switch{Services: []string{name}, Protocol: plan.TCP})
	if err == nil {
		err = f.applier(t, 0).Apply(t.Context(), p.Steps)
	}
	if got := f.Dump(); err != nil || got["service-router/"+name] != "" || got["service-router/a"] == "" {
		t.Errorf("error %v and entries %v, want only the oddly named router gone", err, got)
	}
}

func TestOutageBeforeTheFirstWriteNeedsNoRollback(t *testing.T) {
	f := start(t, allHTTP, router, resolver)
	steps := f.toTCP(t)
	f.fail("/v1/")
	wantError(t, f.applier(t, 0).Apply(t.Context(), steps), "None of this command's changes remain")
}

func TestChangeBetweenTwoStepsOnOneEntryIsKept(t *testing.T) {
	f := start(t, allHTTP, router, resolver)
	const theirs = `{"ConnectTimeout":"9s","Kind":"service-resolver","Name":"a"}`
	f.beforeWrite(3, func() { f.Put(theirs) })
	wantError(t, f.applier(t, 0).Apply(t.Context(), f.toTCP(t)), "someone else changed the entry")
	if got := f.Dump()["service-resolver/a"]; got != theirs {
		t.Errorf("their resolver is now %s", got)
	}
}

package meshprotocol

import (
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/cli/meshprotocol/plan"
)

func TestEntriesAreReadAndWrittenInThePrimaryDatacenter(t *testing.T) {
	for _, mayReadAgent := range []bool{true, false} {
		f := start(t, allHTTP, router, resolver)
		f.Answer("/v1/agent/self", `{"Config":{"Datacenter":"dc2"},"DebugConfig":{"PrimaryDatacenter":"main"}}`)
		f.Answer("/v1/acl/replication", `{"SourceDatacenter":"main"}`)
		f.Intercept(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
			switch {
			case r.URL.Path == "/v1/agent/self" && !mayReadAgent:
				http.Error(w, "Permission denied", http.StatusForbidden)
			case strings.HasPrefix(r.URL.Path, "/v1/config") && r.URL.Query().Get("dc") != "main":
				http.Error(w, "this is a copy with other indexes", http.StatusTeapot)
			default:
				next.ServeHTTP(w, r)
			}
		})
		f.consul = f.connect(t, "")
		if err := f.applier(t, 0).Apply(t.Context(), f.toTCP(t)); err != nil {
			t.Errorf("with agent:read %t: %v", mayReadAgent, err)
		}
	}
}

func TestHiddenEntriesAreWarnedOf(t *testing.T) {
	const limited = `{"Policies":[{"ID":"some"}]}`
	for name, tt := range map[string]struct {
		token, self   string
		old, filtered bool
		want          string
	}{
		"no ACLs":                    {},
		"a management token":         {token: "secret", self: `{"Policies":[{"ID":"` + globalManagement + `"}]}`, old: true},
		"Consul says that it hid":    {token: "secret", self: limited, filtered: true, want: "Consul hid some"},
		"Consul would have said":     {token: "secret", self: limited},
		"Consul is too old to say":   {token: "secret", self: limited, old: true, want: "may not see"},
		"it never says to anonymous": {self: limited, want: "may not see"},
	} {
		t.Run(name, func(t *testing.T) {
			f := start(t)
			if tt.self != "" {
				f.Answer("/v1/acl/token/self", tt.self)
			}
			f.Intercept(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
				if tt.old && strings.HasSuffix(r.URL.Path, "-route") {
					http.Error(w, "invalid config entry kind: http-route", http.StatusInternalServerError)
					return
				}
				if tt.filtered {
					w.Header().Set("X-Consul-Results-Filtered-By-ACLs", "true")
				}
				next.ServeHTTP(w, r)
			})
			f.consul = f.connect(t, tt.token)
			if got := f.consul.Hidden(t.Context(), f.read(t)); !strings.Contains(got, tt.want) || (got == "") != (tt.want == "") {
				t.Errorf("warning %q, want %q", got, tt.want)
			}
		})
	}
}

// largeMesh has five entries for each of its services. Each block of services is
// tied together by routers and failovers.
func largeMesh(tb testing.TB, entries, block int) (fixture, plan.Switch) {
	tb.Helper()
	f, request := start(tb), plan.Switch{Protocol: plan.GRPC}
	for i := range entries / 5 {
		name, hub := fmt.Sprint("s", i), fmt.Sprint("s", i-i%block)
		f.Put(
			fmt.Sprintf(`{"Kind":"service-defaults","Name":%q,"Protocol":"http","MeshGateway":{},"Expose":{}}`, name),
			fmt.Sprintf(`{"Kind":"service-router","Name":%q,"Routes":[{"Match":{"HTTP":{"PathPrefix":"/x"}},"Destination":{"Service":%q}}]}`, name, hub),
			fmt.Sprintf(`{"Kind":"service-resolver","Name":%q,"Subsets":{"v1":{"OnlyPassing":true}},"Failover":{"*":{"Service":%q}}}`, name, hub),
			fmt.Sprintf(`{"Kind":"service-intentions","Name":%q,"Sources":[{"Name":"ui","Permissions":[{"Action":"allow","HTTP":{"PathPrefix":"/"}}]}]}`, name),
			fmt.Sprintf(`{"Kind":"ingress-gateway","Name":"to-%s","Listeners":[{"Port":80,"Protocol":"http","Services":[{"Name":%[1]q}]}]}`, name))
		if i < block {
			request.Services = append(request.Services, name)
		}
	}
	return f, request
}

// readAndPlan does what `protocol set` does before it prints, and counts the requests.
func readAndPlan(tb testing.TB, f fixture, request plan.Switch) (requests int64, steps int) {
	tb.Helper()
	var count atomic.Int64
	f.Intercept(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		count.Add(1)
		next.ServeHTTP(w, r)
	})
	f.consul = f.connect(tb, "")
	snapshot := f.read(tb)
	f.consul.Hidden(tb.Context(), snapshot)
	snapshot.Mesh.Unmentioned(request.Services)
	p, err := plan.Set(snapshot.Mesh, request)
	if err != nil {
		tb.Fatal(err)
	}
	p.Warnings = f.surveyor().Survey(tb.Context()).Advise(p.Steps)
	p.Text()
	return count.Load(), len(p.Steps)
}

func TestRequestsDoNotGrowWithTheEntries(t *testing.T) {
	small, request := largeMesh(t, 50, 5)
	few, _ := readAndPlan(t, small, request)
	large, request := largeMesh(t, 5000, 50)
	if many, _ := readAndPlan(t, large, request); many != few {
		t.Errorf("%d requests for 5,000 entries and %d for 50", many, few)
	}
}

// BenchmarkPlan includes the time that the store takes to answer over loopback.
func BenchmarkPlan(b *testing.B) {
	for _, size := range []struct{ entries, moved int }{{50, 5}, {500, 5}, {5000, 5}, {5000, 100}, {5000, 1000}} {
		b.Run(fmt.Sprintf("entries=%d/moved=%d", size.entries, size.moved), func(b *testing.B) {
			f, request := largeMesh(b, size.entries, size.moved)
			for b.Loop() {
				requests, steps := readAndPlan(b, f, request)
				b.ReportMetric(float64(requests), "requests")
				b.ReportMetric(float64(steps), "steps")
			}
		})
	}
}

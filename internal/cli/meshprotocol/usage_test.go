package meshprotocol

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/cli/meshprotocol/plan"
)

const edgeJob = `{"TaskGroups":[{"Services":[{"Name":"sidecar","Connect":{}},{"Name":"Edge","Connect":{"Gateway":{"Ingress":{}}}}]}]}`

func (f fixture) surveyor() *Surveyor {
	return NewSurveyor(f.consul, func(name string) string { return map[string]string{"NOMAD_ADDR": f.URL}[name] })
}

func (f fixture) fail(query string) {
	f.Intercept(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if strings.Contains(r.URL.String(), query) {
			http.Error(w, "no path", http.StatusInternalServerError)
			return
		}
		next.ServeHTTP(w, r)
	})
}

func TestJobUsesItsGatewayUntilItIsStoppedAndDead(t *testing.T) {
	for stub, live := range map[string]bool{
		`"Type":"service","Status":"pending"`:             true,
		`"Type":"service","Status":"running","Stop":true`: true,
		`"Type":"service","Status":"dead"`:                true,
		`"Type":"service","Status":"dead","Stop":true`:    false,
		`"Type":"batch","Status":"running"`:               true,
		`"Type":"sysbatch","Status":"dead"`:               false,
	} {
		f := start(t)
		f.Answer("/v1/regions", `["east","west"]`)
		f.Answer("/v1/jobs?region=west", `[{"ID":"purged","Status":"running"},{"ID":"j",`+stub+`}]`)
		f.Answer("/v1/job/j?region=west", edgeJob)
		usage := f.surveyor().Survey(t.Context())
		if users := usage.Users("edge"); (len(users) > 0) != live || len(usage.Incomplete)+len(usage.Users("sidecar")) > 0 {
			t.Errorf("%s: %+v, want live %t", stub, usage, live)
		}
	}
}

func TestEachPlaceThatCannotBeAskedIsADoubt(t *testing.T) {
	for _, failing := range []string{"/v1/catalog/datacenters", "dc=dc2", "/v1/regions", "region=west", "/v1/job/j", "/v1/acl/token/self"} {
		f := start(t)
		f.Answer("/v1/catalog/datacenters", `["dc1","dc2"]`)
		f.Answer("/v1/regions", `["east","west"]`)
		f.Answer("/v1/jobs", `[{"ID":"j","Status":"running"}]`)
		f.Answer("/v1/job/j", `{}`)
		if doubts := f.surveyor().Survey(t.Context()).Incomplete; len(doubts) > 0 {
			t.Fatalf("doubts %q with nothing failing", doubts)
		}
		f.fail(failing)
		if len(f.surveyor().Survey(t.Context()).Incomplete) == 0 {
			t.Errorf("no doubt although %s fails", failing)
		}
	}
}

func TestPruneLooksAgainBeforeEachDelete(t *testing.T) {
	for want, change := range map[string]func(fixture){
		"an instance registered in dc1": func(f fixture) { f.Answer("/v1/catalog/services", `{"edge":[]}`) },
		`Nomad job "j"`: func(f fixture) {
			f.Answer("/v1/jobs", `[{"ID":"j","Status":"running","JobModifyIndex":2}]`)
			f.Answer("/v1/job/j", edgeJob)
		},
		"could not ask Nomad": func(f fixture) { f.fail("/v1/regions") },
		// Nomad writes the entry, even if it is the same, before it stores the job.
		"someone else changed": func(f fixture) { f.Put(`{"Kind":"ingress-gateway","Name":"edge"}`) },
	} {
		t.Run(want, func(t *testing.T) {
			f := start(t, `{"Kind":"ingress-gateway","Name":"before"}`, `{"Kind":"ingress-gateway","Name":"edge"}`)
			f.Answer("/v1/jobs", `[{"ID":"j","Status":"running","JobModifyIndex":1}]`)
			f.Answer("/v1/job/j", `{}`)
			entries, surveyor := f.Dump(), f.surveyor()
			p, err := plan.Prune(f.read(t).Mesh, surveyor.Survey(t.Context()), nil)
			if err != nil {
				t.Fatal(err)
			}
			f.beforeWrite(1, func() { change(f) })
			applier := f.applier(t, 0)
			applier.Check = surveyor.StillUnused(false)
			wantError(t, applier.Apply(t.Context(), p.Steps), fmt.Sprintf("delete %s", p.Steps[1].Before), want)
			f.wantEntries(t, entries)
		})
	}
}

package plan

import (
	"fmt"
	"testing"
)

func TestPrune(t *testing.T) {
	mesh := meshOf(t, entry(Ingress, "Live", ""), entry(Ingress, "registered", ""), entry(Ingress, "stale", ""), defaults("stale", HTTP))
	sure := Usage{
		Datacenters: map[string][]string{"registered": {"dc2"}},
		Jobs:        map[string][]Job{"live": {{ID: "old", Stopped: true}, {ID: "new"}}, "stale": {{ID: "old", Stopped: true}}},
	}
	unsure := sure
	unsure.Incomplete = []string{"Nomad is away"}

	for name, tt := range map[string]struct {
		usage   Usage
		names   []string
		deletes bool
		want    string
	}{
		"sure":                  {sure, nil, true, "another Nomad cluster"},
		"in doubt":              {unsure, nil, false, "Nomad is away"},
		"in doubt, but named":   {unsure, []string{"STALE", "stale"}, true, "Nomad is away"},
		"named, but in use":     {unsure, []string{"stale", "live"}, false, `in use by Nomad job "new"`},
		"named, but registered": {sure, []string{"registered"}, false, "registered in dc2"},
		"named, but gone":       {sure, []string{"gone"}, false, `There is no ingress-gateway "gone"`},
	} {
		t.Run(name, func(t *testing.T) {
			p, err := Prune(mesh, tt.usage, tt.names)
			var want []string
			if tt.deletes {
				want = []string{`delete ingress-gateway "stale"`}
			}
			wantSteps(t, p.Steps, want...)
			wantText(t, fmt.Sprint(p.Text(), err), tt.want)
		})
	}
}

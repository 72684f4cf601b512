package plan

import (
	"encoding/json"
	"testing"
)

func TestEqualIgnoresOnlyWhatConsulAdds(t *testing.T) {
	for _, tt := range []struct {
		a, b  string
		equal bool
	}{
		{`"Protocol":"tcp"`, `"Protocol":"tcp","MeshGateway":{},"Expose":{"Paths":null},"CreateIndex":1,"ModifyIndex":2,"Hash":3`, true},
		{`"Protocol":"tcp"`, `"Protocol":"tcp","Namespace":"default","Partition":"default"`, true},
		{`"Listeners":[]`, `"Listeners":null`, true},
		{`"Splits":[{"Weight":50}]`, `"Splits":[{"Weight":5.0e1}]`, true},
		{`"Protocol":"tcp"`, `"Protocol":"tcp","Namespace":"other"`, false},
		{`"Subsets":{"v1":{}}`, `"Subsets":{}`, false},
		{`"Meta":{"Owner":""}`, `"Meta":{}`, false},
		{`"Routes":[{}]`, `"Routes":[]`, false},
		{`"Future":0`, ``, false},
		{`"Splits":[{"Weight":1},{"Weight":99}]`, `"Splits":[{"Weight":99},{"Weight":1}]`, false},
	} {
		if got := parse(t, entry(Resolver, "a", tt.a)).Equal(parse(t, entry(Resolver, "a", tt.b))); got != tt.equal {
			t.Errorf("%s and %s: equal is %t, want %t", tt.a, tt.b, got, tt.equal)
		}
	}
}

// Whatever parses as an entry can be explained, planned and printed.
func FuzzEntry(f *testing.F) {
	for _, seed := range []string{
		router("a", "b"), failsOver("a", "b"), gateway(HTTP, `{"Name":"a"}`), entry(Intentions, "a", l7), defaults("a", GRPC),
		entry(Ingress, "e", `"Listeners":[null,{"Protocol":"http","services":[null,{"name":"a"}]}]`),
		entry(Ingress, "e", `"Listeners":[{"Protocol":"http","Services":[{"Name":"a"}]}],"listeners":[{},{}]`),
		entry(Ingress, "e", `"Listeners":[{"Protocol":"http","services":[{},{},{}],"Services":[{"Name":"a"}]}]`),
		entry(Intentions, "a", `"Sources":[{"Permissions":[{}]}],"Sources":[null]`),
		entry(Router, "a", `"Routes":[{"Destination":{"Service":"b"}}],"Future":1e999`),
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		var e Entry
		if json.Unmarshal([]byte(text), &e) != nil {
			return
		}
		m := meshOf(t, allHTTP)
		m[e.Key()] = &e
		Explain(m, "a").Text(Usage{})
		for _, to := range []Protocol{TCP, GRPC} {
			p, err := Set(m, Switch{Services: []string{"a", "b"}, Protocol: to, Intentions: Deny})
			if got := after(t, m, p.Steps).effective("a"); err == nil && got != to {
				t.Errorf("a ends as %s after:\n%s", got, p.Text())
			}
			p.Text()
		}
	})
}

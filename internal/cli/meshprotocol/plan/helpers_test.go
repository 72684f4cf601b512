package plan

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func parse(t testing.TB, text string) *Entry {
	t.Helper()
	var e Entry
	if err := json.Unmarshal([]byte(text), &e); err != nil {
		t.Fatalf("%s: %v", text, err)
	}
	return &e
}

func meshOf(t testing.TB, entries ...string) Mesh {
	t.Helper()
	m := Mesh{}
	for _, text := range entries {
		e := parse(t, text)
		m[e.Key()] = e
	}
	return m
}

func entry(kind Kind, name, fields string) string {
	return strings.Replace(fmt.Sprintf(`{"Kind":%q,"Name":%q,%s}`, kind, name, fields), `",}`, `"}`, 1)
}

func defaults(name string, p Protocol) string {
	return entry(ServiceDefaults, name, fmt.Sprintf(`"Protocol":%q`, p))
}

func router(name, to string) string {
	return entry(Router, name, fmt.Sprintf(`"Routes":[{"Destination":{"Service":%q}}]`, to))
}

func failsOver(name, to string) string {
	return entry(Resolver, name, fmt.Sprintf(`"Failover":{"*":{"Service":%q}}`, to))
}

func gateway(p Protocol, services string) string {
	return entry(Ingress, "edge", fmt.Sprintf(`"Listeners":[{"Port":8080,"Protocol":%q,"Services":[%s]}]`, p, services))
}

const allHTTP = `{"Kind":"proxy-defaults","Name":"global","Config":{"protocol":"http"}}`

// after returns the entries that the steps leave, and checks that each step
// begins where the last one ended.
func after(t testing.TB, m Mesh, steps []Step) Mesh {
	t.Helper()
	m = m.clone()
	for _, step := range steps {
		key := step.Entry().Key()
		if !m[key].Equal(step.Before) {
			t.Fatalf("%s expects %v, and finds %v", step, step.Before.lines(), m[key].lines())
		}
		m.Set(key, step.After)
	}
	return m
}

func differences(want, got Mesh) string {
	spelled := func(m Mesh) map[Key][]string {
		lines := map[Key][]string{}
		for key, e := range m {
			lines[key] = e.lines()
		}
		return lines
	}
	return cmp.Diff(spelled(want), spelled(got))
}

func wantSteps(t testing.TB, steps []Step, want ...string) {
	t.Helper()
	var got []string
	for _, step := range steps {
		got = append(got, step.String())
	}
	if !slices.Equal(got, want) {
		t.Errorf("steps:\n  %s\nwant:\n  %s", strings.Join(got, "\n  "), strings.Join(want, "\n  "))
	}
}

func wantText(t testing.TB, got string, want ...string) {
	t.Helper()
	for _, part := range want {
		if !strings.Contains(got, part) {
			t.Errorf("no %q in:\n%s", part, got)
		}
	}
}

func mustSet(t testing.TB, m Mesh, p Protocol, services ...string) Plan {
	t.Helper()
	plan, err := Set(m, Switch{Services: services, Protocol: p})
	if err != nil {
		t.Fatal(err)
	}
	return plan
}

package plan

import (
	"fmt"
	"testing"
)

func TestRestoreUndoesALaterChangeAndSaysSo(t *testing.T) {
	start := meshOf(t, allHTTP, gateway(HTTP, `{"Name":"a"}`))
	steps := mustSet(t, start, TCP, "a").Steps
	now := after(t, start, steps)
	now[Key{Ingress, "edge"}] = parse(t, gateway(TCP, `{"Name":"a","MaxConnections":9}`))

	p, err := Restore(now, Originals(steps))
	if err != nil {
		t.Fatal(err)
	}
	wantText(t, p.Text(), `Someone else has changed ingress-gateway "edge"`)
	if diff := differences(start, after(t, now, p.Steps)); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func TestRestoreKeepsEntriesThatCameLater(t *testing.T) {
	steps := mustSet(t, nil, HTTP, "a", "b").Steps
	now := after(t, nil, steps)
	later := parse(t, failsOver("a", "b"))
	now[later.Key()] = later

	p, err := Restore(now, Originals(steps))
	if err != nil {
		t.Fatal(err)
	}
	if diff := differences(Mesh{later.Key(): later}, after(t, now, p.Steps)); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}

	now[Key{Router, "a"}] = parse(t, router("a", "a"))
	_, err = Restore(now, Originals(steps))
	wantText(t, fmt.Sprint(err), `service-router "a" needs http`)
}

func TestRollbackNeverTouchesAnotherWritersEntry(t *testing.T) {
	start := meshOf(t, allHTTP, failsOver("a", "b"), router("x", "x"))
	steps := mustSet(t, start, TCP, "a", "b", "x").Steps
	now := after(t, start, steps)
	now[Key{Resolver, "a"}] = parse(t, entry(Resolver, "a", `"Redirect":{"Service":"b"}`))

	// Their redirect holds a and b on tcp, and x can still go back.
	wantSteps(t, Rollback(now, steps), `delete service-defaults "x"`, `create service-router "x"`)
}

func TestRestoreRecreatesAListenerThatConsulOnlyTolerates(t *testing.T) {
	start := meshOf(t, allHTTP, failsOver("a", "b"), entry(Ingress, "edge",
		`"Listeners":[{"Port":1,"Protocol":"tcp","Services":[{"Name":"a"}]},{"Port":2,"Protocol":"http","Services":[{"Name":"b"}]}]`))
	steps := mustSet(t, start, TCP, "a", "b").Steps
	for done := range len(steps) + 1 {
		checkWaysBack(t, start, steps, done)
	}
}

func TestSwitchFromABrokenChainWarnsThatThereIsNoWayBack(t *testing.T) {
	// Consul checks one link away, so it let b change under x.
	start := meshOf(t, allHTTP, router("x", "v"), entry(Splitter, "v", `"Splits":[{"Weight":100,"Service":"b"}]`), defaults("b", GRPC))
	wantText(t, mustSet(t, start, TCP, "x", "v", "b").Text(), "A restore could not undo this switch", `chain of "x" would mix`)
}

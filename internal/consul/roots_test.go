package consul

import (
	"context"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consulapi"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer/issuertest"
)

func TestWatchFollowsEveryKindOfChange(t *testing.T) {
	t.Parallel()
	a := consultest.NewAgent(t)
	snapshot := a.CA.Snapshot()
	c := run(t, issuertest.OptionsFor(a))
	for _, step := range []struct {
		name   string
		change func()
	}{
		{"start", func() {}},
		{"rotation", func() { a.CA.Rotate(true) }},
		{"new intermediate", a.CA.RotateIntermediate},
		{"pruning", a.CA.PruneOldRoots},
		{"restore", func() { a.CA.Restore(snapshot) }},
		{"rotation after the restore", func() { a.CA.Rotate(false) }},
		{"rebuild", a.CA.Rebuild},
	} {
		asked := len(a.Requests("roots"))
		step.change()
		began := time.Now()
		if got := issuertest.Next(t, c.reports.Roots); !got.Equal(a.CA.Roots()) || time.Since(began) >= watchWait {
			t.Fatalf("%s: the watch reported other roots than Consul's, or only when its wait ran out", step.name)
		}
		issuertest.Eventually(t, "the next blocking query", func() bool {
			requests := a.Requests("roots")
			return len(requests) > asked && requests[len(requests)-1].Query.Has("index")
		})
	}
	for _, request := range a.Requests("roots") {
		if request.Path != "/v1/connect/ca/roots" || request.Token != consulapi.Anonymous || request.Query.Has("stale") {
			t.Errorf("the watch sent %+v", request)
		}
	}
}

func TestBadRootsChangeNothing(t *testing.T) {
	t.Parallel()
	a := consultest.NewAgent(t)
	c := New(issuertest.OptionsFor(a))
	good, err := c.Roots(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	a.CA.Rotate(true)
	for want, faults := range map[string]consultest.Faults{
		"list of CA roots is empty": {EmptyRoots: true},
		"cut short":                 {RootsReply: consultest.CutShort},
		"limit of 4 MiB":            {RootsReply: consultest.Oversized},
		"not JSON":                  {RootsReply: consultest.NotJSON},
		"No cluster leader":         {NoLeader: true},
	} {
		a.SetFaults(faults)
		_, err := c.ConfirmRoots(t.Context())
		issuertest.WantError(t, err, want)
		if latest, err := c.Roots(t.Context()); err != nil || latest != good {
			t.Errorf("after %q the latest roots changed (%v)", want, err)
		}
	}
}

func TestConfirmationDoesNotJoinAnEarlierRead(t *testing.T) {
	t.Parallel()
	a := consultest.NewAgent(t)
	a.SetFaults(consultest.Faults{Silent: true})
	c := New(issuertest.OptionsFor(a))
	issuertest.Background(t, func(ctx context.Context) { _, _ = c.ConfirmRoots(ctx) })
	issuertest.Eventually(t, "the first read", func() bool { return len(a.Requests("roots")) == 1 })
	a.SetFaults(consultest.Faults{})
	a.CA.Rotate(true)

	roots, err := c.ConfirmRoots(t.Context())
	if err != nil || !roots.Equal(a.CA.Roots()) {
		t.Fatalf("did not get the current roots: %v", err)
	}
	if !a.Requests("roots")[1].Query.Has("consistent") {
		t.Error("the read was not consistent")
	}
}

func TestConfirmationIsReportedWhileTheWatchIsSilent(t *testing.T) {
	t.Parallel()
	a := consultest.NewAgent(t)
	a.SetFaults(consultest.Faults{Silent: true})
	c := run(t, issuertest.OptionsFor(a))
	issuertest.Eventually(t, "the watch to hang", func() bool { return len(a.Requests("roots")) == 1 })
	a.SetFaults(consultest.Faults{})
	confirmed, err := c.ConfirmRoots(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	if issuertest.Next(t, c.reports.Roots) != confirmed {
		t.Error("the watch reported other roots than the confirming read")
	}
}

func TestSlowReplyDoesNotUndoANewerOne(t *testing.T) {
	t.Parallel()
	ca := consultest.NewCA(t)
	var latest latestRoots
	old := ca.Roots()
	_, askedAt := latest.get()
	ca.Rotate(true)
	latest.offer(ca.Roots(), askedAt)
	taken := latest.offer(old, askedAt)
	if got, _ := latest.get(); taken || !got.Equal(ca.Roots()) {
		t.Error("a reply that was overtaken became the latest")
	}
}

func TestHealthFollowsConsul(t *testing.T) {
	t.Parallel()
	a := consultest.NewAgent(t)
	a.SetFaults(consultest.Faults{EmptyRoots: true})
	c := run(t, issuertest.OptionsFor(a))
	if health := issuertest.Next(t, c.reports.Health); health.Ready || !strings.Contains(health.Reason, "CA is not set up") {
		t.Errorf("with no CA the health is %+v", health)
	}
	a.SetFaults(consultest.Faults{})
	health := issuertest.Next(t, c.reports.Health)
	for !health.Ready { // the roots may be reported a moment before the verdict
		health = issuertest.Next(t, c.reports.Health)
	}
	if want := (issuertest.Health{Ready: true, TrustDomain: a.CA.Roots().TrustDomain()}); health != want {
		t.Errorf("the health is %+v, want %+v", health, want)
	}
	a.SetFaults(consultest.Faults{ConnectOff: true})
	if health := issuertest.Next(t, c.reports.Health); health.Ready || !strings.Contains(health.Reason, "connect { enabled = true }") {
		t.Errorf("with Connect off the health is %+v", health)
	}
}

func TestShortFaultsDoNotChangeHealth(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var c Check
		failFor := func(d time.Duration) error {
			c.record(nil)
			c.record(errors.New("no leader"))
			time.Sleep(d)
			c.record(errors.New("no leader"))
			_, fault := c.state()
			return fault
		}
		for range 3 {
			if fault := failFor(healthGracePeriod - time.Second); fault != nil {
				t.Errorf("a blip gave the reason %q", fault)
			}
		}
		if failFor(healthGracePeriod) == nil {
			t.Error("a lasting fault went unreported")
		}
	})
}

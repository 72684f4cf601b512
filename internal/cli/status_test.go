package cli

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/control"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/record"
)

// These scripts work on ./state, and add two commands:
//
//	record ALLOC TASK [TRAIT...]   saves a healthy task's record, changed by each trait
//	plugin                         answers on the control socket until the script ends
func TestStatusAndRenewScripts(t *testing.T) {
	set := consultest.NewCA(t).Set("web")
	runScripts(t, "status", testscript.Params{Cmds: map[string]func(*testscript.TestScript, bool, []string){
		"record": func(ts *testscript.TestScript, _ bool, args []string) {
			saved := &record.Record{Status: statusWith(ts, args[0], args[1], args[2:]), ConsulToken: "s3cret", NomadToken: "s3cret", Current: set}
			ts.Check(record.SlotFor(ts.MkAbs("state"), args[0], args[1]).Save(saved))
		},
		"plugin": servePlugin,
	}})
}

func statusWith(ts *testscript.TestScript, allocID, task string, traits []string) record.Status {
	// The extra half hour keeps relative times the same while a script runs.
	inHours := func(n int) time.Time { return time.Now().Add(time.Duration(n)*time.Hour + 30*time.Minute) }
	s := record.Status{
		Namespace: "default", JobID: "shop", Group: "front", Task: task, AllocID: allocID,
		Service: "web", Issuer: config.IssuerServers, SPIFFEID: "spiffe://example.consul/ns/default/dc/dc1/svc/web",
		DNSNames: []string{"web.service.consul"}, IPAddresses: []netip.Addr{netip.MustParseAddr("192.0.2.7")},
		Serial: "03:2a", SignedBy: "Consul CA 7",
		NotAfter: inHours(71), ToldNotAfter: inHours(71), NextRenewal: inHours(35), LastReload: inHours(-26),
		Renewals: record.Counts{OK: 2, Failed: 1}, SignalKills: 3,
	}
	for _, trait := range traits {
		switch trait {
		case "soon":
			s.NotAfter, s.ToldNotAfter = inHours(40), inHours(40)
		case "expired":
			s.NotAfter, s.ToldNotAfter = inHours(-26), inHours(-26)
		case "told-expired":
			s.ToldNotAfter = inHours(-26)
		case "due":
			s.NextRenewal = time.Now().Add(-time.Second)
		case "overdue":
			s.NextRenewal = inHours(-26)
		case "starting":
			s.NotAfter, s.ToldNotAfter, s.NextRenewal = time.Time{}, time.Time{}, time.Time{}
		case "erred":
			s.LastError, s.LastErrorAt = "No cluster leader", inHours(-26)
		case "failing":
			s.Failing = true
		case "stopped":
			s.Stopped = true
		case "hostile":
			const text = "a\x1b[2J\n\tb\u009b\u202e"
			s.JobID, s.Group, s.Task, s.SignedBy, s.LastError = text, text, text, text, text
		default:
			ts.Fatalf("unknown trait %q", trait)
		}
	}
	return s
}

type fakeRenewer struct{}

func (fakeRenewer) Renew(_ context.Context, allocID, task string) (string, error) {
	if strings.HasPrefix(task, "denied") {
		return "", errors.New("Permission denied")
	}
	return "renewed " + allocID + "/" + task, nil
}

func servePlugin(ts *testscript.TestScript, _ bool, _ []string) {
	dir := ts.MkAbs("state")
	ts.Check(os.MkdirAll(dir, 0o700))
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
	var wg sync.WaitGroup
	wg.Go(func() {
		defer cancel()
		_ = control.Serve(ctx, dir, fakeRenewer{})
	})
	ts.Defer(func() { cancel(); wg.Wait() })
	for _, err := control.Ping(ctx, dir); err != nil; _, err = control.Ping(ctx, dir) {
		ts.Check(ctx.Err())
		time.Sleep(time.Millisecond)
	}
}

func TestRelative(t *testing.T) {
	now := time.Now()
	for d, want := range map[time.Duration]string{
		72 * time.Hour:                    "in 3d0h",
		24*time.Hour - time.Second:        "in 23h59m",
		time.Hour - time.Millisecond:      "in 59m59s",
		1900 * time.Millisecond:           "in 1s",
		0:                                 "0s ago",
		-(25*time.Hour + 59*time.Minute):  "1d1h ago",
		-(5*time.Minute + 10*time.Second): "5m10s ago",
	} {
		if got := relative(now.Add(d), now); got != want {
			t.Errorf("relative(%v) = %q, want %q", d, got, want)
		}
	}
}

package cli

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/control"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/probe"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// These scripts work on ./state, and add these commands:
//
//	record ALLOC TASK [TRAIT...]   saves a healthy task's record, changed by each trait
//	proxy ALLOC TASK FILE          saves a proxy's snapshot
//	shim ALLOC TASK alive|dead     leaves the socket of a task's shim
//	plugin [TRAIT...]              answers on the control socket until the script ends
//
// With no trait the plugin is of the first release, which gives no report.
func TestStatusAndRenewScripts(t *testing.T) {
	set := consultest.NewCA(t).Bundle("web")
	runScripts(t, "status", testscript.Params{Cmds: map[string]func(*testscript.TestScript, bool, []string){
		"record": func(ts *testscript.TestScript, _ bool, args []string) {
			saved := &state.Contents{Tokens: state.Tokens{Consul: "s3cret", Nomad: "s3cret"}, Current: set}
			saved.Status = statusWith(ts, args[0], args[1], args[2:])
			if slices.Contains(args, "rebooted") {
				saved.BootID = "another boot"
			}
			ts.Check(state.SlotFor(ts.MkAbs("state"), args[0], args[1]).Save(saved))
		},
		"proxy": func(ts *testscript.TestScript, _ bool, args []string) {
			var saved mesh.Status
			ts.Check(json.Unmarshal([]byte(ts.ReadFile(args[2])), &saved))
			ts.Check(state.SlotFor(ts.MkAbs("state"), args[0], args[1]).SaveProxy(saved, ""))
		},
		"shim":   leaveShim,
		"plugin": servePlugin,
	}})
}

func statusWith(ts *testscript.TestScript, allocID, task string, traits []string) state.Status {
	// The extra half hour keeps relative times the same while a script runs.
	inHours := func(n int) time.Time { return time.Now().Add(time.Duration(n)*time.Hour + 30*time.Minute) }
	s := state.Status{
		Namespace: "default", JobID: "shop", Group: "front", Task: task, AllocID: allocID,
		Service: "web", Issuer: config.IssuerServers, SPIFFEID: "spiffe://example.consul/ns/default/dc/dc1/svc/web",
		DNSNames: []string{"web.service.consul"}, IPAddresses: []netip.Addr{netip.MustParseAddr("192.0.2.7")},
		Serial: "03:2a", SignedBy: "Consul CA 7",
		NotAfter: inHours(71), NotifiedNotAfter: inHours(71), NextRenewal: inHours(35), LastReload: inHours(-26),
		Renewals: state.Counts{OK: 2, Failed: 1},
	}
	for _, trait := range traits {
		switch trait {
		case "soon":
			s.NotAfter, s.NotifiedNotAfter = inHours(40), inHours(40)
		case "expired":
			s.NotAfter, s.NotifiedNotAfter = inHours(-26), inHours(-26)
		case "told-expired":
			s.NotifiedNotAfter = inHours(-26)
		case "due":
			s.NextRenewal = time.Now().Add(-time.Second)
		case "overdue":
			s.NextRenewal = inHours(-26)
		case "starting":
			s.NotAfter, s.NotifiedNotAfter, s.NextRenewal = time.Time{}, time.Time{}, time.Time{}
		case "erred":
			s.LastError, s.LastErrorAt = "No cluster leader", inHours(-26)
		case "failing":
			s.Failing = true
		case "rebooted": // not a part of the status
		case "killed":
			s.SignalKills = 3
		case "stopped":
			s.Stopped = true
		case "other-job":
			s.JobID = "shopping"
		case "launch":
			s.JobID += "/periodic-1700000000"
		case "staging":
			s.Namespace = "staging"
		case "waiting":
			s.Programs = []state.Program{{Task: "db", ReloadMode: config.ChangeRestart, ReloadDue: inHours(1), Check: state.CheckBehind, ServedSerial: "02", ServedNotAfter: inHours(2)}}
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

func (fakeRenewer) Probe(_ context.Context, as state.TaskID, target probe.Target) (probe.Report, error) {
	result := probe.Result{Service: target.Destination.Name, Cause: probe.Denied, Problem: "no", Fix: "ask", Intention: "web -> api"}
	return probe.Report{As: as.AllocID + "/" + as.Task, Results: []probe.Result{result}}, nil
}

type fakeReporter struct {
	fakeRenewer

	report control.Report
}

func (f fakeReporter) Report() control.Report { return f.report }

func pluginWith(ts *testscript.TestScript, traits []string) control.Renewer {
	if len(traits) == 0 {
		return fakeRenewer{}
	}
	report := control.Report{Health: control.Health{Ready: true}}
	for _, trait := range traits {
		// The traits about a task are written as verb:ALLOC:TASK.
		switch words := strings.Split(trait, ":"); words[0] {
		case "unhealthy":
			report.Health = control.Health{Reason: "the disk is full"}
		case "impaired":
			report.Health.Impaired = "the cache is stale"
		case "runs":
			report.Tasks = append(report.Tasks, statusWith(ts, words[1], words[2], nil))
		case "stopped":
			report.Tasks = append(report.Tasks, statusWith(ts, words[1], words[2], []string{"stopped"}))
		case "lacks":
			report.Unclaimed = append(report.Unclaimed, state.TaskID{AllocID: words[1], Task: words[2]})
		default:
			ts.Fatalf("unknown trait %q", trait)
		}
	}
	return fakeReporter{report: report}
}

func leaveShim(ts *testscript.TestScript, _ bool, args []string) {
	dir := state.SlotFor(ts.MkAbs("state"), args[0], args[1]).RunDir("1")
	ts.Check(os.MkdirAll(dir, 0o700))
	opened, err := os.Open(dir)
	ts.Check(err)
	defer opened.Close()
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: fmt.Sprintf("/proc/self/fd/%d/shim.sock", opened.Fd())})
	ts.Check(err)
	listener.SetUnlinkOnClose(false)
	ts.Defer(func() { _ = listener.Close() })
	if args[2] == "dead" {
		ts.Check(listener.Close())
		// A child that another script is forking may hold the socket for a moment.
		wait.Poll(time.Minute, func() bool { return shim.Ended(dir) })
	}
}

func servePlugin(ts *testscript.TestScript, _ bool, traits []string) {
	plugin := pluginWith(ts, traits)
	dir := ts.MkAbs("state")
	ts.Check(errors.Join(os.MkdirAll(dir, 0o700), os.RemoveAll(dir+"/control.sock")))
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
	var wg sync.WaitGroup
	wg.Go(func() {
		defer cancel()
		_ = control.Serve(ctx, dir, plugin)
	})
	ts.Defer(func() { cancel(); wg.Wait() })
	for _, err := control.Inspect(ctx, dir); err != nil; _, err = control.Inspect(ctx, dir) {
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

package metrics

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"go.uber.org/goleak"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func scrape(now time.Time, tasks ...Task) []byte {
	return New().Text(Snapshot{Servers: 2, Tasks: tasks}, now)
}

func wantLines(t *testing.T, text []byte, lines ...string) {
	t.Helper()
	for _, line := range lines {
		if !bytes.Contains(text, []byte("\n"+line+"\n")) {
			t.Errorf("no line %s in:\n%s", line, text)
		}
	}
}

func TestTaskSeries(t *testing.T) {
	now := time.Now()
	text := scrape(now, Task{
		Namespace: "prod", JobID: "shop", Name: "web", AllocID: "a1", Service: "front",
		NotAfter: now.Add(time.Hour), NotifiedNotAfter: now.Add(-90 * time.Second), NextRenewal: now.Add(1500 * time.Millisecond),
		Failing: true, Renewals: Counts{OK: 1, Failed: 2}, Reloads: Counts{OK: 3, Failed: 4}, SignalKills: 5,
	})
	const labels = `{namespace="prod",job_id="shop",task="web",alloc_id="a1",service="front"`
	wantLines(t, text,
		"nomad_leaf_certificate_expiry_seconds"+labels+"} 3600",
		"nomad_leaf_certificate_told_expiry_seconds"+labels+"} -90",
		"nomad_leaf_certificate_next_renewal_seconds"+labels+"} 1.5",
		"nomad_leaf_certificate_failing"+labels+"} 1",
		"nomad_leaf_renewals_total"+labels+`,result="ok"} 1`,
		"nomad_leaf_renewals_total"+labels+`,result="error"} 2`,
		"nomad_leaf_reloads_total"+labels+`,result="ok"} 3`,
		"nomad_leaf_reloads_total"+labels+`,result="error"} 4`,
		"nomad_leaf_signal_kills_total"+labels+"} 5",
		"nomad_leaf_consul_servers 2")
}

func TestNodeIsNotReadyUntilItSaysSo(t *testing.T) {
	m := New()
	wantLines(t, m.Text(Snapshot{}, time.Now()), "nomad_leaf_ready 0")
	wantLines(t, m.Text(Snapshot{Ready: true}, time.Now()), "nomad_leaf_ready 1")
}

func TestNothingExpiresForStoppedOrStartingTasks(t *testing.T) {
	text := string(scrape(time.Now(), Task{AllocID: "ended", Stopped: true, NotAfter: time.Now()}, Task{AllocID: "starting"}))
	if strings.Contains(text, `"ended"`) || strings.Contains(text, "expiry_seconds{") {
		t.Errorf("these would raise false alerts:\n%s", text)
	}
}

func TestTextFromJobsStaysInItsLabel(t *testing.T) {
	text := scrape(time.Now(), Task{JobID: "a\"} 1\nforged{x=\"\\", Name: "\x1b[2J\xff日本"})
	wantLines(t, text, `nomad_leaf_certificate_failing{namespace="",job_id="a\"} 1\nforged{x=\"\\",task="�[2J�日本",alloc_id="",service=""} 0`)
}

func TestObservations(t *testing.T) {
	m := New()
	m.ObserveIssue(100*time.Millisecond, nil)
	m.ObserveIssue(400*time.Millisecond, nil)
	m.ObserveIssue(time.Hour, errors.New("no leader"))
	m.ObserveStart(time.Second)
	m.CountRequest("sign", nil)
	m.CountRequest("sign", nil)
	m.CountRequest("roots", errors.New("refused"))
	wantLines(t, m.Text(Snapshot{}, time.Now()),
		`nomad_leaf_issue_duration_seconds_bucket{result="ok",le="0.05"} 0`,
		`nomad_leaf_issue_duration_seconds_bucket{result="ok",le="0.1"} 1`,
		`nomad_leaf_issue_duration_seconds_bucket{result="ok",le="0.5"} 2`,
		`nomad_leaf_issue_duration_seconds_sum{result="ok"} 0.5`,
		`nomad_leaf_issue_duration_seconds_bucket{result="error",le="120"} 0`,
		`nomad_leaf_issue_duration_seconds_bucket{result="error",le="+Inf"} 1`,
		`nomad_leaf_start_duration_seconds_count 1`,
		`nomad_leaf_consul_requests_total{operation="sign",result="ok"} 2`,
		`nomad_leaf_consul_requests_total{operation="roots",result="error"} 1`)
}

type logLines chan string

func (l logLines) Write(line []byte) (int, error) {
	l <- string(line)
	return len(line), nil
}

func (l logLines) wantNext(t *testing.T, want string) {
	t.Helper()
	select {
	case line := <-l:
		if !strings.Contains(line, want) {
			t.Fatalf("logged %q, want %q", line, want)
		}
	case <-time.After(30 * time.Second):
		t.Fatalf("never logged %q", want)
	}
}

func TestTakenPortIsLoggedThenUsedOnceFree(t *testing.T) {
	holder, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	address, logged := holder.Addr().String(), make(logLines, 100)
	ctx, cancel := context.WithCancel(t.Context())
	var wg sync.WaitGroup
	defer wg.Wait()
	defer cancel()
	wg.Go(func() {
		New().Serve(ctx, address, func() Snapshot { return Snapshot{Servers: 2} }, hclog.New(&hclog.LoggerOptions{Output: logged}))
	})

	logged.wantNext(t, "address already in use")
	if err := holder.Close(); err != nil {
		t.Fatal(err)
	}
	logged.wantNext(t, "serving metrics")

	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+address+"/metrics", nil)
	if err != nil {
		t.Fatal(err)
	}
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	if err != nil {
		t.Fatal(err)
	}
	wantLines(t, text, "nomad_leaf_consul_servers 2")
}

func TestProxySeries(t *testing.T) {
	now := time.Now()
	// Two upstreams of one name, which differ in their gateways, are one series.
	routes := []mesh.Route{{Destination: mesh.Destination{Name: "db"}}, {Destination: mesh.Destination{Name: "db", MeshGateway: mesh.GatewayLocal}}}
	up := &mesh.Status{ConfirmedAt: now.Add(-time.Minute), Snapshot: mesh.Snapshot{Routes: routes}, Report: &mesh.Report{Upstreams: map[string]mesh.Counters{
		"db": {OverLimit: 2, Requests: &mesh.Requests{Classes: [5]uint64{0, 4, 0, 0, 1}, Durations: [12]uint64{1, 0, 3}, Seconds: 90}},
	}}}
	text := scrape(now, Task{Name: "up", Proxy: up}, Task{Name: "down", Proxy: &mesh.Status{}}, Task{Name: "none"})
	labels := func(task string) string { return `{namespace="",job_id="",task="` + task + `",alloc_id="",service=""` }
	wantLines(t, text, "nomad_leaf_proxy_up"+labels("up")+"} 1", "nomad_leaf_proxy_up"+labels("down")+"} 0",
		"nomad_leaf_proxy_snapshot_age_seconds"+labels("up")+"} 60",
		"nomad_leaf_proxy_connections_total"+labels("up")+`,listener="upstream",upstream="db",result="over_limit"} 2`)
	db := labels("up") + `,listener="upstream",upstream="db"`
	const duration = "nomad_leaf_proxy_request_duration_seconds"
	wantLines(t, text, "nomad_leaf_proxy_requests_total"+db+`,class="5xx"} 1`, duration+"_sum"+db+"} 90",
		duration+"_bucket"+db+`,le="0.005"} 1`, duration+"_bucket"+db+`,le="60"} 4`, duration+"_bucket"+db+`,le="+Inf"} 5`)
	for series, want := range map[string]int{"up{": 2, "instances{": 1, "restarts_total{": 1, "open_connections{": 1} {
		if got := bytes.Count(text, []byte("nomad_leaf_proxy_"+series)); got != want {
			t.Errorf("there are %d series of %s, want %d", got, series, want)
		}
	}
}

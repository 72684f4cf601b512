// Package metrics serves the plugin's metrics in Prometheus's text format.
//
// A task's series are computed from a Snapshot at each scrape, so they cannot
// outlive it.
package metrics

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/version"
)

const (
	resultOK    = "ok"
	resultError = "error"
)

// Snapshot is the state of the node at one scrape.
type Snapshot struct {
	Ready, Impaired bool
	// Servers counts the servers that the issuer can reach.
	Servers int
	Tasks   []Task
}

// Task is one task. A stopped one has no series, and neither has a zero time.
type Task struct {
	Namespace, JobID, Name, AllocID, Service string

	NotAfter, NotifiedNotAfter, NextRenewal time.Time
	Failing, Stopped                        bool
	Renewals, Reloads                       Counts
	SignalKills                             uint64
	// Checked is set for a task with a reload_check, of its own or for a sibling.
	Checked, CheckFailing bool
	// Proxy is nil for a task without one.
	Proxy *mesh.Status
}

// Counts are attempts by result.
type Counts struct{ OK, Failed uint64 }

// Metrics holds the counters and histograms. It is safe for concurrent use.
type Metrics struct {
	mu           sync.Mutex
	issued       histogram
	failedIssues histogram
	starts       histogram
	requests     map[string]Counts
}

// New returns metrics that have counted nothing.
func New() *Metrics { return &Metrics{requests: map[string]Counts{}} }

// ObserveIssue records one attempt to obtain a certificate.
func (m *Metrics) ObserveIssue(took time.Duration, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if err != nil {
		m.failedIssues.observe(took)
	} else {
		m.issued.observe(took)
	}
}

// ObserveStart records how long a task took to start.
func (m *Metrics) ObserveStart(took time.Duration) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.starts.observe(took)
}

// CountRequest records one request to Consul.
func (m *Metrics) CountRequest(operation string, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	counts := m.requests[operation]
	if err != nil {
		counts.Failed++
	} else {
		counts.OK++
	}
	m.requests[operation] = counts
}

// Text returns the page that a scrape at the given time would get.
func (m *Metrics) Text(node Snapshot, now time.Time) []byte {
	var p page
	p.family("nomad_leaf_build_info", gauge, "Always 1, with the plugin's version as a label.")
	p.sample(1, label{"version", version.String()})
	p.family("nomad_leaf_consul_servers", gauge, "Consul servers that the servers issuer can reach.")
	p.sample(float64(node.Servers))
	p.family("nomad_leaf_ready", gauge, "1 while the driver reports itself healthy to Nomad.")
	p.sample(oneIf(node.Ready))
	p.family("nomad_leaf_impaired", gauge, "1 while the driver is healthy, but some tasks cannot start or renew.")
	p.sample(oneIf(node.Impaired))
	m.writeObserved(&p)
	writeTasks(&p, node.Tasks, now)
	return p.Bytes()
}

func (m *Metrics) writeObserved(p *page) {
	m.mu.Lock()
	defer m.mu.Unlock()
	p.family("nomad_leaf_consul_requests_total", counter, "Requests to Consul.")
	for _, operation := range slices.Sorted(maps.Keys(m.requests)) {
		writeCounts(p, m.requests[operation], label{"operation", operation})
	}
	p.family("nomad_leaf_issue_duration_seconds", buckets, "Time taken by one attempt to obtain a certificate.")
	m.issued.write(p, label{"result", resultOK})
	m.failedIssues.write(p, label{"result", resultError})
	p.family("nomad_leaf_start_duration_seconds", buckets, "Time from Nomad's request to a started task.")
	m.starts.write(p)
}

func writeTasks(p *page, all []Task, now time.Time) {
	tasks := slices.DeleteFunc(slices.Clone(all), func(s Task) bool { return s.Stopped })
	slices.SortFunc(tasks, func(a, b Task) int {
		return cmp.Or(cmp.Compare(a.AllocID, b.AllocID), cmp.Compare(a.Name, b.Name))
	})
	secondsUntil := func(name, help string, when func(Task) time.Time) {
		p.family(name, gauge, help)
		for _, s := range tasks {
			if t := when(s); !t.IsZero() {
				p.sample(t.Sub(now).Round(time.Millisecond).Seconds(), taskLabels(s)...)
			}
		}
	}
	secondsUntil("nomad_leaf_certificate_expiry_seconds", "Time until the certificate on disk expires.",
		func(s Task) time.Time { return s.NotAfter })
	secondsUntil("nomad_leaf_certificate_told_expiry_seconds", "Time until the certificate that the task's program last loaded expires.",
		func(s Task) time.Time { return s.NotifiedNotAfter })
	secondsUntil("nomad_leaf_certificate_next_renewal_seconds", "Time until the next attempt to renew.",
		func(s Task) time.Time { return s.NextRenewal })

	p.family("nomad_leaf_certificate_failing", gauge, "1 while renewing, writing, reloading or the proxy keeps failing.")
	for _, s := range tasks {
		p.sample(oneIf(s.Failing), taskLabels(s)...)
	}
	p.family("nomad_leaf_renewals_total", counter, "Attempts to renew the task's certificate.")
	for _, s := range tasks {
		writeCounts(p, s.Renewals, taskLabels(s)...)
	}
	p.family("nomad_leaf_reloads_total", counter, "Attempts to reload the task, or a sibling, after its files changed.")
	for _, s := range tasks {
		writeCounts(p, s.Reloads, taskLabels(s)...)
	}
	p.family("nomad_leaf_signal_kills_total", counter, "Times that the reload signal killed the task's program.")
	for _, s := range tasks {
		p.sample(float64(s.SignalKills), taskLabels(s)...)
	}
	p.family("nomad_leaf_reload_check_failing", gauge, "1 while the task's program, or a sibling's, does not serve the certificate in its files.")
	for _, s := range tasks {
		if s.Checked {
			p.sample(oneIf(s.CheckFailing), taskLabels(s)...)
		}
	}
	writeProxies(p, slices.DeleteFunc(tasks, func(s Task) bool { return s.Proxy == nil }), now)
}

func oneIf(condition bool) float64 {
	if condition {
		return 1
	}
	return 0
}

// taskLabels says job_id, because Prometheus keeps the label job for itself.
func taskLabels(s Task) []label {
	return []label{{"namespace", s.Namespace}, {"job_id", s.JobID}, {"task", s.Name}, {"alloc_id", s.AllocID}, {"service", s.Service}}
}

func writeCounts(p *page, counts Counts, labels ...label) {
	p.sample(float64(counts.OK), with(labels, "result", resultOK)...)
	p.sample(float64(counts.Failed), with(labels, "result", resultError)...)
}

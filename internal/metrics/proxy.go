package metrics

import (
	"maps"
	"slices"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
)

// writeProxies has series for each listener, and none for each caller, whose number
// nothing bounds.
func writeProxies(p *page, tasks []Task, now time.Time) {
	p.family("nomad_leaf_proxy_up", gauge, "1 if the task's proxy answered this scrape.")
	for _, s := range tasks {
		p.sample(oneIf(s.Proxy.Report != nil), taskLabels(s)...)
	}
	p.family("nomad_leaf_proxy_snapshot_age_seconds", gauge, "Time since Consul last confirmed the proxy's rules.")
	for _, s := range tasks {
		if at := s.Proxy.ConfirmedAt; !at.IsZero() {
			p.sample(now.Sub(at).Round(time.Millisecond).Seconds(), taskLabels(s)...)
		}
	}
	p.family("nomad_leaf_proxy_instances", gauge, "Healthy instances of an upstream, with those to fail over to.")
	for _, s := range tasks {
		instances := map[string]int{}
		for _, route := range s.Proxy.Snapshot.Routes {
			count := 0
			for _, target := range route.AllTargets() {
				count += len(target.Instances)
			}
			instances[route.Destination.String()] = count
		}
		for _, name := range slices.Sorted(maps.Keys(instances)) {
			p.sample(float64(instances[name]), with(taskLabels(s), "upstream", name)...)
		}
	}

	tasks = slices.DeleteFunc(tasks, func(s Task) bool { return s.Proxy.Report == nil })
	p.family("nomad_leaf_proxy_restarts_total", counter, "Times that the task's proxy died and was started again.")
	for _, s := range tasks {
		p.sample(float64(s.Proxy.Report.Restarts), taskLabels(s)...)
	}
	p.family("nomad_leaf_proxy_max_connections", gauge, "The cap on the proxy's connections, which follows from the task's memory.")
	for _, s := range tasks {
		p.sample(float64(s.Proxy.Report.MaxConnections), taskLabels(s)...)
	}
	p.family("nomad_leaf_proxy_open_connections", gauge, "Connections that the proxy is carrying.")
	eachListener(tasks, func(c mesh.Counters, labels []label) { p.sample(float64(c.Open), labels...) })
	p.family("nomad_leaf_proxy_connections_total", counter, "Connections, or requests for exposed paths, by what became of them.")
	eachListener(tasks, func(c mesh.Counters, labels []label) {
		p.sample(float64(c.OK), with(labels, "result", resultOK)...)
		p.sample(float64(c.Denied), with(labels, "result", "denied")...)
		p.sample(float64(c.Failed), with(labels, "result", resultError)...)
		p.sample(float64(c.OverLimit), with(labels, "result", "over_limit")...)
	})
	p.family("nomad_leaf_proxy_bytes_total", counter, "Payload received from the mesh, and sent to it.")
	eachListener(tasks, func(c mesh.Counters, labels []label) {
		p.sample(float64(c.Received), with(labels, "direction", "received")...)
		p.sample(float64(c.Sent), with(labels, "direction", "sent")...)
	})
	writeRequests(p, tasks)
}

// writeRequests has series only for the listeners that have had an HTTP request.
func writeRequests(p *page, tasks []Task) {
	family := func(name string, typ familyType, help string, write func(mesh.Requests, []label)) {
		p.family(name, typ, help)
		eachListener(tasks, func(c mesh.Counters, labels []label) {
			if c.Requests != nil {
				write(*c.Requests, labels)
			}
		})
	}
	family("nomad_leaf_proxy_open_requests", gauge, "HTTP requests and WebSockets that the proxy is carrying.", func(r mesh.Requests, labels []label) {
		p.sample(float64(r.Open), labels...)
	})
	family("nomad_leaf_proxy_requests_total", counter, "HTTP requests that have ended, by the class of their status.", func(r mesh.Requests, labels []label) {
		for i, count := range r.Classes {
			p.sample(float64(count), with(labels, "class", mesh.ClassName(i))...)
		}
	})
	family("nomad_leaf_proxy_request_errors_total", counter, "HTTP requests that the proxy itself answered or cut, by why.", func(r mesh.Requests, labels []label) {
		p.sample(float64(r.Denied), with(labels, "result", "denied")...)
		p.sample(float64(r.Failed), with(labels, "result", resultError)...)
		p.sample(float64(r.OverLimit), with(labels, "result", "over_limit")...)
	})
	family("nomad_leaf_proxy_request_duration_seconds", buckets, "Time from the head of a request to the end of its response.", func(r mesh.Requests, labels []label) {
		var atMost [len(r.Durations)]uint64
		for i, count := range r.Durations {
			atMost[i] = atMost[max(i-1, 0)] + count
		}
		bounds := mesh.DurationBounds()
		p.histogram(bounds[:], atMost[:], r.Ended(), r.Seconds, labels)
	})
	family("nomad_leaf_proxy_retries_total", counter, "Requests that were repeated because their route allows it.", func(r mesh.Requests, labels []label) {
		p.sample(float64(r.Retries), labels...)
	})
	family("nomad_leaf_proxy_ejections_total", counter, "Times that an instance was ejected because its requests kept failing.", func(r mesh.Requests, labels []label) {
		p.sample(float64(r.Ejections), labels...)
	})
}

func eachListener(tasks []Task, write func(mesh.Counters, []label)) {
	for _, s := range tasks {
		labels := func(listener, upstream string) []label {
			return with(with(taskLabels(s), "listener", listener), "upstream", upstream)
		}
		report, listeners := s.Proxy.Report, s.Proxy.Snapshot.Listeners
		if listeners.Inbound != nil {
			write(report.Inbound, labels("inbound", ""))
		}
		if len(listeners.Exposed) > 0 {
			write(report.Exposed, labels("expose", ""))
		}
		for _, name := range slices.Sorted(maps.Keys(report.Upstreams)) {
			write(report.Upstreams[name], labels("upstream", name))
		}
	}
}

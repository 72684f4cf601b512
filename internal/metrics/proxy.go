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
			for _, target := range route.Targets {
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

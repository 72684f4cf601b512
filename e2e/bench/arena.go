package main

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// arena is a Consul server and client agent, a Nomad server, and a Nomad client
// for each kind that its contenders need.
type arena struct {
	*cluster.Cluster
	bench *bench
	// Both are by contender.client. metrics holds the plugin's address.
	clients map[string]*cluster.NomadAgent
	metrics map[string]string
	// grpcPort is the Consul agent's, for Envoy.
	grpcPort int
	// noLogs runs each task without Nomad's log collector.
	noLogs bool
}

// newArena starts all but the Nomad clients.
func (b *bench) newArena(t cluster.TB) *arena {
	c := cluster.New(t)
	// Mounts propagate, as under systemd, whatever this host does. That costs more.
	testkit.Must(t, syscall.Mount(c.Dir, c.Dir, "", syscall.MS_BIND, ""))
	testkit.Must(t, syscall.Mount("", c.Dir, "", syscall.MS_PRIVATE, ""))
	testkit.Must(t, syscall.Mount("", c.Dir, "", syscall.MS_SHARED, ""))
	c.AddConsul(t, cluster.ConsulConfig{Server: true})
	grpcPort := cluster.FreePort(t)
	c.AddConsul(t, cluster.ConsulConfig{HCL: fmt.Sprintf("ports { grpc = %d }", grpcPort)})
	c.AddNomad(t, cluster.NomadConfig{Server: true})
	c.ConsulAgent.WaitReady(t)
	c.Server.WaitReady(t)
	return &arena{Cluster: c, bench: b, grpcPort: grpcPort, clients: map[string]*cluster.NomadAgent{}, metrics: map[string]string{}}
}

func (b *bench) arenaFor(t cluster.TB, contenders ...contender) *arena {
	a := b.newArena(t)
	for _, c := range contenders {
		if a.clients[c.client()] == nil {
			a.addClient(t, c, cluster.NomadConfig{})
		}
	}
	return a
}

func (a *arena) addClient(t cluster.TB, c contender, settings cluster.NomadConfig) {
	name := c.client()
	a.metrics[name] = fmt.Sprint("127.0.0.1:", cluster.FreePort(t))
	// In memory, as the default under /run is. The cluster unmounts it.
	stateDir := filepath.Join(a.Dir, "state-"+name)
	testkit.Must(t, os.Mkdir(stateDir, 0o700))
	testkit.Must(t, syscall.Mount("tmpfs", stateDir, "tmpfs", 0, "mode=0700"))
	settings.HCL += c.clientHCL
	settings.Plugin += fmt.Sprintf(`
		state_dir       = %q
		issuer          = %q
		rotation_window = "0s"
		metrics_address = %q`, stateDir, c.issuer, a.metrics[name])
	if c.released {
		settings.PluginBinary = cluster.FirstRelease(t)
	}
	a.clients[name] = a.AddNomad(t, settings)
	a.clients[name].WaitReady(t)
}

// batch is one job whose tasks have all started.
type batch struct {
	job   *cluster.Job
	tasks []*cluster.Task
	// took runs from the first task's "Received" to the last one's "Started".
	took time.Duration
}

func (a *arena) launch(t cluster.TB, c contender, count int) batch {
	a.bench.jobs++
	job := a.Run(t, c.job(fmt.Sprint("job", a.bench.jobs), a.clients[c.client()].Name, count, !a.noLogs))

	// The summary is cheap, and a blocking query takes no time from the start.
	query := &nomad.QueryOptions{WaitTime: 10 * time.Second}
	cluster.Within(t, 10*time.Minute, fmt.Sprintf("%d tasks of %s", count, c.name), func() error {
		summary, meta, err := a.Nomad.Jobs().Summary(job.ID, query)
		if err != nil {
			return err
		}
		query.WaitIndex = meta.LastIndex
		switch group := summary.Summary["g"]; {
		case group.Failed > 0:
			return cluster.GiveUp(fmt.Errorf("%d failed", group.Failed))
		case group.Running < count:
			return fmt.Errorf("%d run", group.Running)
		}
		return nil
	})

	allocs, _, err := a.Nomad.Jobs().Allocations(job.ID, false, nil)
	testkit.Must(t, err)
	var received, started []time.Time
	for _, alloc := range allocs {
		received = append(received, latest(t, alloc.TaskStates["t"], nomad.TaskReceived))
		started = append(started, latest(t, alloc.TaskStates["t"], nomad.TaskStarted))
	}
	took := slices.MaxFunc(started, time.Time.Compare).Sub(slices.MinFunc(received, time.Time.Compare))
	return batch{job: job, tasks: job.Tasks(t, "t", count), took: took}
}

// latest returns the time, by the client's clock, of the last event of a type.
func latest(t cluster.TB, state *nomad.TaskState, eventType string) time.Time {
	for _, event := range slices.Backward(state.Events) {
		if event.Type == eventType {
			return time.Unix(0, event.Time)
		}
	}
	t.Fatalf("the task has no %q event", eventType)
	return time.Time{}
}

func milliseconds(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }

package main

import (
	"syscall"
	"time"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
)

func (b *bench) start(t cluster.TB) {
	oneTask := measure{`"Received" to "Started", one task`, "ms", []goal{
		{bothIssuers, threeTemplates.name, 0.45},
		{bothIssuers, rawExec.name, 0.75},
	}}
	a := b.arenaFor(t, field...)
	for _, c := range field {
		a.launch(t, c, 1).job.Stop(t) // unmeasured: a client's first start also fills caches
	}
	b.interleave(field, func(c contender) {
		started := a.launch(t, c, 1)
		b.report.add(t, oneTask, c.name, milliseconds(started.took))
		started.job.Stop(t)
	})
}

func (b *bench) restart(t cluster.TB) {
	a := b.arenaFor(t, field...)
	tasks := map[string]*cluster.Task{}
	for _, c := range field {
		tasks[c.name] = a.launch(t, c, 1).tasks[0]
	}
	for _, consul := range []struct {
		state  string
		signal syscall.Signal
	}{{"up", syscall.SIGCONT}, {"hanging", syscall.SIGSTOP}, {"down", syscall.SIGKILL}} {
		a.ConsulAgent.Signal(t, consul.signal)
		a.ConsulServers[0].Signal(t, consul.signal)
		restart := measure{`Restart, "Terminated" to "Started", Consul ` + consul.state, "ms", []goal{{bothIssuers, rawExec.name, 0.75}}}
		b.interleave(field, func(c contender) {
			b.report.add(t, restart, c.name, milliseconds(timeRestart(t, tasks[c.name])))
		})
	}
}

func timeRestart(t cluster.TB, task *cluster.Task) time.Duration {
	task.Restart(t)
	state := task.State(t)
	return latest(t, state, nomad.TaskStarted).Sub(latest(t, state, nomad.TaskTerminated))
}

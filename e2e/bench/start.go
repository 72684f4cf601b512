package main

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"syscall"
	"time"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func (b *bench) start(t cluster.TB) {
	oneTask := measure{`"Received" to "Started", one task`, "ms", []goal{
		{bothIssuers, threeTemplates.name, 0.45},
		{bothIssuers, rawExec.name, 0.75},
	}}
	starters := append([]contender{releaseAgent, releaseServers}, field...)
	a := b.arenaFor(t, starters...)
	for _, c := range starters {
		a.launch(t, c, 1).job.Stop(t) // unmeasured: a client's first start also fills caches
	}
	inDriver := measure{"Of that start, the time inside the driver, Consul's signing included", "ms", []goal{
		{[]contender{leafAgent}, releaseAgent.name, 0.5},
		{[]contender{leafServers}, releaseServers.name, 0.5},
	}}
	b.interleave(starters, func(c contender) {
		before := a.secondsInStarts(t, c)
		started := a.launch(t, c, 1)
		b.report.add(t, oneTask, c.name, milliseconds(started.took))
		if c.isLeaf() {
			b.report.add(t, inDriver, c.name, 1000*(a.secondsInStarts(t, c)-before))
		}
		started.job.Stop(t)
	})
}

// secondsInStarts returns the plugin's own total for its starts so far.
func (a *arena) secondsInStarts(t cluster.TB, c contender) (seconds float64) {
	response, err := http.Get("http://" + a.metrics[c.client()] + "/metrics")
	testkit.Must(t, err)
	defer response.Body.Close()
	page, err := io.ReadAll(response.Body)
	testkit.Must(t, err)
	_, rest, _ := strings.Cut(string(page), "\nnomad_leaf_start_duration_seconds_sum ")
	_, err = fmt.Sscan(rest, &seconds)
	testkit.Must(t, err)
	return seconds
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

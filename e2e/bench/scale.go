package main

import (
	"bytes"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/procfs"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/footprint"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

const (
	// settle passes between the last start and a reading of memory.
	settle = 4 * time.Second
	// idleSpan takes in one of the driver's checks of every task's files.
	idleSpan = time.Minute

	// Two connections for each task reach Consul's limit before 100 tasks.
	mostTemplateTasks = 50
	// signingsPerSecond is Consul's default limit for a whole datacenter.
	signingsPerSecond = 50
)

// burst gives each run a new cluster, so that none inherits another's garbage.
func (b *bench) burst(t cluster.TB) {
	allStarted := measure{fmt.Sprintf("%d tasks at once, until all have started", b.burstTasks), "s", []goal{
		{bothIssuers, threeTemplates.name, 0.5},
	}}
	memory := memoryPerTask(fmt.Sprintf("%d at once", b.burstTasks))
	b.interleave(append(slices.Clone(field), leafFiles), func(c contender) {
		within(t, func(t cluster.TB) {
			a := b.arenaFor(t, c)
			before := a.driverMemory(t, c)
			b.report.add(t, allStarted, c.name, a.launch(t, c, b.burstTasks).took.Seconds())
			time.Sleep(settle)
			b.report.add(t, memory, c.name, (a.driverMemory(t, c)-before)/float64(b.burstTasks))
		})
	})
}

func memoryPerTask(when string) measure {
	return measure{"Private memory that the driver adds for each task, " + when, "MiB", []goal{
		{bothIssuers, "", 3},
		{bothIssuers, rawExec.name, 0.2},
		{[]contender{leafFiles}, "", 100.0 / 1024},
	}}
}

// driverMemory returns the private MiB of the plugin and its shims, or of
// raw_exec's executors. Nomad's log collector is the same under any driver.
func (a *arena) driverMemory(t cluster.TB, c contender) (total float64) {
	processes := footprint.Driver(t, a.Cluster, a.clients[c.client()])
	if !c.isLeaf() {
		processes = slices.DeleteFunc(footprint.All(t, a.Cluster), func(p footprint.Process) bool {
			return len(p.Args) < 2 || p.Args[1] != "executor"
		})
	}
	for _, p := range processes {
		total += float64(p.Private) / footprint.MiB
	}
	return total
}

func (b *bench) scale(t cluster.TB) {
	b.interleave([]contender{leafAgent, leafServers, leafPolled, leafFiles, releasePolled, threeTemplates}, func(c contender) {
		within(t, func(t cluster.TB) {
			a := b.arenaFor(t, c)
			a.noLogs = true
			tasks := a.fill(t, c)
			if c.isLeaf() {
				a.measureIdle(t, c, len(tasks))
				a.measureRenewal(t, c, tasks)
			}
		})
	})
}

// fill adds tasks to one node in steps, and measures after each.
func (a *arena) fill(t cluster.TB, c contender) (tasks []*cluster.Task) {
	report, empty, emptyKernel := a.bench.report, a.driverMemory(t, c), kernelMemory(t)
	var perTask []float64
	for _, total := range []int{10, 50, 100, a.bench.scaleTasks} {
		if total <= len(tasks) || total > a.bench.scaleTasks || !c.isLeaf() && total > mostTemplateTasks {
			continue
		}
		added := a.launch(t, c, total-len(tasks))
		tasks = append(tasks, added.tasks...)
		time.Sleep(settle)

		when := fmt.Sprintf("%d on the node", total)
		report.add(t, measure{"Connections to Consul, tasks: " + when, "", []goal{{bothIssuers, "", 10}}}, c.name, a.connections(t, c))
		if total >= min(50, a.bench.scaleTasks) {
			perTask = append(perTask, milliseconds(added.took)/float64(len(added.tasks)))
			report.add(t, measure{title: "Time for each task added, logs disabled, up to " + when, unit: "ms"}, c.name, perTask[len(perTask)-1])
			report.add(t, memoryPerTask(when), c.name, (a.driverMemory(t, c)-empty)/float64(total))
			report.add(t, measure{title: "Kernel memory for each task, Nomad's share included, " + when, unit: "MiB"},
				c.name, (kernelMemory(t)-emptyKernel)/float64(total))
		}
	}
	if len(perTask) > 1 {
		growth := measure{fmt.Sprintf("Time for each task added, up to %d against up to 50", len(tasks)), "times", []goal{{bothIssuers, "", 1.2}}}
		report.add(t, growth, c.name, perTask[len(perTask)-1]/perTask[0])
	}
	return tasks
}

// kernelMemory returns the MiB in the whole machine's unreclaimable slabs, which
// is where mounts are kept.
func kernelMemory(t cluster.TB) float64 {
	proc, err := procfs.NewDefaultFS()
	testkit.Must(t, err)
	memory, err := proc.Meminfo()
	testkit.Must(t, err)
	return float64(*memory.SUnreclaimBytes) / footprint.MiB
}

// connections counts those of the plugin, or for templates of Nomad's client.
func (a *arena) connections(t cluster.TB, c contender) (count float64) {
	pid := a.clients[c.client()].PID()
	if c.isLeaf() {
		pid = a.clients[c.client()].PluginPID(t)
	}
	ports, _, err := read(t, pid).Descriptors()
	testkit.Must(t, err)
	for _, port := range ports {
		suffix := fmt.Sprint(":", port)
		if strings.HasSuffix(a.ConsulAgent.HTTPAddr, suffix) || strings.HasSuffix(a.ConsulServers[0].RPCAddr, suffix) {
			count++
		}
	}
	return count
}

func read(t cluster.TB, pid int) footprint.Process {
	p, err := footprint.Read(pid)
	testkit.Must(t, err)
	return p
}

func (a *arena) measureIdle(t cluster.TB, c contender, tasks int) {
	pid := a.clients[c.client()].PluginPID(t)
	before := read(t, pid)
	time.Sleep(idleSpan)
	after := read(t, pid)

	leaves := []contender{leafAgent, leafServers, leafFiles}
	a.bench.report.add(t, measure{fmt.Sprintf("Resident memory of the idle plugin, %d tasks", tasks), "MiB", []goal{{leaves, "", 64}}},
		c.name, float64(after.Resident)/footprint.MiB)
	a.bench.report.add(t, measure{fmt.Sprintf("Share of a core used by the idle plugin, %d tasks", tasks), "%", []goal{{leaves, "", 1}, {[]contender{leafPolled}, releasePolled.name, 0.4}}},
		c.name, 100*(after.CPUSeconds-before.CPUSeconds)/idleSpan.Seconds())
}

func (a *arena) measureRenewal(t cluster.TB, c contender, tasks []*cluster.Task) {
	old := map[string][]byte{}
	for _, task := range tasks {
		path := task.Path("secrets/" + c.certFile)
		chain, err := os.ReadFile(path)
		testkit.Must(t, err)
		old[path] = chain
	}
	began := time.Now()
	a.RotateCA(t)
	for ; len(old) > 0; time.Sleep(100 * time.Millisecond) {
		maps.DeleteFunc(old, func(path string, chain []byte) bool {
			now, err := os.ReadFile(path)
			return err == nil && !bytes.Equal(now, chain)
		})
		if time.Since(began) > 10*time.Minute {
			t.Fatalf("%s: %d of %d certificates were not renewed", c.name, len(old), len(tasks))
		}
	}

	// The agent adds up to 30 s of its own, so the goal is the servers issuer's.
	const floor = "Consul's signing limit"
	renewal := measure{fmt.Sprintf("CA rotation to %d new certificates", len(tasks)), "s", []goal{{[]contender{leafServers, leafFiles}, floor, 1.3}}}
	a.bench.report.add(t, renewal, c.name, time.Since(began).Seconds())
	if c == leafServers {
		a.bench.report.add(t, renewal, floor, float64(len(tasks))/signingsPerSecond)
	}
}

// Command bench measures the driver beside raw_exec, template blocks, Consul's built-in
// proxy, HAProxy and its own first release, on real agents and in one run.
// docs/performance.md describes the method. A missed goal is reported, and is not a failure.
package main

import (
	"cmp"
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

type scenario struct {
	name   string
	rounds int
	run    func(*bench, cluster.TB)
}

var scenarios = []scenario{
	{"start", 15, (*bench).start},
	{"restart", 7, (*bench).restart},
	{"burst", 3, (*bench).burst},
	{"rotation", 3, (*bench).rotation},
	{"scale", 1, (*bench).scale},
	{"proxy", 5, (*bench).proxy},
	{"connections", 3, (*bench).connections},
	{"http", 5, (*bench).http},
	{"deny", 7, (*bench).deny},
}

type bench struct {
	report     *report
	rounds     int
	burstTasks int
	scaleTasks int
	jobs       int
}

func main() {
	var names []string
	for _, s := range scenarios {
		names = append(names, s.name)
	}
	b := &bench{}
	only := flag.String("only", strings.Join(names, ","), "the `scenarios` to run")
	rounds := flag.Int("rounds", 0, "rounds of each scenario (default: each one's own)")
	out := flag.String("out", "bin/bench", "the `directory` for bench.json and bench.svg")
	flag.IntVar(&b.burstTasks, "burst-tasks", 50, "tasks started at once in the burst scenario")
	flag.IntVar(&b.scaleTasks, "scale-tasks", 500, "the most tasks on the node in the scale scenario")
	flag.Parse()

	chosen := strings.Split(*only, ",")
	unknown := slices.ContainsFunc(chosen, func(name string) bool { return !slices.Contains(names, name) })
	if unknown || flag.NArg() > 0 || *rounds < 0 || b.burstTasks < 1 || b.scaleTasks < 1 {
		flag.Usage()
		os.Exit(2)
	}

	cluster.Program(func(t cluster.TB) {
		if os.Geteuid() != 0 {
			t.Fatalf("run the benchmark as root: other users get neither cgroups nor a user for each task")
		}
		b.report = newReport(t)
		for _, s := range scenarios {
			if !slices.Contains(chosen, s.name) {
				continue
			}
			b.rounds = cmp.Or(*rounds, s.rounds)
			t.Logf("== %s (rounds: %d)", s.name, b.rounds)
			began := time.Now()
			within(t, func(t cluster.TB) { s.run(b, t) })
			t.Logf("== %s took %s", s.name, time.Since(began).Round(time.Second))
			testkit.Must(t, b.report.save(*out)) // now, so that a later failure loses nothing
		}
		testkit.Must(t, b.report.print(os.Stdout))
		fmt.Printf("\nWrote %[1]s/bench.json and %[1]s/bench.svg\n", *out)
	})
}

// interleave runs each contender once in every round. The order shifts, so that
// none is always the first, or always follows the same other.
func (b *bench) interleave(contenders []contender, run func(contender)) {
	for round := range b.rounds {
		for i := range contenders {
			if round/len(contenders)%2 == 1 {
				i = len(contenders) - 1 - i
			}
			run(contenders[(i+round)%len(contenders)])
		}
	}
}

// scope is a TB with cleanups of its own.
type scope struct {
	cluster.TB
	cleanups []func()
}

func (s *scope) Cleanup(f func()) { s.cleanups = append(s.cleanups, f) }

// within ends the clusters and jobs that body starts as soon as it returns.
func within(t cluster.TB, body func(cluster.TB)) {
	s := &scope{TB: t}
	defer func() {
		for _, cleanup := range slices.Backward(s.cleanups) {
			cleanup()
		}
	}()
	body(s)
}

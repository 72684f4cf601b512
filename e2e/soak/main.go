// Command soak runs tasks and the mesh's traffic through a seeded series
// of faults, while a checker outside the driver counts broken promises. It
// fails unless every count is zero. docs/soak.md describes the method.
package main

import (
	"context"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"sync"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
)

// options are the command's flags.
type options struct {
	duration   time.Duration
	seed       uint64
	issuer, ca string
}

// shortLeaves needs the servers issuer, since Consul's agent would re-sign them in a loop.
func (o options) shortLeaves() bool { return o.issuer == "servers" && o.ca == "consul" }

func main() {
	var o options
	flag.DurationVar(&o.duration, "duration", 30*time.Minute, "how long to inject faults; every kind is injected at least once")
	flag.Uint64Var(&o.seed, "seed", 0, "repeat the faults of an earlier run (default: a new seed)")
	flag.StringVar(&o.issuer, "issuer", "servers", "the plugin's issuer: servers or agent")
	flag.StringVar(&o.ca, "ca", "consul", "the CA: consul or vault")
	flag.Parse()
	if flag.NArg() > 0 || o.issuer != "servers" && o.issuer != "agent" || o.ca != "consul" && o.ca != "vault" {
		flag.Usage()
		os.Exit(2)
	}
	if o.seed == 0 {
		o.seed = 1 + rand.Uint64N(1e9)
	}

	cluster.Program(func(t cluster.TB) {
		if os.Geteuid() != 0 {
			t.Fatalf("run the soak as root: its hosts are network namespaces")
		}
		t.Logf("Seed %d, for %s. Starting three Consul servers, a Nomad server and two clients.", o.seed, o.duration)
		soak(t, o)
	})
}

func soak(t cluster.TB, o options) {
	w := newWorld(t, o)
	ctx, stopChecker := context.WithCancel(context.Background())
	var wg sync.WaitGroup
	wg.Go(func() { w.checker.run(ctx) })
	defer wg.Wait()
	defer stopChecker()
	// Deferred, so that a run that cannot go on still says what it had found.
	defer func() { fmt.Printf("\nSeed %d, %d faults: %s", o.seed, w.faults, w.checker.summary()) }()

	for _, n := range w.nodes {
		for _, mode := range modes {
			w.residents = append(w.residents, w.startPeer(t, n, mode))
		}
	}
	before := w.holdings(t)
	w.startMesh(t)
	proxies := w.holdings(t)
	maps.DeleteFunc(proxies, func(pid int, _ holding) bool { _, older := before[pid]; return older })
	stopCalls := w.startCalls()
	defer stopCalls()

	w.injectFaults(t)

	t.Logf("No more faults. Waiting for what is owed, then looking for leaks.")
	w.stopVisitors(t)
	w.checker.awaitCalm()
	stopCalls()
	w.checkGrowth(t, proxies)
	w.stopMesh(t)
	w.checkPluginLasted(t, before)
	w.checkGrowth(t, before)
	for _, p := range w.residents {
		w.stopPeer(t, p)
	}
	w.checkLeftovers(t)
	if err := w.checker.verdict(); err != nil {
		t.Errorf("%v; repeat these faults with -seed %d", err, o.seed)
	}
}

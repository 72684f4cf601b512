// Command soak runs tasks with short-lived certificates through a seeded series
// of faults, while a checker outside the driver counts broken promises. It
// fails unless every count is zero. docs/performance.md describes the method.
package main

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"sync"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
)

func main() {
	duration := flag.Duration("duration", 30*time.Minute, "how long to inject faults; every kind is injected at least once")
	seed := flag.Uint64("seed", 0, "repeat the faults of an earlier run (default: a new seed)")
	flag.Parse()
	if flag.NArg() > 0 {
		flag.Usage()
		os.Exit(2)
	}
	if *seed == 0 {
		*seed = 1 + rand.Uint64N(1e9)
	}

	cluster.Program(func(t cluster.TB) {
		if os.Geteuid() != 0 {
			t.Fatalf("run the soak as root: its hosts are network namespaces")
		}
		t.Logf("Seed %d, for %s. Starting three Consul servers, a Nomad server and two clients.", *seed, *duration)
		soak(t, *seed, *duration)
	})
}

func soak(t cluster.TB, seed uint64, duration time.Duration) {
	w := newWorld(t, seed)
	ctx, stopChecker := context.WithCancel(context.Background())
	var wg sync.WaitGroup
	wg.Go(func() { w.checker.run(ctx) })
	defer wg.Wait()
	defer stopChecker()
	// Deferred, so that a run that cannot go on still says what it had found.
	defer func() { fmt.Printf("\nSeed %d, %d faults: %s", seed, w.faults, w.checker.summary()) }()

	for _, n := range w.nodes {
		for _, mode := range modes {
			w.residents = append(w.residents, w.startPeer(t, n, mode))
		}
	}
	before := w.holdings(t)

	w.injectFaults(t, duration)

	t.Logf("No more faults. Waiting for what is owed, then looking for leaks.")
	w.stopVisitors(t)
	w.checker.awaitCalm()
	w.checkGrowth(t, before)
	for _, p := range w.residents {
		w.stopPeer(t, p)
	}
	w.checkLeftovers(t)
	if err := w.checker.verdict(); err != nil {
		t.Errorf("%v; repeat these faults with -seed %d", err, seed)
	}
}

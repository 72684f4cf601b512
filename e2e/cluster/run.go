package cluster

import (
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
)

// TB is the part of testing.TB that this package needs. Program supplies one
// outside tests.
type TB interface {
	Helper()
	Logf(format string, args ...any)
	Errorf(format string, args ...any)
	Fatalf(format string, args ...any)
	Failed() bool
	Cleanup(func())
}

// Main runs a package's tests, ends its shared clusters, and exits.
func Main(m interface{ Run() int }) {
	os.Exit(max(m.Run(), closeAll()))
}

// Program runs the body of a plain program as a test would be run, and exits.
// Logf writes to standard error.
func Program(body func(TB)) {
	p := &program{}
	runUntilFatal(func() { body(p) })
	for f := p.nextCleanup(); f != nil; f = p.nextCleanup() {
		runUntilFatal(f)
	}
	status := closeAll()
	if p.Failed() {
		status = 1
	}
	os.Exit(status)
}

func runUntilFatal(f func()) {
	var wg sync.WaitGroup
	wg.Go(f)
	wg.Wait()
}

type program struct {
	failed   atomic.Bool
	mu       sync.Mutex
	cleanups []func()
}

func (p *program) Helper()      {}
func (p *program) Failed() bool { return p.failed.Load() }

func (p *program) Logf(format string, args ...any) {
	if !interrupted.Load() { // what fails while the agents are being ended is no news
		fmt.Fprintf(os.Stderr, format+"\n", args...)
	}
}

func (p *program) Errorf(format string, args ...any) {
	p.Logf("Error: "+format, args...)
	p.failed.Store(true)
}

func (p *program) Fatalf(format string, args ...any) {
	p.Errorf(format, args...)
	runtime.Goexit()
}

func (p *program) Cleanup(f func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.cleanups = append(p.cleanups, f)
}

func (p *program) nextCleanup() func() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.cleanups) == 0 {
		return nil
	}
	f := p.cleanups[len(p.cleanups)-1]
	p.cleanups = p.cleanups[:len(p.cleanups)-1]
	return f
}

var (
	interrupted atomic.Bool
	clustersMu  sync.Mutex
	clusters    []*Cluster
)

// track makes an interrupt wait for c's end. The keeper would clean up anyway,
// but only after the shell's prompt had come back.
func track(c *Cluster) {
	clustersMu.Lock()
	defer clustersMu.Unlock()
	if clusters = append(clusters, c); len(clusters) > 1 {
		return
	}
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	go func() {
		<-signals
		interrupted.Store(true)
		fmt.Fprintln(os.Stderr, "\nStopping the cluster.")
		closeAll()
		os.Exit(130)
	}()
}

func closeAll() (status int) {
	clustersMu.Lock()
	all := slices.Clone(clusters)
	clustersMu.Unlock()
	for _, c := range all {
		if err := c.close(); err != nil {
			fmt.Fprintln(os.Stderr, err)
			status = 1
		}
	}
	return status
}

// NeedRoot skips the test for other users, or fails it under CI=true.
func NeedRoot(t interface {
	TB
	Skipf(format string, args ...any)
}, why string,
) {
	t.Helper()
	switch {
	case os.Geteuid() == 0:
	case os.Getenv("CI") == "true":
		t.Fatalf("this test needs root (%s), and CI may not skip it", why)
	default:
		t.Skipf("needs root: %s", why)
	}
}

func must(t TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

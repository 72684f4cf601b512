package cluster

import (
	"fmt"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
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

// Main runs a package's tests, ends its shared cluster, and exits.
func Main(m interface{ Run() int }) {
	os.Exit(max(m.Run(), closeCurrent()))
}

// Program runs the body of a plain program as a test would be run, and exits.
// Logf writes to standard error.
func Program(body func(TB)) {
	p := &program{}
	runUntilFatal(func() { body(p) })
	for f := p.nextCleanup(); f != nil; f = p.nextCleanup() {
		runUntilFatal(f)
	}
	status := closeCurrent()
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

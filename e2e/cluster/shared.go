package cluster

import (
	"fmt"
	"os"
	"os/signal"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// current is the latest cluster. A process runs one at a time, since two would
// starve each other on a small machine and share Nomad's cgroups.
var current struct {
	sync.Mutex
	cluster *Cluster
}

// makeRoom ends a shared cluster that no test holds. The caller locks current.
func makeRoom(t TB) {
	t.Helper()
	c := current.cluster
	if c == nil || c.closed.Load() {
		return
	}
	if c.users.Load() > 0 {
		t.Fatalf("another cluster is in use: a test that starts its own must not call t.Parallel, and parallel tests must share one")
	}
	testkit.Must(t, c.close())
}

func closeCurrent() (status int) {
	current.Lock()
	defer current.Unlock()
	if current.cluster == nil {
		return 0
	}
	if err := current.cluster.close(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	return 0
}

var interrupted atomic.Bool

// catchInterrupts makes an interrupt wait for the cluster's end. The keeper
// would clean up anyway, but only after the shell's prompt had come back.
var catchInterrupts = sync.OnceFunc(func() {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	go func() {
		<-signals
		interrupted.Store(true)
		fmt.Fprintln(os.Stderr, "\nStopping the cluster.")
		closeCurrent()
		os.Exit(130)
	}()
})

// Shared is a cluster that a package's tests share. It lasts until a test
// starts another, and is started again if asked for after that. The package's
// TestMain must call Main.
type Shared struct {
	Config Config
	Setup  func(TB, *Cluster) // optional; runs at each start, with the TB of the test that asked

	mu      sync.Mutex
	cluster *Cluster
	broken  bool
}

// Get returns the cluster, starting it if need be, and holds it until t ends.
func (s *Shared) Get(t TB) *Cluster {
	t.Helper()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.broken {
		t.Fatalf("the shared cluster failed to start in another test")
	}
	running := s.hold()
	if !running {
		s.cluster = create(t)
	}
	c := s.cluster
	t.Cleanup(func() {
		if t.Failed() {
			c.printLogs(t)
		}
		c.users.Add(-1)
	})
	if !running {
		s.broken = true // stays so if t fails meanwhile
		c.populate(t, s.Config)
		if s.Setup != nil {
			s.Setup(t, c)
		}
		s.broken = false
	}
	return c
}

// hold counts one more user, and reports false if the cluster is not running.
func (s *Shared) hold() bool {
	current.Lock()
	defer current.Unlock()
	if s.cluster == nil || s.cluster.closed.Load() {
		return false
	}
	s.cluster.users.Add(1)
	return true
}

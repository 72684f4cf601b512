// Package rotate keeps each task's set fresh: it renews the leaf, follows
// Consul's roots, writes the files and tells the programs that read them.
//
// It never stops a task and never gives up. Expiry is judged by the wall clock;
// short delays run on the monotonic one, so that a clock set back cannot
// stretch them.
package rotate

import (
	"context"
	"sync"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const (
	clockCheckInterval = 5 * time.Second
	// clockJump is the smallest step of the wall clock that wakes the rotators.
	clockJump = time.Second
)

// CA is where a node learns Consul's roots.
type CA interface {
	// Roots may answer from a cache.
	Roots(ctx context.Context) (*identity.Roots, error)
	// ConfirmRoots answers from a consistent read that began after the call.
	ConfirmRoots(ctx context.Context) (*identity.Roots, error)
}

// Node is what all of a client's rotators share.
type Node struct {
	ca CA
	// window is the time over which work after a root change is spread.
	window    time.Duration
	wallClock func() time.Time
	ticker    wait.AlignedTicker

	mu       sync.Mutex
	roots    *identity.Roots // as last reported, unconfirmed
	rootsAt  time.Time
	rotators map[*Rotator]struct{}
}

// NewNode returns a node with no rotators. It starts nothing.
func NewNode(ca CA, rotationWindow time.Duration) *Node {
	return &Node{ca: ca, window: rotationWindow, wallClock: time.Now, ticker: wait.NewAlignedTicker(), rotators: map[*Rotator]struct{}{}}
}

func (n *Node) now() time.Time { return n.wallClock().Round(0) }

// Run wakes the rotators after a suspend or a clock jump, neither of which
// their timers notice, until ctx ends.
func (n *Node) Run(ctx context.Context) {
	ticker := time.NewTicker(clockCheckInterval)
	defer ticker.Stop()
	wall, monotonic := n.now(), time.Now()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		if drift := n.now().Sub(wall) - time.Since(monotonic); drift.Abs() >= clockJump {
			wall, monotonic = n.now(), time.Now()
			n.Wake()
		}
	}
}

// RootsChanged passes on what the roots watch saw. Nothing is written on its
// word alone.
func (n *Node) RootsChanged(roots *identity.Roots) {
	n.mu.Lock()
	n.roots, n.rootsAt = roots, time.Now()
	n.mu.Unlock()
	n.Wake()
}

// Wake has every rotator look at the clock again, and those that are backing
// off try again within the rotation window.
func (n *Node) Wake() {
	n.mu.Lock()
	defer n.mu.Unlock()
	for r := range n.rotators {
		r.wake.Notify()
		r.wakeReaders()
	}
}

func (n *Node) reportedRoots() *identity.Roots {
	roots, _ := n.reportedRootsAndAge()
	return roots
}

func (n *Node) reportedRootsAndAge() (*identity.Roots, time.Duration) {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.roots, time.Since(n.rootsAt)
}

func (n *Node) join(r *Rotator) (leave func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.rotators[r] = struct{}{}
	return func() {
		n.mu.Lock()
		defer n.mu.Unlock()
		delete(n.rotators, r)
	}
}

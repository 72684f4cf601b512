// Package rotate keeps each task's bundle fresh: it renews the leaf, follows the
// CA's roots, and passes each change on to the bundle's subscribers.
//
// It never stops a task and never gives up. Expiry is judged by the wall clock.
// Short delays run on the monotonic clock, so that setting the time back cannot
// stretch them.
package rotate

import (
	"context"
	"sync"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const (
	clockCheckInterval = 5 * time.Second
	// clockJump is the smallest step of the wall clock that wakes the rotators.
	clockJump = time.Second
)

// Manager is what all of a node's rotators share.
type Manager struct {
	issuer issuer.Issuer
	// window is the time over which work after a change of roots is spread.
	window    time.Duration
	wallClock func() time.Time
	ticker    wait.AlignedTicker

	mu       sync.Mutex
	roots    *identity.Roots // as last reported, unconfirmed
	rootsAt  time.Time
	rotators map[*Rotator]struct{}
}

// NewManager returns a manager with no rotators. It starts nothing.
func NewManager(from issuer.Issuer, rotationWindow time.Duration) *Manager {
	return &Manager{issuer: from, window: rotationWindow, wallClock: time.Now, ticker: wait.NewAlignedTicker(), rotators: map[*Rotator]struct{}{}}
}

func (m *Manager) now() time.Time { return m.wallClock().Round(0) }

// Run wakes the rotators after a suspend or a clock jump, neither of which
// their timers notice, until ctx ends.
func (m *Manager) Run(ctx context.Context) {
	wall, monotonic := m.now(), time.Now()
	for wait.Sleep(ctx, clockCheckInterval) {
		if drift := m.now().Sub(wall) - time.Since(monotonic); drift.Abs() >= clockJump {
			wall, monotonic = m.now(), time.Now()
			m.Wake()
		}
	}
}

// RootsChanged passes on what the roots watch saw. Nothing is written until a
// consistent read confirms it.
func (m *Manager) RootsChanged(roots *identity.Roots) {
	m.mu.Lock()
	m.roots, m.rootsAt = roots, time.Now()
	m.mu.Unlock()
	m.Wake()
}

// Wake has every rotator look at the clock again, and those that are backing
// off try again within the rotation window.
func (m *Manager) Wake() {
	m.mu.Lock()
	defer m.mu.Unlock()
	for r := range m.rotators {
		r.wake.Notify()
		r.wakeSubscriptions()
	}
}

func (m *Manager) reportedRoots() (roots *identity.Roots, age time.Duration) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.roots, time.Since(m.rootsAt)
}

func (m *Manager) join(r *Rotator) (leave func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.rotators[r] = struct{}{}
	return func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(m.rotators, r)
	}
}

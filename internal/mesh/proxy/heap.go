package proxy

import (
	"cmp"
	"runtime"
	"runtime/metrics"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/forward"
)

// heap is the state of watchHeap.
type heap struct {
	// measuring holds every read of HTTP up while a measurement is due.
	measuring sync.Mutex
	// collectedAt is guarded by it.
	collectedAt time.Time
	dueAt       atomic.Pointer[time.Time]
	full        atomic.Bool
}

// watchHeap keeps the proxy within its memory. A request that is stalled in both directions
// holds five times what others do, and a cap that allowed for that would be of no use. So
// near the limit new requests are refused, and those that have been stalled longest are cut.
func (s *server) watchHeap() {
	const interval, afterCollection = 2 * time.Millisecond, 20 * time.Millisecond
	h := &s.heap
	isDue := func() bool { at := h.dueAt.Load(); return at == nil || time.Now().After(*at) }
	if !isDue() {
		return
	}
	h.measuring.Lock()
	defer h.measuring.Unlock()
	if !isDue() {
		return
	}
	pause, excess := interval, liveMemory()-s.limits.liveMemory
	if excess > 0 {
		runtime.GC() // the figure is from the last collection
		pause, excess = afterCollection, liveMemory()-s.limits.liveMemory
	}
	if h.full.Store(excess > 0); excess > 0 {
		s.cutStalled(int(excess)/s.limits.window + 1)
	}
	h.dueAt.Store(new(time.Now().Add(pause)))
}

// isHeapCrowded reports whether more connections would leave no room for requests.
func (s *server) isHeapCrowded() bool {
	crowded := func() bool { return liveMemory() > s.limits.liveMemory*3/4 }
	s.heap.measuring.Lock()
	defer s.heap.measuring.Unlock()
	if crowded() && time.Since(s.heap.collectedAt) > 100*time.Millisecond {
		runtime.GC()
		s.heap.collectedAt = time.Now()
	}
	return crowded()
}

func liveMemory() int64 {
	samples := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/memory/classes/heap/stacks:bytes"}}
	metrics.Read(samples)
	return int64(samples[0].Value.Uint64() + samples[1].Value.Uint64())
}

func (s *server) cutStalled(count int) {
	type stall struct {
		x       *forward.Exchange
		silence time.Duration
	}
	var stalls []stall
	s.requests.mu.Lock()
	defer s.requests.mu.Unlock()
	for x := range s.requests.open {
		if silence, stalled := x.Stalled(); stalled && x.Cancelled() == nil {
			stalls = append(stalls, stall{x, silence})
		}
	}
	slices.SortFunc(stalls, func(a, b stall) int { return cmp.Compare(b.silence, a.silence) })
	for _, stall := range stalls[:min(count, len(stalls))] {
		stall.x.Cancel(&forward.Failure{Kind: forward.OverLimit, Reason: outOfMemory})
	}
}

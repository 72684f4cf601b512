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

// longStall is how long a request must have been stalled to give way to a new connection.
const longStall = 5 * time.Second

// heap is the state of watchHeap.
type heap struct {
	// measuring holds every read of HTTP up while a measurement is due.
	measuring sync.Mutex
	// collectedAt and found, the memory that was in use then, are guarded by it.
	collectedAt time.Time
	found       int64

	// A measurement is due by the clock, or by the bytes read since the last, since a fast
	// caller can send megabytes between two ticks.
	dueAt      atomic.Pointer[time.Time]
	unmeasured atomic.Int64
	full       atomic.Bool
}

// watchHeap keeps the proxy within its memory. A request that is stalled in both directions
// holds five times what others do, and a cap that allowed for that would be of no use. So
// near the limit new requests are refused, and those that have been stalled longest are cut.
func (s *server) watchHeap(read int) {
	const interval, betweenCollections = 2 * time.Millisecond, 20 * time.Millisecond
	h, limit := &s.heap, s.limits.liveMemory
	isDue := func() bool {
		at := h.dueAt.Load()
		return at == nil || h.unmeasured.Load() > limit/128 || time.Now().After(*at)
	}
	if h.unmeasured.Add(int64(read)); !isDue() {
		return
	}
	h.measuring.Lock()
	defer h.measuring.Unlock()
	if !isDue() {
		return
	}
	// Only a collection tells what has become of all that was allocated since the last.
	live, withGarbage := heapMemory()
	if withGarbage > max(limit, h.found)+limit/8 || live > limit && time.Since(h.collectedAt) > betweenCollections {
		if live = h.collect(); live > limit {
			s.cutStalled(live-limit, 0)
		}
	}
	h.full.Store(live > limit)
	h.unmeasured.Store(0)
	h.dueAt.Store(new(time.Now().Add(interval)))
}

// collect needs measuring. It returns the memory in use.
func (h *heap) collect() int64 {
	runtime.GC()
	h.found, _ = heapMemory()
	h.collectedAt = time.Now()
	return h.found
}

// findRoom reports whether one more connection would leave room for requests. It cuts those
// that have long been stalled, or one caller that stops reading could lock all others out.
func (s *server) findRoom() bool {
	h, limit := &s.heap, s.limits.liveMemory*3/4
	h.measuring.Lock()
	defer h.measuring.Unlock()
	live, _ := heapMemory()
	if live > limit && time.Since(h.collectedAt) > 100*time.Millisecond {
		live = h.collect()
		return live <= limit || s.cutStalled(live-limit, longStall)
	}
	return live <= limit
}

// heapMemory returns what the last collection found in use, and what is allocated now.
func heapMemory() (live, withGarbage int64) {
	samples := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/memory/classes/heap/objects:bytes"}, {Name: "/memory/classes/heap/stacks:bytes"}}
	metrics.Read(samples)
	stacks := samples[2].Value.Uint64()
	return int64(samples[0].Value.Uint64() + stacks), int64(samples[1].Value.Uint64() + stacks)
}

// cutStalled cuts the requests that have been stalled longest, and at least for atLeast,
// until they should have freed excess bytes. It reports whether there were any.
func (s *server) cutStalled(excess int64, atLeast time.Duration) bool {
	type stall struct {
		x       *forward.Exchange
		silence time.Duration
	}
	var stalls []stall
	s.requests.mu.Lock()
	defer s.requests.mu.Unlock()
	for x := range s.requests.open {
		if silence, stalled := x.Stalled(); stalled && silence >= atLeast && x.Cancelled() == nil {
			stalls = append(stalls, stall{x, silence})
		}
	}
	slices.SortFunc(stalls, func(a, b stall) int { return cmp.Compare(b.silence, a.silence) })
	for _, stall := range stalls[:min(int(excess)/s.limits.window+1, len(stalls))] {
		stall.x.Cancel(&forward.Failure{Kind: forward.OverLimit, Reason: outOfMemory})
	}
	return len(stalls) > 0
}

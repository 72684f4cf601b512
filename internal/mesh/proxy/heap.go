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
	ceiling := limit + limit/8
	if withGarbage > max(ceiling, h.found+limit/32) || live > limit && time.Since(h.collectedAt) > betweenCollections {
		if live = h.collect(); live > limit {
			freed := s.cutRequests(live-limit, stalledFor(0))
			// An upload that waits for its response is not stalled, but its body is kept for another attempt.
			s.cutRequests(live-freed-ceiling, newestUpload)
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
		return live <= limit || s.cutRequests(live-limit, stalledFor(longStall)) > 0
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

// ranking says whether a request may be cut. Those of the highest rank go first.
type ranking func(*forward.Exchange) (rank time.Duration, mayCut bool)

func stalledFor(atLeast time.Duration) ranking {
	return func(x *forward.Exchange) (time.Duration, bool) {
		silence, stalled := x.Stalled()
		return silence, stalled && silence >= atLeast
	}
}

// newestUpload spares long-lived streams, which hold little.
func newestUpload(x *forward.Exchange) (time.Duration, bool) { return -x.Elapsed(), x.HasBody() }

// cutRequests cuts until that should have freed excess bytes, and returns how many it expects.
func (s *server) cutRequests(excess int64, rankOf ranking) (freed int64) {
	type candidate struct {
		x    *forward.Exchange
		rank time.Duration
	}
	var candidates []candidate
	s.requests.mu.Lock()
	defer s.requests.mu.Unlock()
	for x := range s.requests.open {
		if rank, mayCut := rankOf(x); mayCut && x.Cancelled() == nil {
			candidates = append(candidates, candidate{x, rank})
		}
	}
	slices.SortFunc(candidates, func(a, b candidate) int { return cmp.Compare(b.rank, a.rank) })
	for ; freed < excess && len(candidates) > 0; candidates = candidates[1:] {
		candidates[0].x.Cancel(&forward.Failure{Kind: forward.OverLimit, Reason: outOfMemory})
		freed += int64(s.limits.window)
	}
	return freed
}

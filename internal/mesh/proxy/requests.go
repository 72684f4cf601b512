package proxy

import (
	"fmt"
	"net"
	"slices"
	"sync"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/forward"
)

// minRequests are taken even if it is connections that fill the heap, which might never change.
const minRequests = 16

// requestCost is about what a request takes before any of its body has come.
const requestCost = 16 << 10

// request is what the proxy knows of an HTTP request besides its contents.
type request struct {
	// name says who calls whom.
	name     string
	from     net.Addr
	counters *counters
	// caller is nil for a request to an upstream.
	caller *caller
}

// requests holds those that are under way, to be judged again at each change, and to be
// cut when memory runs out.
type requests struct {
	mu   sync.Mutex
	open map[*forward.Exchange]*request
}

// serveRequest calls carry, and then answers, logs and counts as its result calls for.
func (s *server) serveRequest(x *forward.Exchange, r *request, carry func() *forward.Failure) {
	r.counters.countRequests(func(all *mesh.Requests) { all.Open++ })
	failure := carry()
	s.requests.mu.Lock()
	delete(s.requests.open, x)
	s.requests.mu.Unlock()
	status, seconds := x.End(failure), x.Elapsed().Seconds()

	var verb string
	r.counters.countRequests(func(all *mesh.Requests) {
		all.Open--
		all.Classes[status/100-1]++
		all.Seconds += seconds
		bounds := mesh.DurationBounds()
		if i, _ := slices.BinarySearch(bounds[:], seconds); i < len(bounds) {
			all.Durations[i]++
		}
		switch {
		case failure == nil, failure.Kind == forward.CallerGone, failure.Kind == forward.Redirect:
		case failure.Kind == forward.Denied:
			verb, all.Denied = "denied", all.Denied+1
		case failure.Kind == forward.OverLimit, failure.Kind == forward.HeadTooLarge:
			verb, all.OverLimit = "refused", all.OverLimit+1
		default:
			verb, all.Failed = "failed", all.Failed+1
		}
	})
	if verb != "" {
		s.log.printf("%s %s, from %s, %s: %s", verb, r.name, r.from, describe(x), failure)
	}
}

// describe leaves out the query, which may hold a secret.
func describe(x *forward.Exchange) string {
	return fmt.Sprintf("%.16s %.200s", x.Request.Method, x.Request.Path)
}

// admitRequest takes a place for a request, under the proxy's cap and under limit if that
// is set. From here on, an inbound request must not be changed.
func (s *server) admitRequest(x *forward.Exchange, r *request, limit int) *forward.Failure {
	s.watchHeap(requestCost) // one read can bring the heads of hundreds
	var own int64
	r.counters.countRequests(func(all *mesh.Requests) { own = all.Open })
	s.requests.mu.Lock()
	defer s.requests.mu.Unlock()
	switch {
	case len(s.requests.open) >= s.limits.requests || len(s.requests.open) >= minRequests && s.heap.full.Load():
		return forward.Failf(forward.OverLimit, "the proxy has all the requests that its memory allows; give the task more")
	case limit > 0 && own > int64(limit):
		return forward.Failf(forward.OverLimit, "the limit on requests in the sidecar's registration is reached")
	case s.requests.open == nil:
		s.requests.open = map[*forward.Exchange]*request{}
	}
	s.requests.open[x] = r
	return nil
}

// cutDenied ends the inbound requests that a new config denies, and no others.
func (s *server) cutDenied(c *config) {
	s.requests.mu.Lock()
	defer s.requests.mu.Unlock()
	for x, r := range s.requests.open {
		if r.caller == nil {
			continue
		}
		if denial := c.judgeRequest(r.caller, x); denial != nil {
			x.Cancel(denial)
		}
	}
}

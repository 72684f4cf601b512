// Package watch builds proxies' snapshots from Consul's HTTP API.
//
// A node has one Hub, which makes each query once for all the tasks whose tokens would
// get the same answer, on a bounded number of connections. Each task has a Watcher,
// which says what it needs by building its snapshot.
package watch

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"sync"
	"time"

	"github.com/hashicorp/consul/api"
	"golang.org/x/sync/semaphore"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consulapi"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// The hub's connections. With the issuer's they come to less than 64, of the 200 that
// an agent allows one address. Each kind of read has its own, so that a datacenter which
// does not answer delays no intention.
const (
	ruleReads   = 6
	localReads  = 4
	remoteReads = 3
	// blockingReads are for instances, and for discovery chains while half are free.
	// A query that gets none is polled.
	blockingReads = 38
	connections   = ruleReads + localReads + remoteReads + blockingReads + 1
)

const (
	// readTimeout is longer than Consul's wait for a leader.
	readTimeout = 10 * time.Second
	// blockFor is short because an agent keeps the connection of an abandoned query,
	// and a query in flight misses a snapshot restore.
	blockFor = 30 * time.Second
	// minInterval keeps a busy cluster from keeping a query busy.
	minInterval = 100 * time.Millisecond
	maxBackoff  = 5 * time.Second
)

// Hub is a node's link to Consul for its proxies. It makes no request while there is
// no Watcher, and is safe for concurrent use.
type Hub struct {
	settings  config.Consul
	onRequest func(operation string, err error)
	agent     func() (*consulapi.Agent, error)
	pools     [3]*semaphore.Weighted

	ctx    context.Context
	cancel context.CancelFunc
	work   sync.WaitGroup

	// mu guards these, and the state of every query and watcher.
	mu      sync.Mutex
	queries map[queryKey]*query
	// blocking counts the blocking reads in flight, and polled the queries that got none.
	blocking, polled int
	// following is set while followIntentions runs.
	following bool
}

// NewHub returns a hub that has contacted nothing. onRequest is told of each request.
func NewHub(settings config.Consul, onRequest func(operation string, err error)) *Hub {
	h := &Hub{
		settings: settings, onRequest: onRequest, queries: map[queryKey]*query{},
		agent: sync.OnceValues(func() (*consulapi.Agent, error) { return consulapi.NewWithLimit(settings.Endpoint, connections) }),
		pools: [...]*semaphore.Weighted{
			rulePool: semaphore.NewWeighted(ruleReads), localPool: semaphore.NewWeighted(localReads), remotePool: semaphore.NewWeighted(remoteReads),
		},
	}
	h.ctx, h.cancel = context.WithCancel(context.Background())
	return h
}

// Close ends every query.
func (h *Hub) Close() {
	h.mu.Lock()
	h.cancel()
	h.mu.Unlock()
	h.work.Wait()
}

// call is one attempt at a query.
type call struct {
	hub   *Hub
	ctx   context.Context
	agent *consulapi.Agent
	// token and service are those of the task on whose behalf it is made.
	token, service string
	// after, unless it is 0, has get block until Consul's index is beyond it.
	after uint64
	// index is that of the last reply.
	index uint64
}

func (c *call) get(path string, query url.Values, out any) error {
	return c.post(path, query, nil, out)
}

func (c *call) post(path string, query url.Values, body, out any) (err error) {
	c.index, err = c.agent.Read(c.ctx, consulapi.Request{Path: path, Query: blocking(query, c.after), Token: c.token, Body: body}, out)
	return err
}

func isNotFound(err error) bool {
	status, ok := errors.AsType[api.StatusError](err)
	return ok && status.Code == http.StatusNotFound
}

// attempt makes a call, and words its error.
func (h *Hub) attempt(operation string, c call, read func(*call) error) (index uint64, err error) {
	timeout := readTimeout
	if c.after > 0 {
		timeout += blockFor
	}
	// This does not end with the query, since the agent would hold the connection anyway.
	ctx, cancel := context.WithTimeout(h.ctx, timeout)
	defer cancel()
	c.hub, c.ctx = h, ctx
	if c.agent, err = h.agent(); err == nil {
		err = read(&c)
	}
	if err != nil {
		err = consul.ExplainAgent(h.settings, err)
	}
	if operation != "" && h.ctx.Err() == nil {
		h.onRequest(operation, err)
	}
	return c.index, err
}

// followIntentions wakes the queries that follow intentions at each change of any. So
// one connection serves all services, and each still reads its own with its own token.
// Consul gives the index to anyone, and filters only the list.
func (h *Hub) followIntentions() {
	for index, failures := uint64(0), 0; h.stillFollowing(); {
		next, err := h.attempt("intentions", call{token: consulapi.Anonymous, after: index}, func(c *call) error {
			return c.get("/v1/connect/intentions", url.Values{"filter": {`SourceName == ""`}}, new([]struct{}))
		})
		pause := minInterval
		if index = next; err != nil || next == 0 {
			// Without the index, this loop polls.
			index, failures = 0, failures+1
			pause = wait.Backoff(failures, minInterval, time.Second)
		} else {
			failures = 0
		}
		h.mu.Lock()
		for _, q := range h.queries {
			if q.followsIntentions {
				q.wake.Notify()
			}
		}
		h.mu.Unlock()
		wait.Sleep(h.ctx, pause)
	}
}

func (h *Hub) stillFollowing() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.following = len(h.queries) > 0 && h.ctx.Err() == nil
	return h.following
}

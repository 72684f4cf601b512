package watch

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"reflect"
	"slices"
	"strconv"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// pollSpacing holds the queries that could not block to 50 requests a second in all.
const pollSpacing = 20 * time.Millisecond

// pool is a kind of read that has connections of its own.
type pool int

const (
	rulePool pool = iota
	localPool
	remotePool
)

type queryKey struct {
	name string
	// audience is the same for tasks that may share the answer. It may be a token.
	audience string
}

// schedule says how a query is kept up to date.
type schedule struct {
	// operation is the label in the metrics, if it is a request to Consul.
	operation string
	pool      pool
	// blockBelow, if set, lets it block while fewer than so many queries do.
	blockBelow int
	// interval is the time between reads that do not block.
	interval time.Duration
	// followsIntentions has it read again whenever any intention has changed.
	followsIntentions bool
}

// question is something that a watcher can ask for.
type question[T any] struct {
	queryKey
	schedule

	read func(*call) (T, error)
	// isEmpty, if set, recognises the answer that Consul gives to a token without rights.
	isEmpty func(T) bool
}

// answer is the state of a query.
type answer[T any] struct {
	// value is the last one read, if known is set. It stays through failures, but not
	// through a refusal.
	value T
	known bool
	// err is that of the last attempt, and confirmedAt the time of the last success.
	err         error
	confirmedAt time.Time
}

// pending reports whether the first attempt has yet to end.
func (a answer[T]) pending() bool { return !a.known && a.err == nil }

// query keeps the answer to one question up to date for the watchers that need it.
type query struct {
	question[any]

	wake wait.Signal
	stop context.CancelFunc

	// These are guarded by the hub's mu.
	members []*Watcher
	answer  answer[any]
}

// ask returns what is known now, and has w woken when that changes. The query lasts
// until w builds a snapshot without asking for it.
func ask[T any](w *Watcher, wanted question[T]) answer[T] {
	h := w.hub
	h.mu.Lock()
	defer h.mu.Unlock()
	q := h.queries[wanted.queryKey]
	if q == nil {
		q = h.start(question[any]{
			queryKey: wanted.queryKey, schedule: wanted.schedule,
			read:    func(c *call) (any, error) { return wanted.read(c) },
			isEmpty: func(value any) bool { return wanted.isEmpty != nil && wanted.isEmpty(value.(T)) },
		})
	}
	if !slices.Contains(q.members, w) {
		if q.members = append(q.members, w); len(q.members) > 1 {
			q.wake.Notify() // the newcomer may be waiting for something that has just been registered
		}
	}
	w.asked[q] = true
	value, _ := q.answer.value.(T)
	return answer[T]{value, q.answer.known, q.answer.err, q.answer.confirmedAt}
}

// start needs the hub's mu.
func (h *Hub) start(wanted question[any]) *query {
	ctx, stop := context.WithCancel(h.ctx)
	q := &query{question: wanted, wake: wait.NewSignal(), stop: stop}
	h.queries[q.queryKey] = q
	if ctx.Err() != nil {
		return q
	}
	h.work.Go(func() { h.run(ctx, q) })
	if q.followsIntentions && !h.following {
		h.following = true
		h.work.Go(h.followIntentions)
	}
	return q
}

// leave needs the hub's mu.
func (h *Hub) leave(q *query, w *Watcher) {
	if q.members = slices.DeleteFunc(q.members, func(member *Watcher) bool { return member == w }); len(q.members) == 0 {
		q.stop()
		delete(h.queries, q.queryKey)
	}
}

func (h *Hub) run(ctx context.Context, q *query) {
	var index uint64
	for failures, first := 0, true; ctx.Err() == nil; first = false {
		began := time.Now()
		var next uint64
		var err error
		if index > 0 && h.takeBlocking(q) {
			next, err = h.refresh(q, index)
			h.count(&h.blocking, -1)
		} else {
			if failures == 0 && !first {
				h.pause(ctx, q)
			}
			if began = time.Now(); h.pools[q.pool].Acquire(ctx, 1) != nil {
				return
			}
			next, err = h.refresh(q, 0)
			h.pools[q.pool].Release(1)
		}
		if index = next; err == nil {
			failures = 0
			wait.Sleep(ctx, minInterval-time.Since(began))
		} else {
			index, failures = 0, failures+1
			q.sleep(ctx, wait.Backoff(failures, minInterval, maxBackoff))
		}
	}
}

func (h *Hub) takeBlocking(q *query) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.blocking >= q.blockBelow {
		return false
	}
	h.blocking++
	return true
}

func (h *Hub) count(counter *int, change int) int {
	h.mu.Lock()
	defer h.mu.Unlock()
	*counter += change
	return *counter
}

// pause waits until a query that does not block is due.
func (h *Hub) pause(ctx context.Context, q *query) {
	interval := q.interval
	if q.blockBelow == blockingReads {
		interval = max(interval, time.Duration(h.count(&h.polled, 1))*pollSpacing)
		defer h.count(&h.polled, -1)
	}
	q.sleep(ctx, interval-wait.RandomDelay(interval/4))
}

// sleep ends early if the query is woken.
func (q *query) sleep(ctx context.Context, d time.Duration) {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
	case <-q.wake:
	case <-ctx.Done():
	}
}

// nextOwner goes by the present members, who may have changed during a blocking read.
func (h *Hub) nextOwner(q *query, tried []*Watcher) *Watcher {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, member := range q.members {
		if !slices.Contains(tried, member) {
			return member
		}
	}
	return nil
}

// refresh reads with the token of the oldest member, or of the next if that is refused.
func (h *Hub) refresh(q *query, after uint64) (index uint64, err error) {
	h.mu.Lock()
	before := q.answer
	h.mu.Unlock()
	var value any
	var tried []*Watcher
	for owner := h.nextOwner(q, nil); owner != nil; owner = h.nextOwner(q, tried) {
		tried = append(tried, owner)
		index, err = h.attempt(q.operation, call{token: owner.currentToken(), service: owner.task.Service, after: after}, func(c *call) (err error) {
			value, err = q.read(c)
			// If the owner's token has just lost its rights, Consul says so with an empty
			// list, which must not take the other members' instances away.
			if err == nil && before.known && q.isEmpty(value) && !q.isEmpty(before.value) {
				err = c.confirmClass(q.audience)
			}
			return err
		})
		if !consul.IsTokenRefused(err) {
			break
		}
		if before.err == nil {
			owner.Recheck()
		}
	}
	if len(tried) == 0 || errors.Is(err, context.Canceled) {
		return 0, context.Canceled
	}

	next := answer[any]{value: value, known: true, confirmedAt: time.Now()}
	switch {
	case consul.IsTokenRefused(err):
		next = answer[any]{err: err}
	case err != nil:
		next = before
		next.err = err
	}
	changed := next.known != before.known || fmt.Sprint(next.err) != fmt.Sprint(before.err) || !reflect.DeepEqual(next.value, before.value)
	h.mu.Lock()
	defer h.mu.Unlock()
	if q.answer = next; changed {
		for _, member := range q.members {
			member.changed.Notify()
		}
	}
	return index, err
}

// blocking adds the parameters of a blocking query, unless index is 0.
func blocking(query url.Values, index uint64) url.Values {
	all := url.Values{}
	maps.Copy(all, query)
	if index > 0 {
		all.Set("index", strconv.FormatUint(index, 10))
		all.Set("wait", blockFor.String())
	}
	return all
}

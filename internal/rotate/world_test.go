package rotate

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
)

const (
	testWindow      = 30 * time.Second
	requestDeadline = 30 * time.Second
	day             = 24 * time.Hour
)

var (
	web        = identity.Spec{Service: "web"}
	errDown    = errors.New("connection refused")
	errSilence = errors.New("no answer")
)

// world is one task on one node beside a Consul in memory, for use under
// synctest. Time passes only in pass.
type world struct {
	t     *testing.T
	ca    *consultest.CA
	node  *Node
	mints bool
	// skew is how far the node's wall clock is ahead of Consul's.
	skew atomic.Int64

	rotator *Rotator
	stop    func()

	mu sync.Mutex
	faults
	counts
	agentLeaf *identity.Leaf
	saved     state.Record
	onDisk    *identity.Bundle
	// loaded holds what was on disk at each reload that worked.
	loaded []*identity.Bundle
	events []string
}

type faults struct {
	outage       error // errSilence hangs until the request's deadline
	confirmError error
	cachedRoots  *identity.Roots
	// agentStuck keeps the agent's leaf whatever happens.
	agentStuck  bool
	offer       *identity.Leaf
	writeError  error
	saveError   error
	reloadError error
}

type counts struct{ issues, confirms, writes int }

type options struct {
	agent     bool
	splay     time.Duration
	noReload  bool
	forbidden error
}

func inWorld(t *testing.T, opts options, story func(*testing.T, *world)) {
	synctest.Test(t, func(t *testing.T) {
		w := &world{t: t, ca: consultest.NewCA(t), mints: !opts.agent}
		w.node = NewNode(w, testWindow)
		w.node.wallClock = func() time.Time { return time.Now().Add(time.Duration(w.skew.Load())) }
		go w.node.Run(t.Context())

		bundle, err := w.node.First(t.Context(), w, func(error) {})
		if err != nil {
			t.Fatal(err)
		}
		w.build(&state.Record{Current: bundle}, opts)
		if err := w.rotator.Prepare(); err != nil {
			t.Fatal(err)
		}
		w.run()
		defer func() { w.stop() }()
		w.pass(time.Minute)
		w.set(func() { w.counts = counts{} })
		story(t, w)
	})
}

func (w *world) build(rec *state.Record, opts options) {
	reader := Reader{Name: "web", Publish: w.publish, Reload: w.reload, Splay: func() time.Duration { return opts.splay }}
	if opts.noReload {
		reader.Reload = nil
	}
	w.rotator = w.node.NewRotator(Task{
		Record: rec, Save: w.save, Issuer: w, Readers: []Reader{reader}, Forbidden: opts.forbidden, Logger: hclog.NewNullLogger(),
		Event: func(message string) { w.set(func() { w.events = append(w.events, message) }) },
	})
}

func (w *world) run() {
	ctx, cancel := context.WithCancel(context.Background())
	rotator := w.rotator
	go rotator.Run(ctx)
	w.stop = func() { cancel(); <-rotator.done }
}

// crash ends the rotator and, after a while, makes another from what was saved.
func (w *world) crash(away time.Duration, opts options) {
	w.stop()
	time.Sleep(away)
	rec := read(w, func() state.Record { return w.saved })
	rec.Notified = maps.Clone(rec.Notified)
	w.build(&rec, opts)
	w.run()
	synctest.Wait()
}

// restart is a new start of the task, whose program exits at once. It returns
// how long the start took.
func (w *world) restart() time.Duration {
	w.t.Helper()
	w.stop()
	began := time.Now()
	rec := read(w, func() state.Record { return w.saved })
	rec.Notified = nil
	w.build(&rec, options{})
	w.rotator.CatchUp(w.t.Context())
	if err := w.rotator.Prepare(); err != nil {
		w.t.Fatal(err)
	}
	return time.Since(began)
}

func (w *world) pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func (w *world) set(change func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	change()
}

func read[T any](w *world, get func() T) T {
	w.mu.Lock()
	defer w.mu.Unlock()
	return get()
}

func (w *world) disk() *identity.Bundle { return read(w, func() *identity.Bundle { return w.onDisk }) }

func (w *world) count() counts { return read(w, func() counts { return w.counts }) }

func (w *world) reloads() []*identity.Bundle {
	return read(w, func() []*identity.Bundle { return slices.Clone(w.loaded) })
}

// watch reports Consul's present roots, as the roots watch would.
func (w *world) watch() {
	w.node.RootsChanged(w.ca.Roots())
	synctest.Wait()
}

func (w *world) wantReloads(n int) {
	w.t.Helper()
	loaded := w.reloads()
	if len(loaded) != n {
		w.t.Fatalf("%d reloads, want %d", len(loaded), n)
	}
	if n > 0 && loaded[n-1].Fingerprint() != w.disk().Fingerprint() {
		w.t.Fatalf("the last reload saw %s, but %s is on disk", loaded[n-1], w.disk())
	}
}

// wantLatestLoaded checks that the program was reloaded, last with what is on disk.
func (w *world) wantLatestLoaded() {
	w.t.Helper()
	w.wantReloads(max(len(w.reloads()), 1))
}

// wantEvents takes a part of each event so far, in order.
func (w *world) wantEvents(parts ...string) {
	w.t.Helper()
	events := read(w, func() []string { return slices.Clone(w.events) })
	if !slices.EqualFunc(events, parts, strings.Contains) {
		w.t.Fatalf("events:\n  %s\nwant them to hold %q", strings.Join(events, "\n  "), parts)
	}
}

func (w *world) request(ctx context.Context) error {
	err := read(w, func() error { return w.outage })
	if errors.Is(err, errSilence) {
		select {
		case <-ctx.Done():
		case <-time.After(requestDeadline):
		}
	}
	return err
}

func (w *world) Roots(context.Context) (*identity.Roots, error) {
	if cached := read(w, func() *identity.Roots { return w.cachedRoots }); cached != nil {
		return cached, nil
	}
	return w.ca.Roots(), nil
}

func (w *world) ConfirmRoots(ctx context.Context) (*identity.Roots, error) {
	w.set(func() { w.confirms++ })
	if err := errors.Join(w.request(ctx), read(w, func() error { return w.confirmError })); err != nil {
		return nil, err
	}
	return w.ca.Roots(), nil
}

func (w *world) Mints() bool { return w.mints }

func (w *world) Want(context.Context, string) (identity.Spec, error) { return web, nil }

// Issue acts, unless it mints, as an agent that renews only when asked to.
func (w *world) Issue(ctx context.Context, request Request) (identity.Leaf, error) {
	w.set(func() { w.issues++ })
	if err := w.request(ctx); err != nil {
		return identity.Leaf{}, err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	switch {
	case w.offer != nil:
		return *w.offer, nil
	case w.mints:
		return w.ca.Issue(web), nil
	case w.agentLeaf == nil || !w.agentStuck && w.agentWouldRenew() && request.Unwanted(*w.agentLeaf):
		w.agentLeaf = new(w.ca.Issue(web))
	}
	return *w.agentLeaf, nil
}

func (w *world) agentWouldRenew() bool {
	bundle, err := identity.Assemble(*w.agentLeaf, w.ca.Roots())
	return err != nil || !bundle.FromActiveKey() || time.Now().After(lifePoint(bundle, 0.88))
}

func (w *world) save(rec *state.Record) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.saveError == nil {
		w.saved = *rec
		w.saved.Notified = maps.Clone(rec.Notified)
	}
	return w.saveError
}

func (w *world) publish(bundle *identity.Bundle) (bool, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.onDisk != nil && w.onDisk.Fingerprint() == bundle.Fingerprint() {
		w.onDisk = bundle
		return false, nil
	}
	if w.writeError != nil {
		return false, w.writeError
	}
	w.onDisk = bundle
	w.writes++
	return true, nil
}

func (w *world) reload(context.Context) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.reloadError == nil {
		w.loaded = append(w.loaded, w.onDisk)
	}
	return w.reloadError
}

func sameLeaf(a, b *identity.Bundle) bool { return a.Leaf().Fingerprint() == b.Leaf().Fingerprint() }

func forEachIssuer(t *testing.T, story func(*testing.T, *world)) {
	t.Run("servers", func(t *testing.T) { inWorld(t, options{}, story) })
	t.Run("agent", func(t *testing.T) { inWorld(t, options{agent: true}, story) })
}

package rotate

import (
	"cmp"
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

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/deliver"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer/consulagent"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer/consulserver"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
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
	issuer.Schedule

	t        *testing.T
	ca       *consultest.CA
	manager  *Manager
	onDemand bool
	// skew is how far the node's wall clock is ahead of Consul's.
	skew atomic.Int64

	rotator *Rotator
	stop    func()

	mu sync.Mutex
	faults
	counts
	agentLeaf *identity.Leaf
	saved     state.Contents
	onDisk    *identity.Bundle
	// loaded holds what was on disk at each reload that worked.
	loaded []*identity.Bundle
	told   []telling
	events []string
}

// telling is how and when a reload was made.
type telling struct {
	mode config.ChangeMode
	at   time.Time
}

type faults struct {
	outage       error // errSilence hangs until the request's deadline
	confirmError error
	cachedRoots  *identity.Roots
	// agentStuck keeps the agent's leaf whatever happens.
	agentStuck bool
	offer      *identity.Leaf
	// queued leaves are handed out once each, before any other.
	queued      []identity.Leaf
	writeError  error
	saveError   error
	reloadError error
}

type counts struct{ issues, confirms, writes, keyWrites int }

type options struct {
	agent     bool
	splay     time.Duration
	stagger   time.Duration
	slot      int
	modes     config.Modes
	check     *deliver.Check
	noReload  bool
	forbidden error
	// subscribers come after the task's own files.
	subscribers []deliver.Subscriber
}

func inWorld(t *testing.T, opts options, story func(*testing.T, *world)) {
	synctest.Test(t, func(t *testing.T) {
		w := &world{t: t, ca: consultest.NewCA(t), onDemand: !opts.agent, Schedule: consulserver.Schedule{}}
		if opts.agent {
			w.Schedule = consulagent.Schedule{}
		}
		w.manager = NewManager(w, testWindow)
		w.manager.wallClock = func() time.Time { return time.Now().Add(time.Duration(w.skew.Load())) }
		go w.manager.Run(t.Context())

		w.start(opts)
		w.run()
		defer func() { w.stop() }()
		w.pass(time.Minute)
		w.set(func() { w.counts = counts{} })
		story(t, w)
	})
}

// build makes a rotator from what was saved.
func (w *world) build(opts options) {
	saved := read(w, func() state.Contents { return w.saved })
	saved.Notified = maps.Clone(saved.Notified)
	w.rotator = w.manager.NewRotator(Task{
		Record: state.NewRecord(saved, hclog.NewNullLogger(), w), Grant: w, Forbidden: opts.forbidden, Logger: hclog.NewNullLogger(),
		Event: func(message string) { w.set(func() { w.events = append(w.events, message) }) },
	})
	files := deliver.Subscriber{
		Name: "web", Publish: w.publish, Reload: w.reload, Check: opts.check,
		Method: func(change deliver.Change) deliver.Method {
			mode := change.Mode(cmp.Or(opts.modes, config.Modes{Leaf: config.ChangeSignal, Roots: config.ChangeSignal}))
			return deliver.MethodFor(config.Task{Splay: &opts.splay, Stagger: opts.stagger, StaggerSlot: &opts.slot}, mode)
		},
		AtStart: func() deliver.ProgramState { return deliver.NotStarted },
	}
	if opts.noReload {
		files.Reload = nil
	}
	w.rotator.Subscribe(files)
	w.rotator.Subscribe(opts.subscribers...)
}

func (w *world) start(opts options) {
	w.t.Helper()
	w.build(opts)
	bundle, err := w.rotator.Obtain(w.t.Context(), time.Minute)
	testkit.Must(w.t, err)
	testkit.Must(w.t, w.rotator.Publish(bundle))
}

func (w *world) status() state.Status { return w.rotator.Record.Status() }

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
	w.build(opts)
	w.run()
	synctest.Wait()
}

// restart is a new start of the task, whose program exits at once. It returns
// how long the start took.
func (w *world) restart() time.Duration {
	w.t.Helper()
	w.stop()
	began := time.Now()
	w.start(options{})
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
	w.manager.RootsChanged(w.ca.Roots())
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

func (*world) Name() string { return "Consul" }

func (w *world) Capabilities() issuer.Capabilities { return issuer.Capabilities{OnDemand: w.onDemand} }

func (*world) Watch(context.Context, func(*identity.Roots), func(issuer.Health)) {}

func (*world) Datacenter(context.Context, string) (string, error) { return "", nil }

func (*world) Credential(string) (issuer.Credential, error) { return issuer.Credential{}, nil }

func (*world) Spec(_, _ string) (identity.Spec, error) { return web, nil }

// Issue acts, unless it signs on demand, as an agent that renews only when asked to.
func (w *world) Issue(ctx context.Context, request issuer.Request) (identity.Leaf, error) {
	w.set(func() { w.issues++ })
	if err := w.request(ctx); err != nil {
		return identity.Leaf{}, err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	switch {
	case len(w.queued) > 0:
		leaf := w.queued[0]
		w.queued = w.queued[1:]
		return leaf, nil
	case w.offer != nil:
		return *w.offer, nil
	case w.onDemand:
		return w.ca.Issue(web), nil
	case w.agentLeaf == nil || !w.agentStuck && w.agentWouldRenew() && consulagent.IsStale(*w.agentLeaf, cmp.Or(w.cachedRoots, w.ca.Roots()), request, w.manager.now()):
		w.agentLeaf = new(w.ca.Issue(web))
	}
	return *w.agentLeaf, nil
}

func (w *world) agentWouldRenew() bool {
	bundle, err := identity.Assemble(*w.agentLeaf, w.ca.Roots())
	return err != nil || !bundle.FromActiveKey() || time.Now().After(bundle.LifePoint(0.88))
}

func (w *world) SaveStatus(summary state.Summary) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.saveError == nil {
		w.saved.Summary = summary
	}
	return w.saveError
}

func (w *world) Save(rec *state.Contents) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.saveError == nil {
		w.saved = *rec
		w.keyWrites++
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

func (w *world) reload(_ context.Context, mode config.ChangeMode) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.reloadError == nil {
		w.loaded, w.told = append(w.loaded, w.onDisk), append(w.told, telling{mode, w.manager.now()})
	}
	return w.reloadError
}

func sameLeaf(a, b *identity.Bundle) bool { return a.Leaf().Fingerprint() == b.Leaf().Fingerprint() }

func forEachIssuer(t *testing.T, story func(*testing.T, *world)) {
	t.Run("servers", func(t *testing.T) { inWorld(t, options{}, story) })
	t.Run("agent", func(t *testing.T) { inWorld(t, options{agent: true}, story) })
}

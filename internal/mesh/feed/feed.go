// Package feed keeps one task's proxy supplied. It joins the task's bundle and what
// package watch builds into a snapshot, stores that, and passes it on through the shim.
package feed

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/deliver"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/watch"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// checkInterval is how often the feed looks again without being woken: at the plugin's
// token file, at the stored snapshot, and at how long a failure has lasted.
const checkInterval = 10 * time.Second

// Proxy is a running task's shim. *shim.Process is one.
type Proxy interface {
	ConfigureProxy(ctx context.Context, config shim.ProxyConfig, report any) error
	ProxyReport(ctx context.Context, report any) error
}

// Task is what a feed needs of the task that it serves.
type Task struct {
	watch.Task

	Name   string
	Record *state.Record
	Slot   state.Slot
	// DynamicUsers returns those of the allocation's running leaf tasks.
	DynamicUsers func() []uint32
	Event        func(message string)
	Logger       hclog.Logger
}

// Feed is safe for concurrent use.
type Feed struct {
	task    Task
	watcher *watch.Watcher
	wake    wait.Signal

	// updating is held for a whole update, and guards the fields up to mu.
	updating sync.Mutex
	closed   bool
	// complete means that status has a snapshot from Consul, now or from an earlier run.
	complete bool
	// rulesAt is when the rules were first read.
	rulesAt time.Time
	// served is what the proxy is known to have.
	served  *mesh.Snapshot
	unsaved bool
	trouble trouble

	mu     sync.Mutex
	proxy  Proxy
	status mesh.Status
}

// New returns a feed that starts from the task's stored snapshot, if there is one.
func New(hub *watch.Hub, task Task) *Feed {
	f := &Feed{task: task, watcher: hub.Watch(task.Task), wake: wait.NewSignal()}
	if stored, err := task.Slot.LoadProxy(); err == nil && stored.Snapshot.Service == task.Service {
		f.status, f.complete = stored, true
	}
	return f
}

// Attach gives the feed its proxy. Call it before Run.
func (f *Feed) Attach(proxy Proxy) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.proxy = proxy
}

// Subscriber passes each new bundle on. The feed itself reports and retries a failure.
func (f *Feed) Subscriber() deliver.Subscriber {
	var last *identity.Bundle
	return deliver.Unreloaded(f.task.Name+"/proxy", func(bundle *identity.Bundle) (bool, error) {
		if last != nil && last != bundle {
			f.watcher.Recheck()
			f.Update(context.Background())
		}
		if last != bundle {
			last = bundle
			f.Wake() // after a recovery, the first may already be a new one
		}
		return false, nil
	}, deliver.Events{})
}

// Wake has Run update the proxy soon.
func (f *Feed) Wake() { f.wake.Notify() }

// Run keeps the proxy up to date until ctx ends.
func (f *Feed) Run(ctx context.Context, ticker wait.AlignedTicker) {
	timer := time.NewTimer(0)
	defer timer.Stop()
	for failures := 0; ; {
		select {
		case <-ctx.Done():
			return
		case <-f.watcher.Changed():
		case <-f.wake:
		case <-timer.C:
		}
		if f.Update(ctx) {
			failures = 0
			timer.Reset(ticker.Next(checkInterval))
		} else {
			failures++
			timer.Reset(wait.Backoff(failures, 100*time.Millisecond, 2*time.Second))
		}
	}
}

// Close ends the feed's queries. The proxy keeps its last snapshot.
func (f *Feed) Close() {
	f.updating.Lock()
	defer f.updating.Unlock()
	f.closed = true
	f.watcher.Close()
}

// Update reports whether the proxy now has all that is known.
func (f *Feed) Update(ctx context.Context) (done bool) {
	f.updating.Lock()
	defer f.updating.Unlock()
	proxy, _ := f.current()
	if f.closed || proxy == nil || f.task.Record.Current() == nil {
		return false
	}
	result := f.build()
	var err error
	// If the stored snapshot is lost, the proxy's own is better than a part of one.
	if f.complete {
		err = f.serve(ctx, proxy)
	}
	if ctx.Err() != nil || errors.Is(err, shim.ErrNotRunning) {
		return true
	}
	f.report(result, err)
	return err == nil && f.complete
}

func (f *Feed) current() (Proxy, mesh.Status) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.proxy, f.status
}

// build brings status up to date, and stores it.
func (f *Feed) build() watch.Result {
	proxy, status := f.current()
	result := f.watcher.Build(f.task.Record.Current().ID(), status.Snapshot)
	result.Snapshot.DynamicUsers = nil
	if slices.ContainsFunc(result.Snapshot.Listeners.Upstreams, func(u mesh.Upstream) bool { return u.CheckUser }) {
		result.Snapshot.DynamicUsers = f.task.DynamicUsers()
	}
	if result.Waiting == nil && f.rulesAt.IsZero() {
		f.rulesAt = time.Now()
	}
	// A refusal fails a start, but must not keep a deny from a proxy that is running.
	f.complete = f.complete || f.isReady(result) && (result.Refused == nil || proxy != nil)

	if !reflect.DeepEqual(result.Snapshot, status.Snapshot) {
		status.Snapshot, status.ChangedAt, f.unsaved = result.Snapshot, time.Now(), true
	}
	status.ConfirmedAt = cmp.Or(result.ConfirmedAt, status.ConfirmedAt)
	f.mu.Lock()
	f.status = status
	f.mu.Unlock()
	if f.complete && (f.unsaved || !f.task.Slot.HasProxy()) {
		err := f.task.Slot.SaveProxy(status, f.task.Record.AllocDir())
		if f.unsaved = err != nil; f.unsaved {
			f.task.Logger.Warn("the proxy's snapshot is not saved", "error", err)
		}
	}
	return result
}

// snapshot is the latest, with the task's present bundle.
func (f *Feed) snapshot() *mesh.Snapshot {
	_, status := f.current()
	bundle := f.task.Record.Current()
	status.Snapshot.Credentials = mesh.Credentials{Key: string(bundle.KeyPEM()), Chain: string(bundle.ChainPEM()), Roots: string(bundle.Roots().PEM())}
	return &status.Snapshot
}

func (f *Feed) serve(ctx context.Context, proxy Proxy) error {
	snapshot := f.snapshot()
	if reflect.DeepEqual(snapshot, f.served) {
		return nil
	}
	config, err := configFor(snapshot)
	if err != nil {
		return err
	}
	defer config.Snapshot.Close()
	var report mesh.Report
	if err = proxy.ConfigureProxy(ctx, config, &report); err == nil && report.Error != "" {
		err = fmt.Errorf("the proxy refused its snapshot: %.500s", report.Error)
	}
	if f.served = nil; err == nil {
		f.served = snapshot
	}
	return err
}

func configFor(snapshot *mesh.Snapshot) (config shim.ProxyConfig, err error) {
	for _, at := range snapshot.Listeners.Addresses() {
		listener := shim.Listener{Address: at}
		upstream := snapshot.Listeners.UpstreamAt(at)
		if listener.Upstream = upstream != nil; at.IsSocket() {
			// Without a mode of its own, it is the proxy that decides who may call.
			if listener.Mode = 0o666; upstream != nil {
				listener.Mode = cmp.Or(upstream.SocketMode, listener.Mode)
			}
		}
		config.Listeners = append(config.Listeners, listener)
	}
	config.Snapshot, err = shim.SnapshotFile(snapshot)
	return config, err
}

// Upstreams returns those that the proxy has now.
func (f *Feed) Upstreams() []mesh.Upstream {
	_, status := f.current()
	return status.Snapshot.Listeners.Upstreams
}

// Status describes the proxy, with its counters if it answers before ctx ends.
func (f *Feed) Status(ctx context.Context) mesh.Status {
	proxy, status := f.current()
	var report mesh.Report
	if proxy == nil || proxy.ProxyReport(ctx, &report) != nil {
		return status
	}
	// These names become labels, and the proxy is not trusted to keep them few.
	reported := report.Upstreams
	report.Upstreams = map[string]mesh.Counters{}
	for _, u := range status.Snapshot.Listeners.Upstreams {
		report.Upstreams[u.Destination.String()] = reported[u.Destination.String()]
	}
	status.Report = &report
	return status
}

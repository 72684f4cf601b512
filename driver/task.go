package driver

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/deliver"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/deliver/certdir"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/deliver/sibling"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/deliver/workloadapi"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/feed"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/policy"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/rotate"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// task is one start of a Nomad task. Its fields are fixed once it is in the
// registry, except as noted.
type task struct {
	handleState

	id string
	// origin is the slot in the state_dir of the start. It differs from slot if that
	// setting has changed since, and the shim stays where it was.
	slot, origin state.Slot
	logger       hclog.Logger
	event        func(message string)
	events       eventBuffer

	record   *state.Record
	rotator  *rotate.Rotator
	siblings *sibling.Group
	program  program
	reloader reloader
	// feed is nil for a task without a proxy.
	feed    *feed.Feed
	sockets []*workloadapi.Socket
	// attached is closed once Shim is known, if the task has one.
	attached chan struct{}
	// inherited are the dynamic users that a recovered proxy had.
	inherited      []uint32
	inheritedUntil time.Time

	// awaited is set once Nomad waits for the task, which shows that it has the handle.
	awaited atomic.Bool
	// done is closed when the task has ended and exit and endedAt are set.
	done    chan struct{}
	exit    Exit
	endedAt time.Time
}

func (d *Driver) newTask(id string, stored handleState) *task {
	t := &task{
		handleState: stored,
		id:          id,
		slot:        d.node.Store.Slot(stored.AllocID, stored.Name),
		origin:      state.SlotFor(stored.StateDir, stored.AllocID, stored.Name),
		logger:      d.logger.With("alloc_id", stored.AllocID, "task", stored.Name, "service", stored.Config.Service),
		program:     newNoProcess(),
		attached:    make(chan struct{}),
		done:        make(chan struct{}),
	}
	t.event, t.reloader.task = func(message string) { d.emit(t, message) }, t
	return t
}

// assemble connects a task's record, rotator and subscribers, for a start and a
// recovery alike. forbidden, if set, is why the job may have no new certificate.
func (d *Driver) assemble(t *task, grant policy.Grant, forbidden error) {
	t.record.Assign(t.Task, t.Config.Service, d.config.Issuer, t.BootID)
	t.siblings = sibling.New(sibling.Supplier{
		Task: t.Task, Config: t.Config, Nomad: d.config.Nomad.Endpoint, NomadToken: t.record.Tokens().Nomad, Event: t.event,
	})
	t.rotator = d.node.Rotation.NewRotator(rotate.Task{Record: t.record, Grant: grant, Forbidden: forbidden, Event: t.event, Logger: t.logger})
	t.rotator.Subscribe(t.ownFiles())
	t.rotator.Subscribe(t.siblings.Subscribers()...)
	t.subscribeSockets()
	if t.Proxy != nil {
		t.feed = d.newFeed(t, grant)
		t.rotator.Subscribe(t.feed.Subscriber())
	}
}

// ownFiles is the subscriber for the task's own secrets/tls and its own process.
func (t *task) ownFiles() deliver.Subscriber {
	owner := taskfs.Owner{UID: int(t.UID), GID: int(t.GID)}
	dir := certdir.New(t.AllocDir, t.Name, certdir.Options{Owner: owner, KeyPerms: t.Config.KeyPerms, PKCS12: t.Config.PKCS12})
	subscriber := deliver.Subscriber{
		Name: t.Name,
		Publish: func(bundle *identity.Bundle) (bool, error) {
			t.program.SetEnv(certdir.IdentityEnv(bundle)) // the ID changes when Consul is rebuilt
			return dir.Publish(bundle)
		},
		Check:   deliver.NewCheck(t.Config.ReloadCheck, t.NetworkNamespace),
		AtStart: func() deliver.ProgramState { return deliver.NotStarted },
	}
	if t.Config.Modes().Reloads() {
		subscriber.Reload, subscriber.Method = t.reloader.reload, t.reloader.method
	}
	return subscriber
}

// register puts a task in the registry and keeps its bundle fresh until it ends.
func (d *Driver) register(t *task) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.ctx.Err() != nil {
		return errClosed
	}
	if t.feed != nil {
		t.feed.Attach(t.reloader.process)
	}
	d.tasks.add(t)
	d.node.Store.Track(t.slot, t.record, t.AllocDir)
	d.background.Go(func() { d.supervise(t) })
	return nil
}

func (d *Driver) supervise(t *task) {
	ctx, cancel := context.WithCancel(d.ctx)
	var wg sync.WaitGroup
	wg.Go(func() { t.rotator.Run(ctx) })
	wg.Go(func() { t.reloader.watchSignalKill(ctx) })
	wg.Go(func() { t.siblings.Watch(ctx) })
	if t.feed != nil {
		wg.Go(func() { t.feed.Run(ctx, d.ticker) })
	}

	exit, err := t.program.Wait(d.ctx)
	cancel()
	wg.Wait()
	if t.closeSockets(); err != nil {
		return // the plugin is ending, and the task is not
	}
	t.markOwner()
	d.release(t)
	t.record.MarkStopped()
	t.exit, t.endedAt = exitOf(exit), exit.At
	close(t.done)
}

// release ends what a task that no longer runs has of the node's.
func (d *Driver) release(t *task) {
	if t.closeSockets(); t.SocketLink != nil {
		t.SocketLink.Remove()
	}
	if t.feed != nil {
		t.feed.Close()
	}
	d.tasks.releaseUser(t)
	d.updateProxies(d.ctx, t)
}

func exitOf(exit shim.Exit) Exit {
	result := Exit{Code: exit.Code, Signal: exit.Signal, OOMKilled: exit.OOMKilled}
	if exit.Failure != "" {
		result.Err = errors.New(exit.Failure)
	}
	return result
}

func (t *task) ended() bool { return wait.Closed(t.done) }

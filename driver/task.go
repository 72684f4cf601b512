package driver

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/deliver/certdir"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/deliver/sibling"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/policy"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/rotate"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
)

// task is one start of a Nomad task. Its fields are fixed once it is in the
// registry, except as noted.
type task struct {
	handleState

	id     string
	slot   state.Slot
	logger hclog.Logger
	event  func(message string)

	audience audience
	// origin is the slot in the state_dir of the start, where that is no longer ours.
	origin *state.Slot

	// process is nil for a task that only supplies files, which runs until
	// stopSupply is called.
	process    *shim.Process
	supplyEnds chan struct{}
	stopSupply func()

	rotator  *rotate.Rotator
	siblings *sibling.Group

	// unsaved is set while the record in state_dir is behind the one in memory.
	unsaved atomic.Bool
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
		slot:        state.SlotFor(d.config.StateDir, stored.AllocID, stored.Name),
		logger:      d.logger.With("alloc_id", stored.AllocID, "task", stored.Name, "service", stored.Config.Service),
		supplyEnds:  make(chan struct{}),
		done:        make(chan struct{}),
	}
	t.stopSupply = sync.OnceFunc(func() { close(t.supplyEnds) })
	t.event = func(message string) { d.emit(t, message) }
	return t
}

func (t *task) job() policy.Job {
	return policy.Job{Namespace: t.Namespace, ID: t.JobID, ParentID: t.ParentJobID}
}

// newRotator makes the rotator for the task's own directory and its siblings'.
// It takes over rec.
func (d *Driver) newRotator(t *task, rec *state.Record, issuer rotate.Issuer, forbidden error) *rotate.Rotator {
	rec.AllocDir = t.AllocDir
	status := &rec.Status
	status.Namespace, status.JobID, status.Group = t.Namespace, cmp.Or(t.JobID, t.JobName), t.Group
	status.Task, status.AllocID = t.Name, t.AllocID
	status.Service, status.Issuer, status.Stopped = t.Config.Service, d.config.Issuer, false

	own := certdir.New(t.AllocDir, t.Name, certdir.Options{
		UID: int(t.UID), GID: int(t.GID), KeyPerms: t.Config.KeyPerms, PKCS12: t.Config.PKCS12,
	})
	publish := func(bundle *identity.Bundle) (bool, error) {
		if t.process != nil {
			t.process.SetEnv(certdir.IdentityEnv(bundle)) // the ID changes when Consul is rebuilt
		}
		return own.Publish(bundle)
	}
	readers := []rotate.Reader{{Name: t.Name, Publish: publish, Reload: t.reloader(), Splay: t.splay}}
	return d.rotation.NewRotator(rotate.Task{
		Record:    rec,
		Save:      t.saveRecord,
		Issuer:    issuer,
		Readers:   append(readers, t.siblingReaders()...),
		Forbidden: forbidden,
		Event:     t.event,
		Logger:    t.logger,
	})
}

func (t *task) saveRecord(rec *state.Record) (err error) {
	defer func() { t.unsaved.Store(err != nil) }()
	rec.BootID = t.BootID
	if t.origin != nil {
		if err := t.origin.Save(rec); err != nil {
			return err
		}
	}
	return t.slot.Save(rec)
}

// admit puts a task in the registry and keeps its set fresh until it ends.
func (d *Driver) admit(t *task) error {
	d.tasks.add(t)
	if !d.spawn(func(ctx context.Context) { d.supervise(ctx, t) }) {
		d.tasks.remove(t)
		return errClosed
	}
	return nil
}

func (d *Driver) supervise(ctx context.Context, t *task) {
	upkeepCtx, endUpkeep := context.WithCancel(ctx)
	var upkeep sync.WaitGroup
	upkeep.Go(func() { t.rotator.Run(upkeepCtx) })
	upkeep.Go(func() { t.watchSignalKill(upkeepCtx) })
	upkeep.Go(func() { t.siblings.Watch(upkeepCtx) })

	exit, at, err := t.awaitEnd(ctx)
	endUpkeep()
	upkeep.Wait()
	if err != nil {
		return // the plugin is going, and the task is not
	}
	t.rotator.MarkStopped()
	d.tasks.releaseUser(t)
	t.exit, t.endedAt = exit, at
	close(t.done)
}

func (t *task) awaitEnd(ctx context.Context) (Exit, time.Time, error) {
	if t.process != nil {
		exit, err := t.process.Wait(ctx)
		return exitOf(exit), exit.At, err
	}
	select {
	case <-t.supplyEnds:
		return Exit{}, time.Now(), nil
	case <-ctx.Done():
		return Exit{}, time.Time{}, ctx.Err()
	}
}

func exitOf(exit shim.Exit) Exit {
	result := Exit{Code: exit.Code, Signal: exit.Signal, OOMKilled: exit.OOMKilled}
	if exit.Failure != "" {
		result.Err = errors.New(exit.Failure)
	}
	return result
}

func (t *task) ended() bool {
	select {
	case <-t.done:
		return true
	default:
		return false
	}
}

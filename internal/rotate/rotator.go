package rotate

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// Task is what a rotator needs of the task that it serves.
type Task struct {
	// Record passes to the rotator, which calls Save after each change to it.
	Record *state.Record
	Save   func(*state.Record) error

	Issuer  Issuer
	Readers []Reader
	// Forbidden, if set, is why the rules no longer let the job have a new leaf.
	// Its roots are still kept fresh.
	Forbidden error

	// Event shows a line to the job's owner. Nomad keeps ten, so routine
	// renewals send none.
	Event  func(message string)
	Logger hclog.Logger
}

// Rotator keeps one task's set fresh. One goroutine renews, and one for each
// reader writes and reloads, so neither a slow Consul nor a slow program holds
// up the rest.
type Rotator struct {
	node    *Node
	task    Task
	readers []*reader

	wake     wait.Signal
	requests chan chan<- error // to renew now
	done     chan struct{}

	// mu guards task.Record, the fields below, and each reader's onDisk.
	mu       sync.Mutex
	troubles int           // how many have been announced and not cleared
	saved    chan struct{} // closed and replaced at each change
}

// NewRotator returns a rotator that does nothing until Prepare or Run.
func (n *Node) NewRotator(task Task) *Rotator {
	r := &Rotator{
		node:     n,
		task:     task,
		wake:     wait.NewSignal(),
		requests: make(chan chan<- error),
		done:     make(chan struct{}),
		saved:    make(chan struct{}),
	}
	if task.Record.Notified == nil {
		task.Record.Notified = map[string]*identity.Bundle{}
	}
	for _, spec := range task.Readers {
		r.readers = append(r.readers, newReader(r, spec))
	}
	return r
}

// Prepare saves the record and then writes its set for every reader, before a
// task starts. A reader that has yet to start will load this one.
func (r *Rotator) Prepare() error {
	bundle := r.current()
	err := r.update(func(rec *state.Record) {
		rec.Status.NextRenewal = renewalTime(bundle, r.task.Issuer.Mints(), rec.Status.LastRenewal)
		for _, reader := range r.readers {
			reader.onDisk = bundle
			if rec.Notified[reader.Name] == nil && !reader.MayBeRunning {
				rec.Notified[reader.Name] = bundle
			}
		}
	})
	if err != nil {
		return err
	}
	for _, reader := range r.readers {
		if _, err := reader.Publish(bundle); err != nil {
			return err
		}
	}
	return nil
}

// Run keeps the set fresh until ctx ends. Nothing is written after it returns.
func (r *Rotator) Run(ctx context.Context) {
	defer close(r.done)
	defer r.node.join(r)()

	var readers sync.WaitGroup
	defer readers.Wait()
	for _, reader := range r.readers {
		readers.Go(func() { reader.run(ctx) })
	}
	(&renewer{Rotator: r}).run(ctx)
}

// Renew gets a new leaf now and waits until it is on disk.
func (r *Rotator) Renew(ctx context.Context) error {
	result := make(chan error, 1)
	select {
	case r.requests <- result:
	case <-r.done:
		return errStopped
	case <-ctx.Done():
		return ctx.Err()
	}
	select {
	case err := <-result:
		if err != nil {
			return err
		}
		return r.awaitWritten(ctx)
	case <-ctx.Done():
		return ctx.Err()
	}
}

var errStopped = errors.New("the task has stopped")

func (r *Rotator) awaitWritten(ctx context.Context) error {
	for {
		r.mu.Lock()
		saved, written := r.saved, true
		var failure error
		for _, reader := range r.readers {
			if reader.onDisk != r.task.Record.Current {
				written, failure = false, errors.Join(failure, reader.writing.cause)
			}
		}
		r.mu.Unlock()
		if written || failure != nil {
			return failure
		}
		select {
		case <-saved:
		case <-r.done:
			return errStopped
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// Status returns what operators see of the task.
func (r *Rotator) Status() state.Status {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.task.Record.Status
}

// SaveAgain writes the record as it is, for when its file is missing.
func (r *Rotator) SaveAgain() { r.note(func(*state.Record) {}) }

// CountSignalKill records that the reload signal killed the task's program.
func (r *Rotator) CountSignalKill() {
	r.note(func(rec *state.Record) { rec.Status.SignalKills++ })
}

// MarkStopped records that the task has ended. Call it after Run has returned.
func (r *Rotator) MarkStopped() {
	r.note(func(rec *state.Record) {
		r.troubles = 0
		rec.Status.Stopped, rec.Status.NextRenewal = true, time.Time{}
	})
}

func (r *Rotator) current() *identity.Bundle {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.task.Record.Current
}

// adopt makes set the current one. The record comes first: were the files
// ahead of it, a crash would bring the older set back.
func (r *Rotator) adopt(bundle *identity.Bundle) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	rec := r.task.Record
	before := *rec
	if rec.Current == nil || rec.Current.Leaf().Fingerprint() != bundle.Leaf().Fingerprint() {
		rec.Status.LastRenewal = r.node.now()
		rec.Status.NextRenewal = renewalTime(bundle, r.task.Issuer.Mints(), rec.Status.LastRenewal)
		rec.Status.Renewals.OK++
	}
	rec.Current = bundle
	if err := r.saveLocked(); err != nil {
		*rec = before
		return err
	}
	r.wakeReaders()
	return nil
}

func (r *Rotator) wakeReaders() {
	for _, reader := range r.readers {
		reader.wake.Notify()
	}
}

func (r *Rotator) update(change func(*state.Record)) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	change(r.task.Record)
	return r.saveLocked()
}

// note is update for changes whose loss costs, at worst, a repeated reload or a
// stale line of status.
func (r *Rotator) note(change func(*state.Record)) {
	if err := r.update(change); err != nil {
		r.task.Logger.Warn("status not saved", "error", err)
	}
}

func (r *Rotator) saveLocked() error {
	r.describeLocked()
	close(r.saved)
	r.saved = make(chan struct{})
	return r.task.Save(r.task.Record)
}

// describeLocked brings the derived parts of the status up to date.
func (r *Rotator) describeLocked() {
	rec := r.task.Record
	status := &rec.Status
	status.Failing = r.troubles > 0
	bundle := rec.Current
	if bundle == nil {
		return
	}
	cert := bundle.Certificate()
	status.SPIFFEID, status.Serial, status.SignedBy = bundle.ID().String(), bundle.Serial(), cert.Issuer.CommonName
	status.DNSNames, status.IPAddresses = cert.DNSNames, bundle.IPAddresses()
	status.NotAfter, status.NotifiedNotAfter = bundle.NotAfter(), bundle.NotAfter()
	for _, reader := range r.readers {
		notified, onDisk := rec.Notified[reader.Name], reader.onDisk
		if onDisk == nil {
			onDisk = notified // all that we know until the first write after recovery
		}
		status.NotAfter = soonerExpiry(status.NotAfter, onDisk)
		status.NotifiedNotAfter = soonerExpiry(status.NotifiedNotAfter, notified)
	}
}

func soonerExpiry(expiry time.Time, bundle *identity.Bundle) time.Time {
	if bundle != nil && bundle.NotAfter().Before(expiry) {
		return bundle.NotAfter()
	}
	return expiry
}

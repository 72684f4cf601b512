package state

import (
	"cmp"
	"crypto/rand"
	"errors"
	"io/fs"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/deliver"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/syserr"
)

// Storage is where a record is saved. A Slot is one.
type Storage interface {
	Save(*Contents) error
	SaveStatus(Summary) error
}

// Record is the one owner of a task's Contents. Every change goes through it, and
// is saved before the call returns. It is safe for concurrent use.
type Record struct {
	storage []Storage
	logger  hclog.Logger
	// status is a copy, so that a reader never waits for the disk.
	status atomic.Pointer[Status]
	// unsaved is set while the storage is behind.
	unsaved atomic.Bool

	mu       sync.Mutex
	contents Contents
	// published holds the bundle that each subscriber has available.
	published map[string]*identity.Bundle
	// failing counts the runs of failures that have been announced, and not ended.
	failing int
}

// NewRecord takes over contents. It saves nothing until the first change.
func NewRecord(contents Contents, logger hclog.Logger, storage ...Storage) *Record {
	if contents.Notified == nil {
		contents.Notified = map[string]*identity.Bundle{}
	}
	contents.Status.Programs = nil // each subscriber says again what holds now
	r := &Record{storage: storage, logger: logger, contents: contents, published: map[string]*identity.Bundle{}}
	r.status.Store(&contents.Status)
	return r
}

// Open returns a slot's record, or an empty one in place of one that is missing or
// damaged. It fails only if the record may be whole, and a later attempt may read it.
//
// origin is the task's slot at its start. If state_dir has changed since, the
// record is kept in both: the task's handle leads only to origin, however often
// the setting changes, and the commands read only slot.
func Open(slot, origin Slot, logger hclog.Logger) (*Record, error) {
	contents, err := origin.Load()
	storage := []Storage{slot}
	switch {
	case origin == slot, syserr.IsShortage(err):
	case err == nil:
		storage = []Storage{origin, slot}
	default:
		contents, err = slot.Load()
	}
	switch {
	case err == nil:
		return NewRecord(*contents, logger, storage...), nil
	case syserr.IsShortage(err):
		return nil, err
	case !errors.Is(err, fs.ErrNotExist):
		logger.Warn("replacing a record that cannot be read", "error", err)
	}
	return NewRecord(Contents{}, logger, storage...), nil
}

// Assign says which running task the record is for.
func (r *Record) Assign(task nomad.Task, service string, issuer config.Issuer, bootID string) {
	r.mu.Lock()
	r.contents.AllocDir, r.contents.BootID = task.AllocDir, bootID
	status := &r.contents.Status
	status.Namespace, status.JobID, status.Group = task.Namespace, cmp.Or(task.JobID, task.JobName), task.Group
	status.Task, status.AllocID, status.Service, status.Issuer, status.Stopped = task.Name, task.AllocID, service, issuer, false
	r.deriveStatus()
	r.status.Store(new(*status))
	r.mu.Unlock()
	if len(r.storage) > 1 {
		r.SaveAgain()
	}
}

// SetTokens replaces the task's own tokens. They are saved with the next bundle.
func (r *Record) SetTokens(tokens Tokens) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.contents.Tokens = tokens
}

// Status returns what operators see of the task.
func (r *Record) Status() Status { return *r.status.Load() }

// Tokens returns the task's own tokens.
func (r *Record) Tokens() Tokens {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.contents.Tokens
}

// AllocDir returns the directory whose removal ends the record.
func (r *Record) AllocDir() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.contents.AllocDir
}

// Current returns nil until the task has a bundle.
func (r *Record) Current() *identity.Bundle {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.contents.Current
}

// Notified returns the bundle that a subscriber's program last loaded, or nil.
func (r *Record) Notified(subscriber string) *identity.Bundle {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.contents.Notified[subscriber]
}

// Begin stores the bundle with which the task starts, just before it is published.
func (r *Record) Begin(bundle *identity.Bundle, renewAt time.Time, subscribers []deliver.Subscriber) error {
	return r.update(true, func(c *Contents) {
		c.Current, c.Status.NextRenewal = bundle, renewAt
		for _, s := range subscribers {
			r.published[s.Name] = bundle
			switch s.AtStart() {
			case deliver.NotStarted:
				c.Notified[s.Name] = bundle
			case deliver.MayLackBundle:
				delete(c.Notified, s.Name)
			}
		}
	})
}

// Replace makes bundle the current one, or changes nothing. It must come before
// the bundle is published, or a crash would bring the older one back.
func (r *Record) Replace(bundle *identity.Bundle, now, renewAt time.Time) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	c, before := &r.contents, r.contents
	if c.Current == nil || c.Current.Leaf().Fingerprint() != bundle.Leaf().Fingerprint() {
		c.Status.LastRenewal, c.Status.NextRenewal = now, renewAt
		c.Status.Renewals.OK++
	}
	c.Current = bundle
	err := r.save(true)
	if err != nil {
		*c = before
		r.status.Store(&before.Status)
	}
	return err
}

// SetPublished records that a subscriber has bundle available.
func (r *Record) SetPublished(subscriber string, bundle *identity.Bundle) {
	r.updateBestEffort(false, func(*Contents) { r.published[subscriber] = bundle })
}

// SetNotified records that a program has bundle. reloadedAt is zero if it needed
// no reload.
func (r *Record) SetNotified(subscriber string, bundle *identity.Bundle, reloadedAt time.Time) {
	r.updateBestEffort(true, func(c *Contents) {
		if c.Notified[subscriber] = bundle; !reloadedAt.IsZero() {
			c.Status.LastReload = reloadedAt
			c.Status.Reloads.OK++
		}
	})
}

// SetProgram replaces what the status says of one program.
func (r *Record) SetProgram(program Program) {
	r.updateBestEffort(false, func(c *Contents) {
		programs := slices.DeleteFunc(slices.Clone(c.Status.Programs), func(p Program) bool { return p.Task == program.Task })
		if program != (Program{Task: program.Task}) {
			programs = append(programs, program)
		}
		slices.SortFunc(programs, func(a, b Program) int { return cmp.Compare(a.Task, b.Task) })
		c.Status.Programs = programs
	})
}

// SetNextRenewal records when the next leaf will be asked for.
func (r *Record) SetNextRenewal(at time.Time) {
	r.updateBestEffort(false, func(c *Contents) { c.Status.NextRenewal = at })
}

// Attempt is a kind of work that can fail.
type Attempt int

// The kinds of attempt.
const (
	Renewing Attempt = iota
	Publishing
	Reloading
	Proxying
	Checking
)

// AddFailure records a failed attempt. If announced is set, the task counts as
// failing until a matching call of EndFailure.
func (r *Record) AddFailure(attempt Attempt, cause error, now time.Time, announced bool) {
	r.updateBestEffort(false, func(c *Contents) {
		c.Status.LastError, c.Status.LastErrorAt = cause.Error(), now
		switch attempt {
		case Renewing:
			c.Status.Renewals.Failed++
		case Reloading:
			c.Status.Reloads.Failed++
		}
		if announced {
			r.failing++
		}
	})
}

// EndFailure records that an announced failure is over.
func (r *Record) EndFailure() { r.updateBestEffort(false, func(*Contents) { r.failing-- }) }

// AddSignalKill records that the reload signal killed the task's program.
func (r *Record) AddSignalKill() {
	r.updateBestEffort(true, func(c *Contents) { c.Status.SignalKills++ })
}

// MarkStopped records that the task has ended.
func (r *Record) MarkStopped() {
	r.updateBestEffort(true, func(c *Contents) {
		r.failing, c.Status.Stopped, c.Status.NextRenewal, c.Status.Programs = 0, true, time.Time{}, nil
	})
}

// SaveAgain writes the record as it is, for when its file is missing or behind.
func (r *Record) SaveAgain() { r.updateBestEffort(true, func(*Contents) {}) }

// updateBestEffort is for changes whose loss costs, at worst, a repeated reload or
// a stale line of status.
func (r *Record) updateBestEffort(whole bool, change func(*Contents)) {
	if err := r.update(whole, change); err != nil {
		r.logger.Warn("status not saved", "error", err)
	}
}

func (r *Record) update(whole bool, change func(*Contents)) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	change(&r.contents)
	return r.save(whole)
}

// save writes the file that holds the key only if whole is set, or if no status
// can be tied to that file yet.
func (r *Record) save(whole bool) (err error) {
	r.deriveStatus()
	next := r.contents
	if whole = whole || next.Revision == ""; whole {
		next.Revision = rand.Text()
	}
	for _, storage := range r.storage {
		if whole {
			err = cmp.Or(err, storage.Save(&next))
		} else {
			err = cmp.Or(err, storage.SaveStatus(next.Summary))
		}
	}
	r.status.Store(&next.Status)
	r.unsaved.Store(err != nil || !whole && r.unsaved.Load())
	if err == nil {
		r.contents.Revision = next.Revision
	}
	return err
}

func (r *Record) deriveStatus() {
	status, current := &r.contents.Status, r.contents.Current
	if status.Failing = r.failing > 0; current == nil {
		return
	}
	cert := current.Certificate()
	status.SPIFFEID, status.Serial, status.SignedBy = current.ID().String(), current.Serial(), cert.Issuer.CommonName
	status.DNSNames, status.IPAddresses = cert.DNSNames, current.IPAddresses()
	// After a recovery, a subscriber has what it was notified of until it publishes.
	available := maps.Clone(r.contents.Notified)
	maps.Copy(available, r.published)
	status.NotAfter, status.NotifiedNotAfter = soonestExpiry(current, available), soonestExpiry(current, r.contents.Notified)
}

func soonestExpiry(current *identity.Bundle, others map[string]*identity.Bundle) time.Time {
	soonest := current.NotAfter()
	for _, bundle := range others {
		if bundle.NotAfter().Before(soonest) {
			soonest = bundle.NotAfter()
		}
	}
	return soonest
}

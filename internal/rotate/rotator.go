package rotate

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/deliver"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// Grant says what a task may ask the issuer for.
type Grant interface {
	// Credential chooses between the task's own token and the plugin's.
	Credential(taskToken string) (issuer.Credential, error)
	// Spec returns what the task's certificate must name.
	Spec(datacenter, trustDomain string) (identity.Spec, error)
}

// Task is what a rotator needs of the task that it serves.
type Task struct {
	Record *state.Record
	Grant  Grant
	// Forbidden, if set, is why the rules no longer let the job have a new leaf.
	// Its roots are still kept fresh.
	Forbidden error

	// Event shows a line to the job's owner. Nomad keeps only ten, so routine
	// renewals send none.
	Event  func(message string)
	Logger hclog.Logger
}

// Rotator keeps one task's bundle fresh. One goroutine renews it, and one for each
// subscriber publishes and reloads. They share only the record, so neither a slow
// issuer nor a slow program holds up the rest.
type Rotator struct {
	Task

	manager       *Manager
	issuer        issuer.Issuer
	subscriptions []*subscription

	wake     wait.Signal
	requests chan chan<- error // to renew now
	done     chan struct{}
}

// NewRotator returns a rotator that does nothing until it is called.
func (m *Manager) NewRotator(task Task) *Rotator {
	return &Rotator{Task: task, manager: m, issuer: m.issuer, wake: wait.NewSignal(), requests: make(chan chan<- error), done: make(chan struct{})}
}

// Subscribe adds subscribers to the bundle. Call it before Publish and Run.
func (r *Rotator) Subscribe(subscribers ...deliver.Subscriber) {
	for _, subscriber := range subscribers {
		r.subscriptions = append(r.subscriptions, newSubscription(r, subscriber))
	}
}

// Run keeps the bundle fresh until ctx ends. Nothing is written after it returns.
func (r *Rotator) Run(ctx context.Context) {
	defer close(r.done)
	defer r.manager.join(r)()

	var wg sync.WaitGroup
	defer wg.Wait()
	for _, s := range r.subscriptions {
		wg.Go(func() { s.run(ctx) })
	}
	(&renewer{Rotator: r}).run(ctx)
}

var errStopped = errors.New("the task has stopped")

// Renew gets a new leaf now, and waits until every subscriber has published it.
func (r *Rotator) Renew(ctx context.Context) error {
	result := make(chan error, 1)
	select {
	case r.requests <- result:
	case <-r.done:
		return errStopped
	case <-ctx.Done():
		return ctx.Err()
	}
	var err error
	select {
	case err = <-result:
	case <-ctx.Done():
		return ctx.Err()
	}
	for _, s := range r.subscriptions {
		if err == nil {
			err = s.awaitPublished(ctx)
		}
	}
	return err
}

func (r *Rotator) renewAt(bundle *identity.Bundle) time.Time {
	return r.issuer.RenewAt(bundle, r.Record.Status().LastRenewal)
}

// replace stores a new bundle, and then has it published.
func (r *Rotator) replace(bundle *identity.Bundle) error {
	now := r.manager.now()
	err := r.Record.Replace(bundle, now, r.issuer.RenewAt(bundle, now))
	if err == nil {
		r.wakeSubscriptions()
	}
	return err
}

func (r *Rotator) wakeSubscriptions() {
	for _, s := range r.subscriptions {
		s.wake.Notify()
	}
}

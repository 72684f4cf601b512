// Package driver runs a task's lifecycle: it obtains the certificate, publishes
// it, starts the process and keeps both going until Nomad stops the task.
//
// It works in plain Go types. Package plugin puts it on Nomad's wire protocol.
package driver

import (
	"context"
	"errors"
	"os"
	"sync"

	"github.com/hashicorp/go-hclog"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/node"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

var errClosed = errors.New("the plugin is shutting down")

// Driver serves every leaf task of one Nomad client. Its methods are safe for
// concurrent use.
type Driver struct {
	logger hclog.Logger
	events chan Event
	tasks  *registry
	ticker wait.AlignedTicker

	// ctx ends at Close, which then waits for every goroutine in background.
	ctx        context.Context
	cancel     context.CancelFunc
	background sync.WaitGroup

	// mu guards the rest, which is fixed once node is set.
	mu         sync.Mutex
	config     config.Plugin
	mhzPerCore float64
	node       *node.Node
}

// New returns a driver with the default settings. It starts nothing, because
// Nomad also launches the plugin just to ask about it, while another instance
// may be at work.
func New(logger hclog.Logger) *Driver {
	d := &Driver{logger: logger, events: make(chan Event, eventBacklog), tasks: newRegistry(), ticker: wait.NewAlignedTicker()}
	d.ctx, d.cancel = context.WithCancel(context.Background())
	// Nomad always configures a plugin before using it, and reports any error then.
	d.config, _ = config.DecodePlugin(nil, os.Getenv)
	return d
}

// Configure sets the plugin block and the speed of a core, 0 if unknown. It
// starts nothing, and has no effect once the driver is at work.
func (d *Driver) Configure(settings config.Plugin, mhzPerCore float64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.node == nil {
		d.config, d.mhzPerCore = settings, mhzPerCore
	}
}

// Close ends the driver's own work. Tasks keep running, for the next plugin to
// recover.
func (d *Driver) Close() {
	d.mu.Lock()
	d.cancel()
	d.mu.Unlock()
	d.background.Wait()
	for _, t := range d.tasks.all() {
		t.program.Detach()
	}
}

// untilClose returns a context that also ends when the driver closes.
func (d *Driver) untilClose(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(d.ctx, cancel)
	return ctx, func() {
		stop()
		cancel()
	}
}

// startNode builds and runs the node-wide parts, the first time that it is called.
func (d *Driver) startNode() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.node != nil {
		return
	}
	if d.node = node.New(d.config, d.logger); d.ctx.Err() == nil {
		d.background.Go(func() { d.node.Run(d.ctx, nodeTasks{d}) })
	}
}

// nodeTasks keeps what only the node may call out of the driver's exported methods.
type nodeTasks struct{ *Driver }

func (n nodeTasks) InUse(slot state.Slot) bool {
	t := n.tasks.in(slot)
	return t != nil && t.awaited.Load() && !t.ended()
}

func (n nodeTasks) Evict(slot state.Slot) error { return n.evict(slot) }

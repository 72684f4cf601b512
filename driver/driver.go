// Package driver runs the life of a task: it obtains the certificate, publishes
// it, starts the process and keeps both going until Nomad stops the task.
//
// It works in plain Go types; package plugin puts it on Nomad's wire.
package driver

import (
	"context"
	"errors"
	"os"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/metrics"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad/rejoin"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/rotate"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

var errClosed = errors.New("the plugin is shutting down")

// Driver serves every leaf task of one Nomad client. Its methods are safe for
// concurrent use.
type Driver struct {
	logger hclog.Logger
	events chan Event
	health *health
	tasks  *registry
	ticker wait.AlignedTicker

	// ctx ends at Close, which then waits for every goroutine in background.
	ctx        context.Context
	cancel     context.CancelFunc
	background sync.WaitGroup

	mu      sync.Mutex
	serving bool

	// The rest is fixed once serving is set.
	config       config.Plugin
	mhzPerCore   float64
	consul       *consul.Client
	rotation     *rotate.Node
	metrics      *metrics.Metrics
	servingSince time.Time
}

// New returns a driver with the default settings. It starts nothing, because
// Nomad also launches the plugin just to ask about it, while another instance
// may be at work.
func New(logger hclog.Logger) *Driver {
	d := &Driver{logger: logger, events: make(chan Event, eventBacklog), health: newHealth(), tasks: newRegistry(), ticker: wait.NewAlignedTicker()}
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
	if !d.serving {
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
		if t.process != nil {
			t.process.Detach()
		}
	}
}

// serve starts the node-wide work, the first time that it is called.
func (d *Driver) serve() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.serving {
		return
	}
	d.serving, d.servingSince = true, time.Now()
	if err := d.config.Environment.TokenWarning(); err != nil {
		d.logger.Warn(err.Error())
	}

	d.consul = consul.New(consul.Options{
		Settings:    d.config.Consul,
		Issuer:      d.config.Issuer,
		Rules:       d.config.Rules,
		RequireRule: d.config.RequireRule,
		Logger:      d.logger.Named("consul"),
		OnRoots:     func(roots *identity.Roots) { d.rotation.RootsChanged(roots) },
		OnHealth:    d.consulHealthChanged,
		OnRequest:   func(operation string, err error) { d.metrics.CountRequest(operation, err) },
	})
	d.rotation = rotate.NewNode(authority{d.consul}, d.config.RotationWindow)
	d.metrics = metrics.New(d.statuses, d.consul.Servers)
	d.health.onChange = d.setHealthMetrics
	d.setStateDirHealth(state.Probe(d.config.StateDir))

	d.spawnLocked(d.consul.Run)
	d.spawnLocked(d.rotation.Run)
	d.spawnLocked(d.serveControl)
	d.spawnLocked(d.watchStateDir)
	d.spawnLocked(d.sweep)
	if address := d.config.MetricsAddress; address != "" {
		d.spawnLocked(func(ctx context.Context) { d.metrics.Serve(ctx, address, d.logger.Named("metrics")) })
	}
	if d.config.Nomad.Rejoin {
		d.spawnLocked(func(ctx context.Context) { rejoin.Run(ctx, d.config, d.logger.Named("rejoin")) })
	}
}

// spawn runs work until Close. It reports false, and runs nothing, after Close.
func (d *Driver) spawn(work func(context.Context)) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.spawnLocked(work)
}

func (d *Driver) spawnLocked(work func(context.Context)) bool {
	if d.ctx.Err() != nil {
		return false
	}
	d.background.Go(func() { work(d.ctx) })
	return true
}

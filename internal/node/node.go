// Package node builds and runs what all of a Nomad client's tasks share: the
// issuer, rotation, the proxies' watches, state_dir, health, and the plugin's two listeners.
package node

import (
	"context"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/control"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/watch"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/metrics"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad/rejoin"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/rotate"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// checkInterval is how often state_dir and what it holds are looked at.
const checkInterval = 5 * time.Second

// Node is the node-wide parts, each built from the ones before it.
type Node struct {
	Config   config.Plugin
	Metrics  *metrics.Metrics
	Issuer   issuer.Issuer
	Rotation *rotate.Manager
	Mesh     *watch.Hub
	Store    *state.Store

	logger    hclog.Logger
	ticker    wait.AlignedTicker
	startedAt time.Time
	health    health
}

// Tasks is what the node needs of the driver's tasks.
type Tasks interface {
	control.Renewer
	control.Prober
	// InUse reports whether Nomad is waiting for the task in a slot to end.
	InUse(state.Slot) bool
	// Evict ends whatever runs in a slot. The caller holds the slot's lock.
	Evict(state.Slot) error
	// Proxies describes the chosen tasks' proxies, with the counters that arrive before ctx ends.
	Proxies(ctx context.Context, chosen func(state.TaskID) bool) map[state.TaskID]mesh.Status
}

// New builds a node, and creates state_dir. It starts nothing.
func New(settings config.Plugin, logger hclog.Logger) *Node {
	if err := settings.Environment.TokenWarning(); err != nil {
		logger.Warn(err.Error())
	}
	n := &Node{Config: settings, Metrics: metrics.New(), logger: logger, ticker: wait.NewAlignedTicker(), startedAt: time.Now()}
	n.Issuer = NewIssuer(issuer.Options{Plugin: settings, Logger: logger.Named("consul"), OnRequest: n.Metrics.CountRequest})
	n.Rotation = rotate.NewManager(timedIssuer{n.Issuer, n.Metrics}, settings.RotationWindow)
	n.Mesh = watch.NewHub(settings.Consul, n.Metrics.CountRequest)
	n.Store = state.NewStore(settings.StateDir)

	n.health.changed = make(chan struct{})
	n.health.issuer.Unavailable = errfix.Reword(errNoAnswerYet, "Waiting for "+n.Issuer.Name()+"'s first answer")
	n.setStateDirHealth(state.Probe(settings.StateDir))
	return n
}

// Run does the node's background work until ctx ends.
func (n *Node) Run(ctx context.Context, tasks Tasks) {
	var wg sync.WaitGroup
	defer n.Mesh.Close()
	defer wg.Wait()
	wg.Go(func() { n.Issuer.Watch(ctx, n.Rotation.RootsChanged, n.setIssuerHealth) })
	wg.Go(func() { n.Rotation.Run(ctx) })
	wg.Go(func() { n.serveControl(ctx, tasks) })
	wg.Go(func() { n.watchStateDir(ctx) })
	wg.Go(func() {
		for wait.Sleep(ctx, n.ticker.Next(checkInterval)) {
			n.CollectGarbage(ctx, tasks)
		}
	})
	if address := n.Config.MetricsAddress; address != "" {
		snapshot := func() metrics.Snapshot { return n.snapshot(ctx, tasks) }
		wg.Go(func() { n.Metrics.Serve(ctx, address, snapshot, n.logger.Named("metrics")) })
	}
	if n.Config.Nomad.Rejoin {
		wg.Go(func() { rejoin.Run(ctx, n.Config, n.logger.Named("rejoin")) })
	}
}

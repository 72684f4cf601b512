package node

import (
	"context"
	"sync"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/control"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// RecoveryGracePeriod is how long Nomad is given to hand its tasks to a new plugin.
const RecoveryGracePeriod = 15 * time.Second

// Report describes the plugin to the commands.
func (n *Node) Report() control.Report {
	health, _ := n.Health()
	report := control.Report{Health: health.Health, Settings: n.Config.Summary(), Tasks: n.Store.Statuses()}
	// Unclaimed tasks are left running, in case Nomad is only slow.
	if time.Since(n.startedAt) >= RecoveryGracePeriod {
		report.Unclaimed = n.Store.Unclaimed()
	}
	return report
}

// serveControl answers the command line whenever state_dir can hold its socket,
// and listens again if the socket is removed.
func (n *Node) serveControl(ctx context.Context, tasks Tasks) {
	for reported := false; ctx.Err() == nil; {
		err := state.MakeDir(n.Config.StateDir)
		if err == nil {
			err = n.serveWhileReachable(ctx, tasks)
		}
		if err != nil {
			if !reported {
				n.logger.Warn("the status, renew and doctor commands cannot reach this plugin", "error", err)
			}
			wait.Sleep(ctx, checkInterval)
		}
		reported = err != nil
	}
}

// serveWhileReachable leaves the socket alone if a later plugin answers on it.
func (n *Node) serveWhileReachable(ctx context.Context, tasks Tasks) error {
	ctx, cancel := context.WithCancel(ctx)
	var watch sync.WaitGroup
	defer watch.Wait()
	defer cancel()
	watch.Go(func() {
		defer cancel()
		for wait.Sleep(ctx, n.ticker.Next(checkInterval)) && !control.Vacant(n.Config.StateDir) {
		}
	})
	return control.Serve(ctx, n.Config.StateDir, commands{tasks, n})
}

// commands is all that the control socket offers.
type commands struct {
	Tasks
	*Node
}

func (c commands) ProxiesOf(ctx context.Context, allocID string) map[string]mesh.Status {
	ctx, cancel := context.WithTimeout(ctx, proxyTimeout)
	defer cancel()
	byTask := map[string]mesh.Status{}
	for id, status := range c.Proxies(ctx, func(id state.TaskID) bool { return id.AllocID == allocID }) {
		byTask[id.Task] = status
	}
	return byTask
}

package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/control"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

var errNoAnswerYet = errors.New("the issuer has not answered yet")

// Health says whether the node could issue a certificate and keep its record.
type Health struct {
	control.Health

	// Pending is set until the issuer has first reported.
	Pending     bool
	TrustDomain string
}

type health struct {
	mu       sync.Mutex
	issuer   issuer.Health
	stateDir error
	changed  chan struct{} // closed and replaced at each change
}

// Health also returns a channel that is closed when the health changes.
func (n *Node) Health() (Health, <-chan struct{}) {
	n.health.mu.Lock()
	defer n.health.mu.Unlock()
	return n.health.summary(), n.health.changed
}

func (h *health) summary() Health {
	summary := Health{Pending: errors.Is(h.issuer.Unavailable, errNoAnswerYet), TrustDomain: h.issuer.TrustDomain}
	summary.Reason, summary.Fix = errfix.Texts(cmp.Or(h.stateDir, h.issuer.Unavailable))
	if summary.Ready = summary.Reason == ""; summary.Ready {
		summary.Impaired, summary.ImpairedFix = errfix.Texts(h.issuer.Impaired)
	}
	return summary
}

func (h *health) update(change func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	before := h.summary()
	if change(); h.summary() != before {
		close(h.changed)
		h.changed = make(chan struct{})
	}
}

func (n *Node) setIssuerHealth(health issuer.Health) {
	n.health.update(func() { n.health.issuer = health })
	if health.Unavailable == nil {
		n.Rotation.Wake()
	}
}

func (n *Node) setStateDirHealth(err error) {
	var before error
	n.health.update(func() { before, n.health.stateDir = n.health.stateDir, err })
	switch {
	case fmt.Sprint(err) == fmt.Sprint(before):
	case err != nil:
		n.logger.Warn("no task can start or renew", "error", err)
	default:
		n.logger.Info("state_dir works again")
		n.Rotation.Wake()
	}
}

// watchStateDir keeps the node's health in step with state_dir, and the records
// there in step with the tasks.
func (n *Node) watchStateDir(ctx context.Context) {
	for failedBefore := false; wait.Sleep(ctx, n.ticker.Next(checkInterval)); {
		err := state.Probe(n.Config.StateDir)
		// One failure is not enough, since Nomad may stop a system job's task on an
		// unhealthy node.
		if err == nil || failedBefore {
			n.setStateDirHealth(err)
		}
		if failedBefore = err != nil; err == nil {
			n.Store.Repair()
		}
	}
}

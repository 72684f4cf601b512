package driver

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/control"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/cgroup"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/sandbox"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/version"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// firstVerdictWait spares a healthy node an unhealthy first fingerprint. It is
// short, because the client neither opens its API nor recovers tasks meanwhile.
const firstVerdictWait = 500 * time.Millisecond

// health is whether this node could issue a certificate and keep its record.
type health struct {
	mu      sync.Mutex
	state   healthState
	changed chan struct{} // closed and replaced at each change
	// onChange is set before the first update.
	onChange func(control.Health)
}

type healthState struct {
	consul      consul.Health
	consulHeard bool
	// stateDirProblem ends in stateDirFix.
	stateDirProblem, stateDirFix string
}

func (s healthState) verdict() control.Health {
	switch {
	case s.stateDirProblem != "":
		return control.Health{Reason: s.stateDirProblem, Fix: s.stateDirFix}
	case !s.consulHeard:
		return control.Health{Reason: "Waiting for Consul's first answer"}
	}
	return control.Health{
		Ready: s.consul.Ready, Reason: s.consul.Reason, Fix: s.consul.Fix,
		Impaired: s.consul.Impaired, ImpairedFix: s.consul.ImpairedFix,
	}
}

func newHealth() *health { return &health{changed: make(chan struct{})} }

func (h *health) get() (healthState, <-chan struct{}) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.state, h.changed
}

func (h *health) update(change func(*healthState)) {
	h.mu.Lock()
	defer h.mu.Unlock()
	before := h.state
	if change(&h.state); h.state != before {
		h.onChange(h.state.verdict())
		close(h.changed)
		h.changed = make(chan struct{})
	}
}

func (d *Driver) setHealthMetrics(verdict control.Health) {
	d.metrics.SetReady(verdict.Ready)
	d.metrics.SetImpaired(verdict.Impaired != "")
}

func (d *Driver) consulHealthChanged(verdict consul.Health) {
	d.health.update(func(s *healthState) {
		// An outage does not change which cluster the node belongs to.
		verdict.TrustDomain = cmp.Or(verdict.TrustDomain, s.consul.TrustDomain)
		s.consul, s.consulHeard = verdict, true
	})
	if verdict.Ready {
		d.rotation.Wake()
	}
}

// Fingerprint reports the driver's health and attributes, at once and at each
// change, until ctx ends.
func (d *Driver) Fingerprint(ctx context.Context) <-chan Fingerprint {
	d.serve()
	out := make(chan Fingerprint)
	go func() {
		defer close(out)
		if state, changed := d.health.get(); !state.consulHeard {
			select {
			case <-changed:
			case <-time.After(firstVerdictWait):
			}
		}
		for {
			state, changed := d.health.get()
			if !wait.Send(ctx, out, d.fingerprint(state)) {
				return
			}
			select {
			case <-changed:
			case <-ctx.Done():
				return
			}
		}
	}()
	return out
}

func (d *Driver) fingerprint(state healthState) Fingerprint {
	verdict := state.verdict()
	// commands says whether a task with a command could start here.
	confinable := d.config.Sandbox != config.SandboxLandlock || sandbox.LandlockABI() > 0

	fingerprint := Fingerprint{
		Healthy:     verdict.Ready,
		Description: cmp.Or(verdict.Reason, "Healthy"),
		Flags: map[string]bool{
			"driver.leaf":          true,
			"driver.leaf.commands": d.config.AllowCommands && confinable,
			// Nomad wakes blocked jobs on a changed attribute, not on health alone.
			"driver.leaf.ready": verdict.Ready,
		},
		Labels: map[string]string{
			"driver.leaf.version": version.String(),
			"driver.leaf.issuer":  string(d.config.Issuer),
			"driver.leaf.sandbox": string(d.config.Sandbox),
			"driver.leaf.cgroups": string(cgroup.Detect()),
		},
	}
	if domain := state.consul.TrustDomain; domain != "" {
		fingerprint.Labels["driver.leaf.trust_domain"] = domain
	}
	return fingerprint
}

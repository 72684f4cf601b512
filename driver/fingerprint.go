package driver

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/cgroup"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/pace"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/sandbox"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/version"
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
	onChange func(ready bool)
}

type healthState struct {
	consul          consul.Health
	consulHeard     bool
	stateDirProblem string
}

// problem is empty for a healthy node.
func (s healthState) problem() string {
	if s.consul.Ready {
		return s.stateDirProblem
	}
	return cmp.Or(s.stateDirProblem, s.consul.Reason, "Waiting for Consul's first answer")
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
		h.onChange(h.state.problem() == "")
		close(h.changed)
		h.changed = make(chan struct{})
	}
}

func (h *health) setStateDir(problem error) {
	h.update(func(s *healthState) {
		s.stateDirProblem = ""
		if problem != nil {
			s.stateDirProblem = problem.Error()
		}
	})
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
			if !pace.Send(ctx, out, d.fingerprint(state)) {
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
	problem := state.problem()
	// commands says whether a task with a command could start here.
	confinable := d.config.Sandbox != config.SandboxLandlock || sandbox.LandlockABI() > 0

	fingerprint := Fingerprint{
		Healthy:     problem == "",
		Description: cmp.Or(problem, "Healthy"),
		Flags: map[string]bool{
			"driver.leaf":          true,
			"driver.leaf.commands": d.config.AllowCommands && confinable,
			// Nomad wakes blocked jobs on a changed attribute, not on health alone.
			"driver.leaf.ready": problem == "",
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

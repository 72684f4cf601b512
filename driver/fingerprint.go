package driver

import (
	"cmp"
	"context"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/node"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/cgroup"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/sandbox"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/version"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// firstHealthTimeout keeps a healthy node's first fingerprint from being unhealthy. It is
// short, because the client neither opens its API nor recovers tasks meanwhile.
const firstHealthTimeout = 500 * time.Millisecond

// Fingerprint reports the driver's health and attributes, at once and at each
// change, until ctx ends.
func (d *Driver) Fingerprint(ctx context.Context) <-chan Fingerprint {
	d.startNode()
	out := make(chan Fingerprint)
	go func() {
		defer close(out)
		if health, changed := d.node.Health(); health.Pending {
			select {
			case <-changed:
			case <-time.After(firstHealthTimeout):
			}
		}
		for {
			health, changed := d.node.Health()
			if !wait.Send(ctx, out, d.fingerprint(health)) {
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

func (d *Driver) fingerprint(health node.Health) Fingerprint {
	// commands and proxy say whether such a task could start here.
	confinable := d.config.Sandbox != config.SandboxLandlock || sandbox.LandlockABI() > 0

	fingerprint := Fingerprint{
		Healthy:     health.Ready,
		Description: cmp.Or(health.Reason, "Healthy"),
		Flags: map[string]bool{
			"driver.leaf":          true,
			"driver.leaf.commands": d.config.AllowCommands && confinable,
			"driver.leaf.proxy":    d.config.AllowsProxies() && confinable,
			// Nomad wakes blocked jobs on a changed attribute, not on health alone.
			"driver.leaf.ready": health.Ready,
		},
		Labels: map[string]string{
			"driver.leaf.version": version.String(),
			"driver.leaf.issuer":  string(d.config.Issuer),
			"driver.leaf.sandbox": string(d.config.Sandbox),
			"driver.leaf.cgroups": string(cgroup.Detect()),
		},
	}
	if domain := health.TrustDomain; domain != "" {
		fingerprint.Labels["driver.leaf.trust_domain"] = domain
	}
	return fingerprint
}

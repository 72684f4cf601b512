package policy

import (
	"errors"
	"fmt"
	"slices"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/volume"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

// CheckMounts refuses the volumes and devices that no node takes. The shim checks the rest.
func CheckMounts(t config.Task, volumes []volume.Mount, devices []string) error {
	switch {
	case len(devices) > 0:
		return fmt.Errorf("device blocks (%q) are not supported; use deliver beside a task of another driver", devices[0])
	case len(volumes) > 0 && t.Command == "":
		return errors.New("volume_mount has no effect without a command; move it to the task that uses the volume")
	}
	_, err := volume.Check(volumes)
	return err
}

// CheckReloadAddresses keeps a job from having the plugin call other hosts.
func CheckReloadAddresses(job nomad.Task, t config.Task) error {
	checks := []*config.ReloadCheck{t.ReloadCheck}
	for _, block := range t.Deliver {
		checks = append(checks, block.ReloadCheck)
	}
	for _, check := range checks {
		if check != nil && !check.Address.Addr().IsLoopback() && !slices.Contains(job.Addresses, check.Address.Addr()) {
			return errfix.With(fmt.Errorf("reload_check.address: %s is neither loopback nor an address that Nomad gave this allocation", check.Address),
				`write a port, or a variable such as "${NOMAD_ADDR_https}"`)
		}
	}
	return nil
}

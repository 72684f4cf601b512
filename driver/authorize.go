package driver

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/policy"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/account"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/syserr"
)

// authorize decides what the job may have and whom it runs as, without asking Consul.
func (d *Driver) authorize(spec TaskSpec) (grant policy.Grant, user policy.User, proxy *proxyState, err error) {
	if proxy, err = d.authorizeProxy(spec); err == nil {
		grant, user, err = d.applyPolicy(spec)
	}
	if err != nil && !errors.Is(err, account.ErrUnavailable) && !syserr.IsShortage(err) {
		err = errfix.JobErrorf("%w", err)
	}
	return grant, user, proxy, err
}

func (d *Driver) applyPolicy(spec TaskSpec) (policy.Grant, policy.User, error) {
	if err := cmp.Or(checkMounts(spec), policy.CheckReloadAddresses(spec.task(), spec.Config)); err != nil {
		return policy.Grant{}, policy.User{}, err
	}
	grant, err := policy.Authorize(d.config, d.node.Issuer.Capabilities(), spec.task(), spec.Config)
	if err != nil {
		return grant, policy.User{}, err
	}
	chooseUser := policy.RunAs
	if !spec.Config.HasProcess() {
		chooseUser = policy.FileOwner
	}
	if spec.User == "" {
		// After a restart of its client Nomad no longer names the dynamic user,
		// to whom it has permanently given the task's directory.
		owner, err := directoryOwner(spec)
		if syserr.IsShortage(err) {
			return grant, policy.User{}, err
		}
		if user, err := chooseUser(d.config, spec.task(), owner); err == nil && user.Dynamic || errors.Is(err, account.ErrUnavailable) {
			return grant, user, err
		}
	}
	user, err := chooseUser(d.config, spec.task(), spec.User)
	return grant, user, err
}

func checkMounts(spec TaskSpec) error {
	for _, path := range spec.Mounts {
		if !slices.ContainsFunc(spec.Volumes, func(v Volume) bool { return v.Destination == path }) {
			return fmt.Errorf("volume_mount (%q) has no source; describe it in TaskSpec.Volumes", path)
		}
	}
	return policy.CheckMounts(spec.Config, spec.volumes(), spec.Devices)
}

// directoryOwner spells the owner of the task's directory as a dynamic user.
// A task has no capability to change that owner.
func directoryOwner(spec TaskSpec) (string, error) {
	dir, err := taskfs.OpenDir(spec.AllocDir, spec.Name)
	if err != nil {
		return "", err
	}
	defer dir.Close()
	return fmt.Sprintf("nomad-%d", dir.Info().Owner.UID), nil
}

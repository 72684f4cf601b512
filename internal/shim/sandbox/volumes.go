package sandbox

import (
	"errors"
	"slices"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/volume"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
)

// openVolumes runs in the host's namespaces, where it can ask about accounts.
func (s *Sandbox) openVolumes() error {
	c := s.config
	mounts, err := volume.Check(c.Volumes)
	if err != nil {
		return err
	}
	var mapping *volume.Mapping
	if c.DynamicUser {
		mapping = &volume.Mapping{User: c.User, MayRunAs: c.MayRunAs}
	}
	for _, m := range mounts {
		c.step("open the volume for %s", m.Destination)
		v, err := volume.Open(m, mapping)
		if err != nil {
			return err
		}
		s.volumes, s.volumeTops = append(s.volumes, v), append(s.volumeTops, v.Tree)
	}
	return nil
}

// checkVolumeSources refuses a volume that would show what the sandbox hides, since
// a new mount comes without the masks. allocParents hold every task's directories.
func (s *Sandbox) checkVolumeSources(p *accessPlan, allocParents []string) (err error) {
	if len(s.volumes) == 0 {
		return nil
	}
	hidden := p.hidden
	if !s.config.Landlock { // the plan hides nothing then
		if hidden, err = hiddenPaths(s.config); err != nil {
			return err
		}
	}
	const fix = "give the volume a directory of its own"
	for _, v := range s.volumes {
		for _, path := range slices.Concat(allocParents, hidden) {
			if v.Holds(path) {
				return v.Errorf("the volume contains %s, which no task may see; %s", path, fix)
			}
		}
		for _, dir := range withTargets(slices.Concat(allocParents, s.config.Hide)) {
			if _, ok := within(dir, v.HostPath()); ok {
				return v.Errorf("the volume lies within %s, which no task may see; %s", dir, fix)
			}
		}
	}
	return nil
}

// claimVolumes finishes with the volumes, when the task's first process is about to start.
func (s *Sandbox) claimVolumes() (err error) {
	for _, v := range s.volumes {
		err = errors.Join(err, v.Claim())
	}
	s.closeVolumes()
	return err
}

func (s *Sandbox) isVolumeTop(p taskfs.PathFD) bool {
	return slices.ContainsFunc(s.volumeTops, p.IsSame)
}

func (s *Sandbox) isUnclaimedVolume(path string) bool {
	return slices.ContainsFunc(s.volumes, func(v *volume.Volume) bool { return v.Unclaimed && v.Tree.IsAt(path) })
}

func (s *Sandbox) closeVolumes() {
	for _, v := range s.volumes {
		v.Close()
	}
	s.volumes = nil
}

// Notices returns what the job should hear about its volumes. Call it before Start.
func (s *Sandbox) Notices() (notices []string) {
	for _, v := range s.volumes {
		if v.Notice != "" {
			notices = append(notices, v.Notice)
		}
	}
	return notices
}

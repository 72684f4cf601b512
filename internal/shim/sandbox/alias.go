package sandbox

import (
	"cmp"
	"errors"
	"io/fs"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/account"
)

// aliases returns the paths of the task's directory and of the shared one, the
// real one first. From 1.8 on Nomad mounts both elsewhere too. It names those
// places in variables, but a job can overwrite variables, and on a host with
// bind mounts each place can have several paths.
func (p *accessPlan) aliases() (task, shared []string) {
	task, shared = []string{p.task.Path}, []string{p.shared.Path}
	for _, path := range p.mountPoints {
		switch {
		case p.task.IsAt(path) && !slices.Contains(task, path):
			task = append(task, path)
		case p.shared.IsAt(path) && !slices.Contains(shared, path):
			shared = append(shared, path)
		}
	}
	return task, shared
}

// mountAgain stands in for Nomad's mounts of the task's directories. After a
// reboot Nomad starts the task without them, yet points its variables there.
func (p *accessPlan) mountAgain(c Config, fds *taskfs.PathFDs) error {
	if !p.isNamedAsByNomad(c) || p.task.IsAt(c.MountDir) {
		return nil
	}
	path, err := filepath.EvalSymlinks(c.MountDir)
	if err != nil || filepath.Base(path) != filepath.Base(c.MountDir) || !isSafeFromRename(path, c.User) {
		return nil //nolint:nilerr // not a mount point that Nomad made
	}
	p.mountPoints = append(p.mountPoints, path, filepath.Join(path, "alloc"))
	point, err := fds.Open(path, unix.O_DIRECTORY|unix.O_NOFOLLOW)
	if err != nil {
		return err
	}
	if err := bind(p.task, point.ProcPath(), unix.MS_REC); err != nil {
		return err
	}
	if point, err = fds.Open(path, unix.O_DIRECTORY|unix.O_NOFOLLOW); err != nil {
		return err
	}
	if point, err = fds.OpenBeneath(point, "alloc"); err != nil {
		return err
	}
	return bind(p.shared, point.ProcPath(), 0)
}

func (p *accessPlan) isNamedAsByNomad(c Config) bool {
	return filepath.IsAbs(c.MountDir) && filepath.Base(c.MountDir) == filepath.Base(p.allocDir)+"-"+c.Task
}

// hasLostMountPoint is true after a reboot has emptied alloc_mounts_dir.
func (p *accessPlan) hasLostMountPoint(c Config) bool {
	var st unix.Stat_t
	return p.isNamedAsByNomad(c) && unix.Lstat(c.MountDir, &st) != nil
}

// remakeMountPoint mounts the task's directory where its variables say that it
// is. A job can forge those, so the mount point is made on a mask, never on the
// host, and after all else, so that no path is restored past a closed directory.
func (s *Sandbox) remakeMountPoint(p *accessPlan, fds *taskfs.PathFDs) error {
	parent, err := s.inspect(filepath.Dir(s.config.MountDir))
	if err != nil {
		return err
	}
	// Without either, the parent is beneath a mask already, or the job made it up.
	if dir := cmp.Or(parent.blocker, parent.resolved); dir != "" && !parent.isFile() {
		if err := p.masks.hide(dir); err != nil {
			return err
		}
	}
	point, err := p.masks.mountPoint(s.config.MountDir, true, fds)
	if err != nil {
		return err
	}
	return bind(p.task, point.ProcPath(), unix.MS_REC)
}

// shareWithinTask mounts the shared directory in the task's real one, as Nomad
// does in its alias, and adds that path to the given ones.
func (p *accessPlan) shareWithinTask(sharedPaths []string, fds *taskfs.PathFDs) ([]string, error) {
	point, err := fds.OpenBeneath(p.task, "alloc")
	switch {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, taskfs.ErrLink), err == nil && !point.IsDir():
		return sharedPaths, nil
	case err != nil:
		return nil, err
	case p.shared.IsAt(point.ProcPath()): // the host's mounts are shared, and it is listed
		return sharedPaths, nil
	}
	return append(sharedPaths, point.Path), bind(p.shared, point.ProcPath(), 0)
}

// isSafeFromRename reports whether no task can rename path or a directory above it.
func isSafeFromRename(path string, user account.User) bool {
	for path != "/" {
		path = filepath.Dir(path)
		var st unix.Stat_t
		if !filepath.IsAbs(path) || unix.Lstat(path, &st) != nil ||
			st.Uid == user.UID && user.UID != 0 || st.Mode&0o002 != 0 && st.Mode&unix.S_ISVTX == 0 {
			return false
		}
	}
	return true
}

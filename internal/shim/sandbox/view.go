package sandbox

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/account"
)

// buildView rearranges this thread's own mounts, to do what Landlock and file
// modes cannot. It returns the task's directory as Nomad names it to the task.
//
//  1. alloc/logs becomes read-only and cannot be renamed, by any path to it.
//  2. Empty file systems mask what the task must not see, and any directory
//     that would block its user from its own files.
//  3. What the task should have and step 2 masked is mounted in its old place.
//  4. A mount point that a reboot took from Nomad is made again.
//  5. Under Landlock, the mounts that the task cannot use are dropped.
func (s *Sandbox) buildView(p *accessPlan, fds *taskfs.PathFDs) (dir string, err error) {
	c := s.config
	if err := p.mountAgain(c, fds); err != nil {
		return "", err
	}
	taskPaths, sharedPaths := p.aliases()
	p.taskPaths = taskPaths
	lost := p.hasLostMountPoint(c)
	// These hold every task's directories.
	allocParents := []string{filepath.Dir(p.allocDir)}
	for _, alias := range taskPaths[1:] {
		allocParents = append(allocParents, filepath.Dir(alias))
	}
	if err := s.checkVolumeSources(p, allocParents); err != nil {
		return "", err
	}
	if lost || len(taskPaths) > 1 {
		if sharedPaths, err = p.shareWithinTask(sharedPaths, fds); err != nil {
			return "", err
		}
	}
	for _, path := range sharedPaths {
		if err := p.protectLogs(path, fds); err != nil {
			return "", err
		}
	}
	if c.Landlock {
		if err := p.maskPrivate(fds); err != nil {
			return "", err
		}
	}
	own, err := openOwn(append(slices.Clone(taskPaths), p.shared.Path), fds)
	if err != nil {
		return "", err
	}
	dir = taskPaths[len(taskPaths)-1]
	home := dir
	if lost {
		home = c.MountDir
	}
	if err := replaceEtcFiles(c, home, fds); err != nil {
		return "", err
	}
	concealed := slices.Concat(p.hidden, withTargets(allocParents))
	if c.Landlock {
		if err := p.maskHost(allocParents); err != nil {
			return "", err
		}
	}
	restoreOwn := func() error { return p.restoreOwn(own, c.User, fds) }
	if err := restoreOwn(); err != nil {
		return "", err
	}
	if err := p.restoreUnveiled(concealed, restoreOwn, fds); err != nil {
		return "", err
	}
	if lost {
		switch err := s.remakeMountPoint(p, fds); {
		case err == nil:
			dir, allocParents = c.MountDir, append(allocParents, filepath.Dir(c.MountDir))
		case !errors.Is(err, errNotOnMask) && !errors.Is(err, fs.ErrExist) && !isBadPath(err): // else the job made the path up
			return "", err
		}
	}
	if c.Landlock {
		err = p.pivotToMinimalRoot(allocParents, fds)
	}
	return dir, err
}

func replaceEtcFiles(c Config, home string, fds *taskfs.PathFDs) error {
	if c.ResolvConf != "" {
		if err := replaceFile(resolvConf, c.ResolvConf, fds); err != nil {
			return fmt.Errorf("the dns block needs a resolv.conf to replace: %w", err)
		}
	}
	if c.User.NoAccount {
		return addAccount(c, home, fds)
	}
	return nil
}

func (p *accessPlan) restoreOwn(own []taskfs.PathFD, user account.User, fds *taskfs.PathFDs) error {
	for _, dir := range own {
		if err := p.maskBlocker(dir.Path, user); err != nil {
			return err
		}
	}
	for _, dir := range own {
		if err := p.masks.restore(dir, unix.MS_REC, 0, fds); err != nil {
			return err
		}
	}
	return nil
}

func (p *accessPlan) protectLogs(sharedPath string, fds *taskfs.PathFDs) error {
	shared, err := fds.Open(sharedPath, unix.O_DIRECTORY|unix.O_NOFOLLOW)
	if errors.Is(err, fs.ErrNotExist) {
		return nil // another task's, and gone since we listed it
	} else if err != nil {
		return err
	}
	logs, err := fds.OpenBeneath(shared, "logs")
	if err != nil {
		return err
	}
	if err := bind(p.logs, logs.ProcPath(), 0); err != nil {
		return err
	}
	if logs, err = fds.OpenBeneath(shared, "logs"); err != nil {
		return err
	}
	return remount(logs.ProcPath(), unix.MS_RDONLY)
}

// maskPrivate hides the directory in which Nomad keeps a task's tokens from it.
func (p *accessPlan) maskPrivate(fds *taskfs.PathFDs) error {
	private, err := fds.OpenBeneath(p.task, "private")
	if err != nil || !private.IsDir() {
		return nil //nolint:nilerr // old releases have none, and a link is not Nomad's
	}
	if err := unix.Mount("tmpfs", private.ProcPath(), "tmpfs", unix.MS_RDONLY, "mode=0755"); err != nil {
		return fmt.Errorf("mask %s: %w", private.Path, err)
	}
	return nil
}

// openOwn opens the task's directories, under their paths with and without links.
func openOwn(paths []string, fds *taskfs.PathFDs) ([]taskfs.PathFD, error) {
	var own []taskfs.PathFD
	for _, path := range paths {
		dir, err := fds.Open(path, unix.O_DIRECTORY|unix.O_NOFOLLOW)
		if err != nil {
			return nil, err
		}
		resolved := dir
		if resolved.Path, err = filepath.EvalSymlinks(path); err != nil {
			return nil, err
		}
		own = append(own, resolved, dir)
	}
	return own, nil
}

// maskHost hides the agents' secrets and other tasks' directories, processes,
// terminals and temporary files.
func (p *accessPlan) maskHost(allocParents []string) error {
	for _, path := range slices.Concat(p.hidden, allocParents) {
		if err := p.masks.hide(path); err != nil {
			return err
		}
	}
	// Landlock makes other domains' processes untraceable, so they vanish. A
	// container that masks parts of /proc refuses this, and keeps its own.
	err := unix.Mount("proc", "/proc", "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, "hidepid=ptraceable")
	if err != nil && !errors.Is(err, unix.EPERM) {
		return fmt.Errorf("mount /proc: %w", err)
	}
	err = unix.Mount("devpts", "/dev/pts", "devpts", unix.MS_NOSUID|unix.MS_NOEXEC, "newinstance,mode=0600,ptmxmode=0666")
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("mount /dev/pts: %w", err)
	}
	if err := p.masks.add("/dev/shm", "mode=1777"); err != nil || !p.privateTmp {
		return err
	}
	return p.masks.add("/tmp", "mode=1777")
}

// maskBlocker masks the outermost directory above path that the user cannot
// search. Nomad makes its data directory 0700, and before 1.8 offers tasks no
// path around it. The user could reach nothing in there, so loses nothing.
func (p *accessPlan) maskBlocker(path string, user account.User) error {
	dir := "/"
	for name := range strings.SplitSeq(strings.TrimPrefix(filepath.Dir(path), "/"), "/") {
		dir = filepath.Join(dir, name)
		var st unix.Stat_t
		if unix.Stat(dir, &st) != nil {
			return nil //nolint:nilerr // masked already
		}
		if !mayExecute(user, &st) {
			return p.masks.hide(dir)
		}
	}
	return nil
}

// restoreUnveiled brings back unveiled paths that lie beneath a mask. They may
// inherit Landlock's rights from it, so the mount is made read-only or noexec where
// it can be.
func (p *accessPlan) restoreUnveiled(concealed []string, restoreOwn func() error, fds *taskfs.PathFDs) error {
	// Outer paths come before inner ones, and a link's target before the link.
	depth := func(r rule) int {
		resolved, _ := os.Readlink(r.ProcPath()) // a descriptor that we hold
		return len(resolved)
	}
	for _, r := range slices.SortedStableFunc(slices.Values(p.unveiled), func(a, b rule) int { return depth(a) - depth(b) }) {
		var granted access
		for _, other := range p.unveiled {
			if _, ok := within(other.Path, r.Path); ok {
				granted |= other.access
			}
		}
		var flags uintptr
		if granted&(accessWrite|accessCreate) == 0 {
			flags |= unix.MS_RDONLY
		}
		if granted&accessExecute != accessExecute {
			flags |= unix.MS_NOEXEC
		}
		if isInPlace(r.PathFD, flags) {
			continue
		}
		if err := p.masks.restore(r.PathFD, 0, flags, fds); err != nil {
			return err
		}
		covered, err := p.masks.hideWithin(r.PathFD, concealed)
		if covered {
			err = restoreOwn()
		}
		if err != nil {
			return err
		}
	}
	return nil
}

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
)

// buildView rearranges this thread's own mounts, to do what Landlock and file
// modes cannot. It returns the task's directory as Nomad names it to the task.
//
//  1. alloc/logs becomes read-only and cannot be renamed, by any path to it.
//  2. Empty file systems cover what the task must not see, and any directory
//     that would bar its user's way to its own files.
//  3. What the task should have and step 2 covered is mounted in its old place.
func buildView(c Config, p *plan, held *places) (dir string, err error) {
	defer unix.Umask(unix.Umask(0o022)) // this thread's own, like its mounts
	if err := p.mountAgain(c, held); err != nil {
		return "", err
	}
	taskPaths, sharedPaths, err := p.aliases()
	if err != nil {
		return "", err
	}
	for _, path := range sharedPaths {
		if err := p.protectLogs(path, held); err != nil {
			return "", err
		}
	}
	if c.Landlock {
		if err := p.coverPrivate(held); err != nil {
			return "", err
		}
	}
	own, err := openOwn(append(slices.Clone(taskPaths), p.shared.path), held)
	if err != nil {
		return "", err
	}
	if c.ResolvConf != "" {
		if err := replaceResolvConf(c.ResolvConf, held); err != nil {
			return "", err
		}
	}
	if c.Landlock {
		if err := p.coverHost(taskPaths); err != nil {
			return "", err
		}
	}
	for _, dir := range own {
		if err := coverBarrier(dir.path, c.User); err != nil {
			return "", err
		}
	}
	for _, dir := range own {
		if err := restore(dir, unix.MS_REC, 0); err != nil {
			return "", err
		}
	}
	return taskPaths[len(taskPaths)-1], p.restoreUnveiled()
}

func (p *plan) protectLogs(sharedPath string, held *places) error {
	shared, err := held.open(sharedPath, unix.O_DIRECTORY|unix.O_NOFOLLOW)
	if errors.Is(err, fs.ErrNotExist) {
		return nil // another task's, and gone since we listed it
	} else if err != nil {
		return err
	}
	logs, err := held.beneath(shared, "logs")
	if err != nil {
		return err
	}
	if err := bind(p.logs, logs.handle(), 0); err != nil {
		return err
	}
	if logs, err = held.beneath(shared, "logs"); err != nil {
		return err
	}
	return remount(logs.handle(), unix.MS_RDONLY)
}

// coverPrivate hides the directory in which Nomad keeps a task's tokens from it.
func (p *plan) coverPrivate(held *places) error {
	private, err := held.beneath(p.task, "private")
	if err != nil || !private.isDir() {
		return nil //nolint:nilerr // old releases have none, and a link is not Nomad's
	}
	return cover(private.handle(), unix.MS_RDONLY, "mode=0755")
}

// openOwn opens the task's directories, under their paths with and without links.
func openOwn(paths []string, held *places) ([]place, error) {
	var own []place
	for _, path := range paths {
		dir, err := held.open(path, unix.O_DIRECTORY|unix.O_NOFOLLOW)
		if err != nil {
			return nil, err
		}
		resolved := dir
		if resolved.path, err = filepath.EvalSymlinks(path); err != nil {
			return nil, err
		}
		own = append(own, resolved, dir)
	}
	return own, nil
}

// coverHost hides the agents' secrets and other tasks' directories, processes,
// terminals and temporary files.
func (p *plan) coverHost(taskPaths []string) error {
	paths := append(slices.Clone(p.hidden), filepath.Dir(p.allocDir))
	for _, alias := range taskPaths[1:] {
		paths = append(paths, filepath.Dir(alias))
	}
	for _, path := range paths {
		if err := hide(path); err != nil {
			return err
		}
	}
	type fresh struct {
		fsType, path, options string
		flags                 uintptr
	}
	mounts := []fresh{
		// Landlock makes other domains' processes untraceable, so they vanish.
		{"proc", "/proc", "hidepid=ptraceable", unix.MS_NODEV | unix.MS_NOEXEC},
		{"devpts", "/dev/pts", "newinstance,mode=0600,ptmxmode=0666", unix.MS_NOEXEC},
		{"tmpfs", "/dev/shm", "mode=1777", unix.MS_NODEV},
	}
	if p.privateTmp {
		mounts = append(mounts, fresh{"tmpfs", "/tmp", "mode=1777", unix.MS_NODEV})
	}
	for _, m := range mounts {
		err := unix.Mount(m.fsType, m.path, m.fsType, m.flags|unix.MS_NOSUID, m.options)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("mount %s: %w", m.path, err)
		}
	}
	return nil
}

// coverBarrier covers the outermost directory above path that the user cannot
// search. Nomad makes its data directory 0700, and before 1.8 offers tasks no
// path around it. The user could reach nothing in there, so loses nothing.
func coverBarrier(path string, user User) error {
	dir := "/"
	for name := range strings.SplitSeq(strings.TrimPrefix(filepath.Dir(path), "/"), "/") {
		dir = filepath.Join(dir, name)
		var st unix.Stat_t
		if unix.Stat(dir, &st) != nil {
			return nil //nolint:nilerr // covered already
		}
		if !user.mayExecute(&st) {
			return hide(dir)
		}
	}
	return nil
}

// restoreUnveiled brings back unveiled paths that lie beneath a cover. They
// may inherit Landlock's rights from it, so the mount withholds what it can.
func (p *plan) restoreUnveiled() error {
	outermostFirst := func(a, b rule) int { return len(a.path) - len(b.path) }
	for _, r := range slices.SortedStableFunc(slices.Values(p.unveiled), outermostFirst) {
		var granted access
		for _, other := range p.unveiled {
			if _, ok := within(other.path, r.path); ok {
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
		if err := restore(r.place, 0, flags); err != nil {
			return err
		}
	}
	return nil
}

// restore mounts a place at its path, unless it is still to be had there.
func restore(p place, bindFlags, restrictions uintptr) error {
	if p.isAt(p.path) && !isRestrictedBeyond(p, restrictions) {
		return nil
	}
	if err := makeMountPoint(p); err != nil {
		return err
	}
	if err := bind(p, p.path, bindFlags); err != nil || restrictions == 0 {
		return err
	}
	return remount(p.path, restrictions)
}

// isRestrictedBeyond reports whether a restored parent withholds more from a
// place than its own mount and the wanted restrictions do.
func isRestrictedBeyond(p place, wanted uintptr) bool {
	return mountFlags(p.path)&^(mountFlags(p.handle())|wanted) != 0
}

func makeMountPoint(p place) error {
	if p.isDir() {
		return os.MkdirAll(p.path, 0o755)
	}
	if err := os.MkdirAll(filepath.Dir(p.path), 0o755); err != nil {
		return err
	}
	if _, err := os.Lstat(p.path); err == nil {
		return nil
	}
	return os.WriteFile(p.path, nil, 0o600)
}

package sandbox

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
)

// socketDirs are closed to a task, but hold sockets that it may connect to.
var socketDirs = []string{"/run", "/var/run"}

// stagingDir is where the new root is put together. Mounting over /etc is safe,
// because all that we need beneath it is already open.
const stagingDir = "/etc"

// A rootMount is one mount of the new root.
type rootMount struct {
	taskfs.PathFD
	// nonRecursive marks a directory above other tasks' mounts. It is bound without its
	// submounts, and gets none from the host later. Any other mount is recursive, and
	// keeps following the host's.
	nonRecursive bool
}

// pivotToMinimalRoot moves this thread to a root that has only the mounts that the
// task can use. Nomad makes up to seven for each task, beneath allocParents. If they
// were copied to every task's namespace, a node's mounts would grow with the square
// of its tasks.
//
// The task has the same files either way, so where the kernel refuses, as in
// some containers, the thread stays where it is.
func (p *accessPlan) pivotToMinimalRoot(allocParents []string, fds *taskfs.PathFDs) error {
	granted := slices.Collect(maps.Keys(systemPaths()))
	for _, r := range p.unveiled {
		granted = append(granted, r.Path)
	}
	granted, allocParents = withTargets(granted), withTargets(allocParents)
	if slices.ContainsFunc(granted, func(path string) bool { return holdsAny(path, allocParents) }) {
		return nil // it may use what is mounted beside them too
	}
	wanted := slices.Concat(granted, allocParents, withTargets(socketDirs), p.hidden, p.masks.paths())
	mounts, err := p.rootMountsFor(wanted, allocParents, fds)
	if err != nil {
		return nil //nolint:nilerr // nothing has changed yet
	}
	before := statAll(wanted)

	if bind(mounts[0].PathFD, stagingDir, 0) != nil {
		return nil //nolint:nilerr // nothing has changed yet
	}
	if bindAll(mounts) != nil || !sameInNewRoot(before, fds) || unix.Chdir(stagingDir) != nil || unix.PivotRoot(".", ".") != nil {
		return errors.Join(unix.Unmount(stagingDir, unix.MNT_DETACH), unix.Chdir("/"))
	}
	// The old root now lies on top of the new.
	if err := errors.Join(unix.Unmount(".", unix.MNT_DETACH), unix.Chdir("/")); err != nil {
		return fmt.Errorf("leave the host's root: %w", err)
	}
	return nil
}

// withTargets adds the names that the paths have without links.
func withTargets(paths []string) []string {
	all := slices.Clone(paths)
	for _, path := range paths {
		if target, err := filepath.EvalSymlinks(path); err == nil && target != path {
			all = append(all, target)
		}
	}
	return all
}

func holdsAny(dir string, paths []string) bool {
	return slices.ContainsFunc(paths, func(path string) bool {
		_, ok := within(dir, path)
		return ok
	})
}

// rootMountsFor follows each wanted path from the root to its first directory that is
// not above other tasks' mounts. Parents come before their children.
func (p *accessPlan) rootMountsFor(wanted, allocParents []string, fds *taskfs.PathFDs) ([]rootMount, error) {
	root, err := fds.Open("/", 0)
	if err != nil {
		return nil, err
	}
	mounts := []rootMount{{root, true}}
	for _, path := range wanted {
		at := mounts[0]
		for name := range strings.FieldsFuncSeq(path, func(r rune) bool { return r == '/' }) {
			next := filepath.Join(at.Path, name)
			if i := slices.IndexFunc(mounts, func(l rootMount) bool { return l.Path == next }); i >= 0 {
				at = mounts[i]
			} else if found, err := fds.OpenBeneath(at.PathFD, name); errors.Is(err, fs.ErrNotExist) || errors.Is(err, taskfs.ErrLink) {
				break
			} else if err != nil {
				return nil, err
			} else {
				at = rootMount{found, holdsAny(next, allocParents) && !p.masks.has(found)}
				mounts = append(mounts, at)
			}
			if !at.nonRecursive {
				break
			}
		}
	}
	return mounts, nil
}

// bindAll binds the mounts into the new root, which is the first of them and is at
// stagingDir.
func bindAll(mounts []rootMount) error {
	// Unbindable, or the mount that holds stagingDir would bring it along.
	if err := unix.Mount("", stagingDir, "", unix.MS_UNBINDABLE, ""); err != nil {
		return err
	}
	for _, l := range mounts[1:] {
		var err error
		switch target := stagingDir + l.Path; {
		case l.nonRecursive:
			err = errors.Join(bind(l.PathFD, target, 0), unix.Mount("", target, "", unix.MS_PRIVATE, ""))
		case l.IsDir() || !l.IsAt(target):
			err = bind(l.PathFD, target, unix.MS_REC)
		}
		if err != nil {
			return err
		}
	}
	return unix.Mount("", stagingDir, "", unix.MS_PRIVATE, "")
}

type inode struct{ device, number uint64 }

func statAll(paths []string) map[string]inode {
	found := map[string]inode{}
	for _, path := range paths {
		var st unix.Stat_t
		if unix.Stat(path, &st) == nil {
			found[path] = inode{st.Dev, st.Ino}
		}
	}
	return found
}

// sameInNewRoot reports whether each path would lead where it did. A link that
// passes through a mount which was left out would not.
func sameInNewRoot(before map[string]inode, fds *taskfs.PathFDs) bool {
	root, err := fds.Open(stagingDir, 0)
	if err != nil {
		return false
	}
	for path, want := range before {
		fd, err := unix.Openat2(root.FD, path, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT})
		if err != nil {
			return false
		}
		var st unix.Stat_t
		if errors.Join(unix.Fstat(fd, &st), unix.Close(fd)) != nil || (inode{st.Dev, st.Ino}) != want {
			return false
		}
	}
	return true
}

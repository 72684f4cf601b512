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
)

// socketDirs are closed to a task, but hold sockets that it may connect to.
var socketDirs = []string{"/run", "/var/run"}

// stage is where the new root is put together. What it covers is held by then.
const stage = "/etc"

// A limb is one mount of the new root.
type limb struct {
	place
	// trunk marks a directory above other tasks' mounts. It comes without any
	// mounts, and gets none from the host later. Any other limb brings its own,
	// and goes on following the host's.
	trunk bool
}

// shedMounts moves this thread to a root that has only the mounts that the task
// can use. Nomad makes up to seven for each task, beneath the crowded
// directories. Were they copied to every task's namespace, a node's mounts would
// grow with the square of its tasks.
//
// The task has the same files either way, so where the kernel refuses, as in
// some containers, the thread stays where it is.
func (p *plan) shedMounts(crowded []string, held *places) error {
	granted := slices.Collect(maps.Keys(systemPaths()))
	for _, r := range p.unveiled {
		granted = append(granted, r.path)
	}
	granted, crowded = withTargets(granted), withTargets(crowded)
	if slices.ContainsFunc(granted, func(path string) bool { return holdsAny(path, crowded) }) {
		return nil // it may use what is mounted beside them too
	}
	wanted := slices.Concat(granted, crowded, withTargets(socketDirs), p.hidden, p.covers.paths())
	limbs, err := p.limbsFor(wanted, crowded, held)
	if err != nil {
		return nil //nolint:nilerr // nothing has changed yet
	}
	before := statAll(wanted)

	if bind(limbs[0].place, stage, 0) != nil {
		return nil //nolint:nilerr // nor has it now
	}
	if graft(limbs) != nil || !sameUnderStage(before, held) || unix.Chdir(stage) != nil || unix.PivotRoot(".", ".") != nil {
		return errors.Join(unix.Unmount(stage, unix.MNT_DETACH), unix.Chdir("/"))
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

// limbsFor follows each wanted path from the root to where it leaves the trunk.
// Parents come before their children.
func (p *plan) limbsFor(wanted, crowded []string, held *places) ([]limb, error) {
	root, err := held.open("/", 0)
	if err != nil {
		return nil, err
	}
	limbs := []limb{{root, true}}
	for _, path := range wanted {
		at := limbs[0]
		for name := range strings.FieldsFuncSeq(path, func(r rune) bool { return r == '/' }) {
			next := filepath.Join(at.path, name)
			if i := slices.IndexFunc(limbs, func(l limb) bool { return l.path == next }); i >= 0 {
				at = limbs[i]
			} else if found, err := held.beneath(at.place, name); errors.Is(err, fs.ErrNotExist) || errors.Is(err, errLink) {
				break
			} else if err != nil {
				return nil, err
			} else {
				at = limb{found, holdsAny(next, crowded) && !p.covers.has(found)}
				limbs = append(limbs, at)
			}
			if !at.trunk {
				break
			}
		}
	}
	return limbs, nil
}

// graft mounts the limbs on the root, which is the first and is on the stage.
func graft(limbs []limb) error {
	// Unbindable, or the limb that holds the stage would bring it along.
	if err := unix.Mount("", stage, "", unix.MS_UNBINDABLE, ""); err != nil {
		return err
	}
	for _, l := range limbs[1:] {
		var err error
		switch target := stage + l.path; {
		case l.trunk:
			err = errors.Join(bind(l.place, target, 0), unix.Mount("", target, "", unix.MS_PRIVATE, ""))
		case l.isDir() || !l.isAt(target):
			err = bind(l.place, target, unix.MS_REC)
		}
		if err != nil {
			return err
		}
	}
	return unix.Mount("", stage, "", unix.MS_PRIVATE, "")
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

// sameUnderStage reports whether each path would lead where it did. A link that
// passes through a mount which was left out would not.
func sameUnderStage(before map[string]inode, held *places) bool {
	root, err := held.open(stage, 0)
	if err != nil {
		return false
	}
	for path, want := range before {
		fd, err := unix.Openat2(root.fd, path, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT})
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

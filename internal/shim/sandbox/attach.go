package sandbox

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/volume"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
)

// attachment puts a task's volumes into its finished view.
type attachment struct {
	*Sandbox

	plan *accessPlan
	fds  *taskfs.PathFDs
	// taskPaths and sharedPaths are all the paths of the task's two directories.
	taskPaths, sharedPaths []string
	rules                  []rule
	mirrors                []taskfs.PathFD
}

// attachVolumes mounts each volume, and returns the rules with those for the volumes.
// It comes last, so that no link on a volume is followed as we build the view or the rules.
func (s *Sandbox) attachVolumes(p *accessPlan, rules []rule, fds *taskfs.PathFDs) ([]rule, error) {
	if len(s.volumes) == 0 {
		return rules, nil
	}
	a := &attachment{Sandbox: s, plan: p, fds: fds, rules: rules}
	a.taskPaths = leadingTo(p.task, append(slices.Clone(p.taskPaths), s.dir))
	a.sharedPaths = []string{p.shared.Path}
	for _, path := range a.taskPaths {
		a.sharedPaths = append(a.sharedPaths, filepath.Join(path, "alloc"))
	}
	a.sharedPaths = leadingTo(p.shared, a.sharedPaths)
	for _, v := range s.volumes {
		s.config.step("mount the volume at %s", v.Destination)
		if err := a.attach(v); err != nil {
			return nil, err
		}
	}
	// A write to a mirror should fail, rather than succeed and be lost.
	for _, mirror := range a.mirrors {
		if err := unix.MountSetattr(mirror.FD, "", unix.AT_EMPTY_PATH, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}); err != nil {
			return nil, fmt.Errorf("make the task's copy of %s read-only: %w", mirror.Path, err)
		}
	}
	return a.rules, nil
}

func leadingTo(dir taskfs.PathFD, paths []string) []string {
	paths = slices.DeleteFunc(withTargets(paths), func(path string) bool { return !dir.IsAt(path) })
	return slices.Compact(slices.Sorted(slices.Values(paths)))
}

func (a *attachment) attach(v *volume.Volume) error {
	bases, relative, err := locate(v.Mount, a.taskPaths, a.sharedPaths)
	if err != nil {
		return err
	}
	for _, base := range bases {
		point, err := a.mountPoint(v, base, relative)
		if err != nil {
			return err
		}
		if err := v.Attach(point); err != nil {
			return fmt.Errorf("mount the volume at %s: %w", v.Destination, err)
		}
	}
	granted := accessAll
	if v.ReadOnly {
		granted = accessRead | accessExecute
	}
	a.rules = append(a.rules, rule{v.Tree, granted})
	return nil
}

// locate splits a destination into a directory that no task can replace, and the rest.
// The task's own directories have several paths, and a volume appears under each.
func locate(v volume.Mount, taskPaths, sharedPaths []string) (bases []string, relative string, err error) {
	const fix = `choose another, such as "/data"`
	if holdsAny(v.Destination, slices.Concat(taskPaths, sharedPaths)) {
		return nil, "", v.Errorf("it would cover the task's own directories, such as secrets/ or alloc/; %s", fix)
	}
	// The shared directory comes first, since it also lies within the task's.
	if relative, ok := withinAny(sharedPaths, v.Destination); ok {
		return withoutLinks(sharedPaths), relative, nil
	}
	relative, ok := withinAny(taskPaths, v.Destination)
	if !ok {
		return []string{"/"}, strings.TrimPrefix(v.Destination, "/"), nil
	}
	if top, _, _ := strings.Cut(relative, "/"); top == "secrets" || top == "private" {
		return nil, "", v.Errorf("it is in %s/, which must stay in memory and the task's alone; %s", top, fix)
	}
	return withoutLinks(taskPaths), relative, nil
}

// CheckDestination refuses what a start would, for a task that sees its directory at taskDir.
func CheckDestination(m volume.Mount, taskDir string) error {
	_, _, err := locate(m, []string{taskDir}, []string{filepath.Join(taskDir, "alloc")})
	return err
}

func withoutLinks(paths []string) []string {
	return slices.DeleteFunc(slices.Clone(paths), func(path string) bool {
		target, err := filepath.EvalSymlinks(path)
		return err != nil || target != path
	})
}

// mountPoint opens a destination one name at a time, and makes what is missing of it.
func (a *attachment) mountPoint(v *volume.Volume, base, relative string) (taskfs.PathFD, error) {
	at, err := a.fds.Open(base, unix.O_DIRECTORY)
	if err != nil {
		return at, err
	}
	var outer *volume.Volume
	names := strings.Split(relative, "/")
	for i, name := range names {
		if j := slices.IndexFunc(a.volumes, func(other *volume.Volume) bool { return other != v && other.Tree.IsSame(at) }); j >= 0 {
			outer = a.volumes[j]
		}
		if outer == nil && !mayExecute(a.config.User, &at.Stat) {
			// The user could reach nothing in there, so loses nothing, and learns nothing.
			if at, err = a.mirror(at, nil); err != nil {
				return at, err
			}
		}
		parent, isDir := at, i < len(names)-1 || v.Tree.IsDir()
		if at, err = a.fds.OpenBeneath(parent, name); errors.Is(err, fs.ErrNotExist) && outer == nil {
			at, err = a.create(v, parent, name, isDir, base != "/")
		}
		switch path := filepath.Join(parent.Path, name); {
		case errors.Is(err, fs.ErrNotExist) && outer != nil:
			return at, v.Errorf("it is within the volume at %s, which lacks %s; create that, or mount the two side by side", outer.Destination, path)
		case errors.Is(err, taskfs.ErrLink):
			return at, v.Errorf("%s is a symbolic link; write a path that leads through none", path)
		case isBadPath(err), errors.Is(err, unix.EACCES), errors.Is(err, unix.EROFS):
			return at, v.Errorf("%w; choose another", err)
		case err != nil:
			return at, err
		case isDir && !at.IsDir():
			return at, v.Errorf("%s is not a directory; choose another", path)
		case !isDir && at.IsDir():
			return at, v.Errorf("it is a directory, and the volume is a file; add the file's name")
		}
	}
	return at, nil
}

// create makes an entry where the host will not keep it: in the allocation's own
// directory, or on a file system of the task's alone.
func (a *attachment) create(v *volume.Volume, parent taskfs.PathFD, name string, isDir, inAllocation bool) (_ taskfs.PathFD, err error) {
	switch {
	case a.plan.masks.has(parent):
		err = makeEntry(parent, name, isDir)
	case inAllocation:
		err = a.asUser(func() error { return makeEntry(parent, name, isDir) })
	case a.mayCreateIn(parent):
		return parent, v.Errorf("it does not exist, and the task shares %s with the host; create it there, or choose another", parent.Path)
	default:
		if parent, err = a.mirrorWhole(v, parent); err == nil {
			err = makeEntry(parent, name, isDir)
		}
	}
	if err != nil {
		return parent, err
	}
	return a.fds.OpenBeneath(parent, name)
}

// mayCreateIn reports whether a mirror would take from the task a directory that it
// can write. An unconfined root can write them all, and must do without this one.
func (a *attachment) mayCreateIn(dir taskfs.PathFD) bool {
	c := a.config
	if !c.Landlock {
		return c.User.UID != 0 && permits(c.User, &dir.Stat, unix.W_OK)
	}
	return permits(c.User, &dir.Stat, unix.W_OK) && slices.ContainsFunc(a.plan.unveiled, func(r rule) bool {
		return r.access&accessCreate != 0 && holdsAny(r.Path, []string{dir.Path})
	})
}

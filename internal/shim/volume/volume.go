// Package volume prepares a task's volumes as mounts that are attached nowhere
// yet. Package sandbox puts them in the task's view.
//
// Each allocation has a new dynamic user, so for such a user the mount is
// id-mapped: it shows the owner of the volume as the task's user. Nothing in the
// volume is read or changed for that, so its size does not matter.
package volume

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

// Mount is one volume_mount block.
type Mount struct {
	// Source is the volume's path on the host.
	Source      string
	Destination string
	ReadOnly    bool
	// FollowHost shows what the host mounts within the volume after the start.
	FollowHost bool
}

// Errorf returns a mistake in this block.
func (m Mount) Errorf(format string, args ...any) error {
	return errfix.JobErrorf("volume_mount with destination %.256q: %w", m.Destination, fmt.Errorf(format, args...))
}

// Check refuses the destinations that are wrong on any node. It returns the mounts
// with clean paths, and with an outer destination before those within it.
func Check(mounts []Mount) ([]Mount, error) {
	var checked []Mount
	for _, m := range mounts {
		clean := filepath.Clean(m.Destination)
		top, _, _ := strings.Cut(strings.TrimPrefix(clean, "/"), "/")
		switch {
		case !filepath.IsAbs(clean):
			return nil, m.Errorf(`it is not an absolute path; start it with "/", or with "${NOMAD_TASK_DIR}/" for a place in local/`)
		case len(clean) >= unix.PathMax || strings.ContainsRune(clean, 0):
			return nil, m.Errorf("it is too long for a path, or holds a NUL byte; choose another")
		case top == "" || top == "proc" || top == "sys" || top == "dev":
			return nil, m.Errorf(`a volume cannot cover /, or be in /proc, /sys or /dev; choose a path such as "/data"`)
		case slices.ContainsFunc(checked, func(other Mount) bool { return other.Destination == clean }):
			return nil, m.Errorf("another volume_mount has the same one; give each its own")
		}
		m.Destination = clean
		checked = append(checked, m)
	}
	slices.SortFunc(checked, func(a, b Mount) int { return strings.Compare(a.Destination, b.Destination) })
	return checked, nil
}

// Volume is a Mount that is ready to be attached.
type Volume struct {
	Mount

	// Tree is the top of the new mount.
	Tree taskfs.PathFD
	// Notice, if set, tells the job why the volume may not be its own.
	Notice string
	// Unclaimed marks an empty volume of root's, which Claim gives an owner.
	Unclaimed bool

	source   taskfs.PathFD
	attached bool
	fds      taskfs.PathFDs
}

// Open prepares a mount, and changes nothing. mapping is nil for a task with a named user.
func Open(m Mount, mapping *Mapping) (_ *Volume, err error) {
	v := &Volume{Mount: m}
	defer func() {
		if err != nil {
			v.Close()
		}
	}()
	if v.source, err = openSource(m.Source, &v.fds); err != nil {
		return nil, fmt.Errorf("open the volume for %s: %w", m.Destination, err)
	}
	if v.Tree, err = v.fds.CloneMount(v.source); err == nil {
		err = v.restrict()
	}
	if errors.Is(err, unix.ENOSYS) {
		return nil, m.Errorf("volumes need Linux 5.12 or later; constrain the job to such nodes")
	} else if err != nil {
		return nil, fmt.Errorf("mount the volume for %s: %w", m.Destination, err)
	}
	if mapping != nil {
		err = v.mapOwner(*mapping)
	}
	return v, err
}

func (v *Volume) restrict() error {
	attr := unix.MountAttr{Attr_set: unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NODEV, Propagation: unix.MS_PRIVATE}
	if v.ReadOnly {
		attr.Attr_set |= unix.MOUNT_ATTR_RDONLY
	}
	if v.FollowHost {
		attr.Propagation = unix.MS_SLAVE
	}
	return unix.MountSetattr(v.Tree.FD, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, &attr)
}

// Attach mounts the volume on point, in the calling thread's view. It may be called
// for several points.
func (v *Volume) Attach(point taskfs.PathFD) (err error) {
	tree := v.Tree
	if v.attached {
		if tree, err = v.fds.CloneMount(v.Tree); err != nil {
			return err
		}
	}
	v.attached = true
	return tree.MountOn(point)
}

// Holds reports whether path is the volume's top or lies beneath it, on the host. It
// goes by inode, since the volume's own path may be a bind mount.
func (v *Volume) Holds(path string) bool {
	path, err := filepath.EvalSymlinks(path)
	for ; err == nil; path = filepath.Dir(path) {
		if v.source.IsAt(path) {
			return true
		}
		if path == filepath.Dir(path) {
			break
		}
	}
	return false
}

// HostPath is the volume's path on the host, without links.
func (v *Volume) HostPath() string { return v.source.Path }

// Close releases the descriptors. What is attached stays.
func (v *Volume) Close() {
	v.fds.Close()
	v.fds = nil
}

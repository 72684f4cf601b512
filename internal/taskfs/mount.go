package taskfs

import (
	"errors"
	"fmt"
	"io/fs"

	"golang.org/x/sys/unix"
)

const tmpfsFlags = unix.MS_NOEXEC | unix.MS_NOSUID | unix.MS_NODEV

// IsTmpfsOn reports whether d is the root of a tmpfs mounted in parent.
func (d *Dir) IsTmpfsOn(parent *Dir) bool {
	var stat unix.Statfs_t
	return d.info.Device != parent.info.Device && unix.Fstatfs(d.held.FD, &stat) == nil && stat.Type == unix.TMPFS_MAGIC
}

// MountTmpfs mounts on the directory an empty tmpfs that anyone may write
// to, and that holds no program or device. d still is the directory beneath.
func (d *Dir) MountTmpfs(sizeMiB int) error {
	options := fmt.Sprintf("size=%dm,mode=0777", sizeMiB)
	err := unix.Mount("tmpfs", d.held.ProcPath(), "tmpfs", tmpfsFlags, options+",noswap")
	if errors.Is(err, unix.EINVAL) { // noswap came with Linux 6.4
		err = unix.Mount("tmpfs", d.held.ProcPath(), "tmpfs", tmpfsFlags, options)
	}
	if err != nil {
		return &fs.PathError{Op: "mount a tmpfs on", Path: d.held.Path, Err: err}
	}
	return nil
}

// ResizeTmpfs sets the size of the tmpfs whose root this directory is.
func (d *Dir) ResizeTmpfs(sizeMiB int) error {
	err := unix.Mount("", d.held.ProcPath(), "", unix.MS_REMOUNT|tmpfsFlags, fmt.Sprintf("size=%dm", sizeMiB))
	if err != nil {
		return &fs.PathError{Op: "resize the tmpfs on", Path: d.held.Path, Err: err}
	}
	return nil
}

// Unmount removes whatever is mounted on the entry with this name, if anything.
func (d *Dir) Unmount(name string) error {
	return d.at("unmount", name, func() error {
		for {
			err := unix.Unmount(d.held.ProcPath()+"/"+name, unix.UMOUNT_NOFOLLOW|unix.MNT_DETACH)
			if errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENOENT) {
				return nil
			}
			if err != nil {
				return err
			}
		}
	})
}

// CloneMount returns a copy of what is mounted at and beneath p. It is attached
// nowhere, and ends with its descriptor unless MountOn attaches it.
func (s *PathFDs) CloneMount(p PathFD) (PathFD, error) {
	fd, err := unix.OpenTree(p.FD, "", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_EMPTY_PATH|unix.AT_RECURSIVE)
	return s.keep(hold(fd, p.Path, "copy the mount at", err))
}

// NewTmpfs returns an empty tmpfs of root's that is attached nowhere yet, and is
// meant for path.
func (s *PathFDs) NewTmpfs(path string) (PathFD, error) {
	const op = "make a tmpfs for"
	context, err := unix.Fsopen("tmpfs", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return hold(-1, path, op, err)
	}
	defer unix.Close(context)
	if err := errors.Join(unix.FsconfigSetString(context, "mode", "0755"), unix.FsconfigCreate(context)); err != nil {
		return hold(-1, path, op, err)
	}
	fd, err := unix.Fsmount(context, unix.FSMOUNT_CLOEXEC, unix.MOUNT_ATTR_NOSUID|unix.MOUNT_ATTR_NODEV)
	return s.keep(hold(fd, path, op, err))
}

// MountOn attaches a mount from CloneMount or NewTmpfs.
func (p PathFD) MountOn(point PathFD) error {
	return unix.MoveMount(p.FD, "", point.FD, "", unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_EMPTY_PATH)
}

package sandbox

import (
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
)

// unshareMounts gives this thread a mount namespace that receives the host's mounts
// and unmounts, and sends none back.
func unshareMounts() error {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return err
	}
	return unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, "")
}

func bind(source taskfs.PathFD, target string, flags uintptr) error {
	if err := unix.Mount(source.ProcPath(), target, "", unix.MS_BIND|flags, ""); err != nil {
		return fmt.Errorf("mount %s: %w", source.Path, err)
	}
	return nil
}

// replaceFile mounts a file on the name itself, even where that is a link.
// Resolvers replace the link's target by rename, which would undo a mount there.
func replaceFile(path, with string, fds *taskfs.PathFDs) error {
	source, err := fds.Open(with, 0)
	if err != nil {
		return err
	}
	target, err := fds.Open(path, unix.O_NOFOLLOW)
	if err != nil {
		return err
	}
	return bind(source, target.ProcPath(), 0)
}

// remount adds restrictions to a bind mount.
func remount(path string, restrictions uintptr) error {
	flags := unix.MS_REMOUNT | unix.MS_BIND | mountFlags(path) | restrictions
	if err := unix.Mount("", path, "", flags, ""); err != nil {
		return fmt.Errorf("restrict mount %s: %w", path, err)
	}
	return nil
}

// mountFlags returns the restrictions in force at a path. For these four,
// statfs and mount use the same bits.
func mountFlags(path string) uintptr {
	var st unix.Statfs_t
	if unix.Statfs(path, &st) != nil {
		return 0
	}
	return uintptr(st.Flags) & (unix.MS_RDONLY | unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC)
}

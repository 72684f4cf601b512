package state

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

const (
	privateDir fs.FileMode = 0o700

	fixOtherPath = "remove it, or set state_dir to another path"
)

// MakeDir creates state_dir if it is missing, then checks it.
func MakeDir(stateDir string) error {
	err := os.MkdirAll(filepath.Dir(stateDir), 0o755)
	if err == nil {
		err = os.Mkdir(stateDir, privateDir)
	}
	if err != nil && !errors.Is(err, fs.ErrExist) {
		return errfix.With(fmt.Errorf("create state_dir: %w", err), "set it to a path that the client's user can write")
	}
	return CheckDir(stateDir, os.Geteuid())
}

// CheckDir returns an error unless stateDir is a directory, not a link, that
// only the user uid can enter. If it is missing, the error wraps
// fs.ErrNotExist.
func CheckDir(stateDir string, uid int) error {
	return checkDir(stateDir, uid, func(mode fs.FileMode) bool { return mode == privateDir })
}

func checkDir(stateDir string, uid int, safe func(fs.FileMode) bool) error {
	stateDir = filepath.Clean(stateDir) // a final slash would follow a link
	info, err := os.Lstat(stateDir)
	if err != nil {
		return fmt.Errorf("check state_dir: %w", err)
	}
	stat, _ := info.Sys().(*syscall.Stat_t)
	switch {
	case info.Mode()&fs.ModeSymlink != 0:
		return errfix.With(fmt.Errorf("state_dir %s is a symbolic link", stateDir), "set state_dir to the directory itself")
	case !info.IsDir():
		return errfix.With(fmt.Errorf("state_dir %s is not a directory", stateDir), fixOtherPath)
	case int(stat.Uid) != uid:
		return errfix.With(fmt.Errorf("state_dir %s belongs to uid %d, not to the client's user (uid %d)", stateDir, stat.Uid, uid), fixOtherPath)
	case !safe(info.Mode().Perm()):
		return errfix.With(fmt.Errorf("state_dir %s has mode %04o but holds private keys", stateDir, info.Mode().Perm()), "run chmod 0700 on it")
	}
	return nil
}

// A start writes a record, and then its shim's files.
const (
	leastFreeBytes  = 64 << 10
	leastFreeInodes = 16
)

// CheckRoom returns an error if the file system of stateDir is read-only, or has
// no room for one more task. It writes nothing.
func CheckRoom(stateDir string) error {
	var stat unix.Statfs_t
	if err := unix.Statfs(stateDir, &stat); err != nil {
		return fmt.Errorf("check state_dir %s: %w", stateDir, err)
	}
	free := stat.Bavail
	if os.Geteuid() == 0 {
		free = stat.Bfree // root may use the reserve
	}
	const makeRoom = "free some room on its file system, or set state_dir to another path"
	// A total of zero means that the file system sets no limit. The messages hold
	// no count, since each change of one would be sent to Nomad's servers.
	switch {
	case stat.Flags&unix.ST_RDONLY != 0:
		return errfix.With(fmt.Errorf("state_dir %s is on a read-only file system", stateDir), "mount it read-write, or set state_dir to another path")
	case stat.Blocks > 0 && free*uint64(stat.Bsize) < leastFreeBytes:
		return errfix.With(fmt.Errorf("state_dir %s is full: there is no space left for a task's record", stateDir), makeRoom)
	case stat.Files > 0 && stat.Ffree < leastFreeInodes:
		return errfix.With(fmt.Errorf("state_dir %s is full: there are no inodes left for a task's record", stateDir), makeRoom)
	}
	return nil
}

// Probe creates state_dir if it is missing, and returns an error unless a record
// could be saved there now.
func Probe(stateDir string) error {
	if err := MakeDir(stateDir); err != nil {
		return err
	}
	if err := CheckRoom(stateDir); err != nil {
		return err
	}
	// Only a write shows a quota, an immutable directory or a failing disk.
	err := writeUnnamed(filepath.Join(stateDir, tasksDir))
	if errors.Is(err, fs.ErrNotExist) {
		err = writeUnnamed(stateDir)
	}
	if err != nil {
		return errfix.With(fmt.Errorf("cannot write in state_dir: %w", err), "repair its file system, or set state_dir to another path")
	}
	return nil
}

// writeUnnamed writes to a file that has no name, so a crash leaves nothing behind.
func writeUnnamed(dir string) error {
	file, err := os.OpenFile(dir, os.O_WRONLY|unix.O_TMPFILE, 0o600)
	if errors.Is(err, unix.EOPNOTSUPP) {
		return nil // the kernel has checked the permission by then
	}
	if err != nil {
		return err
	}
	_, err = file.Write([]byte{0})
	return errors.Join(err, file.Close())
}

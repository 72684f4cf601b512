package state

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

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

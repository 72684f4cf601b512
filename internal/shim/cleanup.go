package shim

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/protocol"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/jsonsock"
)

// Reap ends whatever runs from dir, as a crashed start may have left it, and
// removes dir. Each start of a task has the same cgroup, so reap one start
// before the next.
func Reap(dir string) error {
	var ref Ref
	switch err := protocol.Dir(dir).ReadJSON(protocol.RefFile, &ref); {
	case err == nil:
		if err := ref.Destroy(); err != nil {
			return err
		}
	case isUnreadable(err):
		return fmt.Errorf("find what an earlier start left: %w", err)
	}
	return os.RemoveAll(dir)
}

// isUnreadable tells a file that may yet be read from one that is missing, or
// was cut short by a power failure.
func isUnreadable(err error) bool {
	_, fromSystem := errors.AsType[*fs.PathError](err)
	return fromSystem && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.ENOTDIR)
}

// Ended reports whether the process that ran from dir is proved to have ended.
// It goes by the shim's socket and not by its PID, so that the answer is also
// right for a command in another PID namespace.
func Ended(dir string) bool {
	if _, err := os.Lstat(protocol.Dir(dir).Path(protocol.ExitFile)); err == nil {
		return true
	}
	conn, err := jsonsock.Dial(dir, protocol.SocketFile, protocol.MaxMessage)
	if err == nil {
		_ = conn.Close() // nothing was written
	}
	return errors.Is(err, syscall.ECONNREFUSED)
}

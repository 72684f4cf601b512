package sandbox

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// JobError is a mistake in the job, so a retry would fail in the same way.
// Every other error is a fault of the node, and may be transient.
type JobError struct{ Err error }

func (e *JobError) Error() string { return e.Err.Error() }

func (e *JobError) Unwrap() error { return e.Err }

func jobErrorf(format string, args ...any) error {
	return &JobError{fmt.Errorf(format, args...)}
}

// isBadPath reports whether an error says that a path leads nowhere, as opposed
// to the kernel or a file system failing to follow it.
func isBadPath(err error) bool {
	for _, errno := range []error{unix.ENOENT, unix.ENOTDIR, unix.ELOOP, unix.ENAMETOOLONG} {
		if errors.Is(err, errno) {
			return true
		}
	}
	return false
}

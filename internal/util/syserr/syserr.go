// Package syserr classifies errors from system calls.
package syserr

import (
	"errors"
	"syscall"
)

// IsShortage reports whether a call failed for lack of file descriptors or memory.
// Such an error says nothing about the file that it names.
func IsShortage(err error) bool {
	return errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE) || errors.Is(err, syscall.ENOMEM)
}

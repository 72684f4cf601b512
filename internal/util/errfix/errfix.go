// Package errfix attaches a fix to an error, so that a command can print the
// two apart.
package errfix

import (
	"errors"
	"strings"
)

const separator = "; "

// Error is a failure and what to do about it.
type Error struct {
	Cause error
	Fix   string
}

func (e *Error) Error() string { return e.Cause.Error() + separator + e.Fix }

func (e *Error) Unwrap() error { return e.Cause }

// With returns err with a fix, which its message ends in.
func With(err error, fix string) error { return &Error{Cause: err, Fix: fix} }

// Split returns the message of err without its outermost fix, and that fix. The
// fix is empty if err carries none, whatever its text says.
func Split(err error) (problem, fix string) {
	found, ok := errors.AsType[*Error](err)
	if !ok {
		return err.Error(), ""
	}
	return strings.Replace(err.Error(), found.Error(), found.Cause.Error(), 1), found.Fix
}

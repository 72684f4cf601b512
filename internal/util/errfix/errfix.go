// Package errfix attaches a fix to an error, so that a command can print the
// two apart, and marks the errors that only a change to the job can fix.
package errfix

import (
	"errors"
	"fmt"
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

// Texts returns the whole message of err, and its fix. Both are empty for nil.
func Texts(err error) (message, fix string) {
	if err == nil {
		return "", ""
	}
	_, fix = Split(err)
	return err.Error(), fix
}

type reworded struct {
	text  string
	cause error
}

func (e *reworded) Error() string { return e.text }

func (e *reworded) Unwrap() error { return e.cause }

// Reword returns an error that wraps err, and has text as its whole message.
func Reword(err error, text string) error { return &reworded{text, err} }

type jobError struct{ error }

func (e jobError) Unwrap() error { return e.error }

// JobErrorf returns a mistake in the job, so a retry would fail in the same way.
// Every other error is a fault of the node, and may be transient.
func JobErrorf(format string, args ...any) error { return jobError{fmt.Errorf(format, args...)} }

// IsJobError reports whether err wraps an error from JobErrorf.
func IsJobError(err error) bool { return errors.As(err, new(jobError)) }

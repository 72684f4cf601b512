package issuer

import (
	"errors"
	"time"
)

// ErrNothingNewer means that the issuer's leaf may not replace the current one.
var ErrNothingNewer = errors.New("no certificate newer than the current one was offered")

// RefusedError means that retrying is useless until someone changes a token, a
// rule or a setting.
type RefusedError struct {
	Err error
	// GracePeriod is how long a start should retry all the same.
	GracePeriod time.Duration
}

func (e *RefusedError) Error() string { return e.Err.Error() }

func (e *RefusedError) Unwrap() error { return e.Err }

// Refuse returns err as a RefusedError.
func Refuse(err error) error { return &RefusedError{Err: err} }

// IsRefused reports whether err is a RefusedError.
func IsRefused(err error) bool { return errors.As(err, new(*RefusedError)) }

type nodeError struct{ error }

func (e nodeError) Unwrap() error { return e.error }

// NodeFault marks an error that no change to the job can fix.
func NodeFault(err error) error { return nodeError{err} }

// IsNodeFault reports whether err was marked by NodeFault. Any other refusal is
// the job's own mistake.
func IsNodeFault(err error) bool { return errors.As(err, new(nodeError)) }

package driver

import (
	"context"
	"errors"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/deliver/sibling"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/syserr"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const shortageTimeout = 30 * time.Second

// jobError marks a failed start as the job's own mistake.
type jobError struct{ error }

func (e jobError) Unwrap() error { return e.error }

// markRecoverable lets Nomad try a start again, unless the job is at fault.
// A fault of the node can take any form, so it is the job's mistakes that are listed.
func markRecoverable(err error) error {
	if err == nil || is[jobError](err) || is[sibling.ConfigError](err) || is[*shim.JobError](err) {
		return err
	}
	return &RecoverableError{err}
}

func is[E error](err error) bool {
	_, found := errors.AsType[E](err)
	return found
}

// retryShortage repeats read while it fails for lack of descriptors or memory.
func retryShortage[T any](ctx context.Context, read func() (T, error)) (T, error) {
	ctx, cancel := context.WithTimeout(ctx, shortageTimeout)
	defer cancel()
	for failures := 1; ; failures++ {
		value, err := read()
		if !syserr.IsShortage(err) || !wait.Sleep(ctx, wait.Backoff(failures, 10*time.Millisecond, time.Second)) {
			return value, err
		}
	}
}

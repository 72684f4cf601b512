package driver

import (
	"context"
	"errors"
	"syscall"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/deliver/sibling"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const shortagePatience = 30 * time.Second

// jobError marks a failed start as the job's own mistake.
type jobError struct{ error }

func (e jobError) Unwrap() error { return e.error }

// markRecoverable lets Nomad try a start again, unless the job is at fault.
// Trouble on the node can take any form, so it is the mistakes that are listed.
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

// isShortage reports whether a read failed for lack of descriptors or memory,
// which says nothing of what was to be read.
func isShortage(err error) bool {
	return errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE) || errors.Is(err, syscall.ENOMEM)
}

// outlastShortage repeats read while it fails for a shortage, up to a deadline.
func outlastShortage[T any](ctx context.Context, read func() (T, error)) (T, error) {
	ctx, cancel := context.WithTimeout(ctx, shortagePatience)
	defer cancel()
	for failures := 1; ; failures++ {
		value, err := read()
		if !isShortage(err) || !wait.Sleep(ctx, wait.Backoff(failures, 10*time.Millisecond, time.Second)) {
			return value, err
		}
	}
}

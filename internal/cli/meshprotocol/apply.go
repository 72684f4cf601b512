package meshprotocol

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/cli/meshprotocol/plan"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const (
	firstRetryDelay = 100 * time.Millisecond
	maxRetryDelay   = 2 * time.Second
)

// An Applier carries out a plan's steps.
type Applier struct {
	Consul *Consul
	// Check, if set, runs just before each step and can refuse it.
	Check func(context.Context, plan.Step) error
	// Progress is called for each write and each error.
	Progress func(line string)
	// RollbackTimeout is how long a rollback keeps trying.
	RollbackTimeout time.Duration
}

// An ApplyError says why a plan stopped, and how much of it was undone.
type ApplyError struct {
	Cause error
	// Unfinished is nil if every entry is as it was, and otherwise says why not.
	Unfinished error
}

func (e *ApplyError) Error() string {
	if e.Unfinished != nil {
		return fmt.Sprintf("%v\nThe rollback is INCOMPLETE: %v", e.Cause, e.Unfinished)
	}
	return fmt.Sprintf("%v\nNone of this command's changes remain.", e.Cause)
}

func (e *ApplyError) Unwrap() error { return e.Cause }

// Apply runs the steps in order. If one fails or ctx ends, it undoes the earlier
// ones and returns an *ApplyError.
func (a Applier) Apply(ctx context.Context, steps []plan.Step) error {
	// A write that is abandoned in flight could land after the rollback has looked.
	uncancelled := context.WithoutCancel(ctx)
	var tried []plan.Step
	for i, step := range steps {
		err := a.check(ctx, step)
		if err == nil {
			err = a.write(uncancelled, step, &tried)
		}
		if err != nil {
			a.Progress(fmt.Sprintf("Step %d of %d failed: %s", i+1, len(steps), step))
			return &ApplyError{Cause: fmt.Errorf("%s: %w", step, err), Unfinished: a.rollBack(uncancelled, tried)}
		}
		a.Progress(fmt.Sprintf("Step %d of %d done: %s", i+1, len(steps), step))
	}
	return nil
}

func (a Applier) check(ctx context.Context, step plan.Step) error {
	var err error
	if a.Check != nil {
		err = a.Check(ctx, step)
	}
	if ctx.Err() != nil {
		return errInterrupted
	}
	return err
}

// write adds the step to tried unless it is sure to have had no effect. After
// any other error, the write may have gone through.
func (a Applier) write(ctx context.Context, step plan.Step, tried *[]plan.Step) error {
	index, err := a.Consul.indexFor(ctx, step)
	if err != nil {
		return err
	}
	if err = a.Consul.write(ctx, step, index); !errors.Is(err, errConflict) {
		*tried = append(*tried, step)
	}
	return err
}

// rollBack plans from what Consul holds, again after each failure, until there
// is nothing left that it can undo.
func (a Applier) rollBack(ctx context.Context, tried []plan.Step) error {
	if len(tried) == 0 {
		return nil
	}
	deadline := time.Now().Add(a.RollbackTimeout)
	for failures := 1; ; failures++ {
		mesh, err := a.undo(ctx, &tried)
		if err == nil {
			return leftovers(mesh, tried)
		}
		if time.Now().After(deadline) {
			return err
		}
		a.Progress(fmt.Sprintf("Rolling back, will try again: %v", err))
		time.Sleep(wait.Backoff(failures, firstRetryDelay, maxRetryDelay))
	}
}

// undo makes one attempt, and returns the entries as it leaves them.
func (a Applier) undo(ctx context.Context, tried *[]plan.Step) (plan.Mesh, error) {
	snapshot, err := a.Consul.Read(ctx)
	if err != nil {
		return nil, err
	}
	for _, step := range plan.Rollback(snapshot.Mesh, *tried) {
		if err := a.write(ctx, step, tried); err != nil {
			return nil, fmt.Errorf("%s: %w", step, err)
		}
		snapshot.Mesh.Set(step.Entry().Key(), step.After)
		a.Progress(fmt.Sprintf("Rolling back: %s", step))
	}
	return snapshot.Mesh, nil
}

func leftovers(mesh plan.Mesh, tried []plan.Step) error {
	var left []string
	for _, o := range plan.Originals(tried) {
		if !mesh[o.Key()].Equal(o.Entry) {
			left = append(left, o.String())
		}
	}
	if len(left) == 0 {
		return nil
	}
	return fmt.Errorf("putting back %s would undo someone else's change", strings.Join(left, ", "))
}

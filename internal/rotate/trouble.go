package rotate

import (
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
)

// trouble is a run of failures at one job. It costs two events however long it
// lasts: one when it is announced and one when it clears.
type trouble struct {
	cause     error
	since     time.Time
	failures  int
	announced bool
}

// fail counts a failure, and reports whether this is the one to announce: the
// first after the trouble has lasted for grace.
func (r *Rotator) fail(t *trouble, cause error, grace time.Duration, count func(*state.Status)) (announce bool) {
	r.note(func(rec *state.Record) {
		if t.failures == 0 {
			t.since = time.Now()
		}
		t.cause = cause
		t.failures++
		if announce = !t.announced && time.Since(t.since) >= grace; announce {
			t.announced = true
			r.troubles++
		}
		rec.Status.LastError, rec.Status.LastErrorAt = cause.Error(), r.node.now()
		if count != nil {
			count(&rec.Status)
		}
	})
	if !announce {
		r.task.Logger.Debug("attempt failed", "failures", t.failures, "error", cause)
	}
	return announce
}

// resolve ends a trouble, and reports whether it had been announced.
func (r *Rotator) resolve(t *trouble) (announced bool) {
	if t.failures == 0 {
		return false
	}
	announced = t.announced
	r.note(func(*state.Record) {
		*t = trouble{}
		if announced {
			r.troubles--
		}
	})
	return announced
}

// warn tells both the job's owner and the operator.
func (r *Rotator) warn(message string) {
	r.task.Logger.Warn(message)
	r.task.Event(message)
}

func (r *Rotator) inform(message string) {
	r.task.Logger.Info(message)
	r.task.Event(message)
}

func timestamp(t time.Time) string { return t.UTC().Format(time.RFC3339) }

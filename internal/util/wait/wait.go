// Package wait holds the small parts of loops that wait, retry and wake one
// another.
package wait

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"
)

// ErrNotReady means that a task cannot be reloaded yet. Nothing is wrong, and the
// caller should try again soon.
var ErrNotReady = errors.New("the task's process is not yet ready for a signal")

// Sleep reports false if ctx ended before the time was up.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}

// AlignedTicker lets goroutines wake together, which costs far less than one by one.
type AlignedTicker struct{ began time.Time }

// NewAlignedTicker returns a ticker that counts from now.
func NewAlignedTicker() AlignedTicker { return AlignedTicker{time.Now()} }

// Next returns the time until the next multiple of period.
func (t AlignedTicker) Next(period time.Duration) time.Duration {
	return period - time.Since(t.began)%period
}

// Send reports false if ctx ended before the value was taken.
func Send[T any](ctx context.Context, to chan<- T, value T) bool {
	select {
	case <-ctx.Done():
		return false
	case to <- value:
		return true
	}
}

// RandomDelay returns a random delay below limit, or 0 if there is none.
func RandomDelay(limit time.Duration) time.Duration {
	if limit <= 0 {
		return 0
	}
	return rand.N(limit)
}

// Jitter returns from half of d up to d.
func Jitter(d time.Duration) time.Duration { return d - RandomDelay(d/2) }

// Doubled returns first, doubled for each failure after the first, up to limit.
func Doubled(failures int, first, limit time.Duration) time.Duration {
	for ; failures > 1 && first < limit; failures-- {
		first *= 2
	}
	return min(first, limit)
}

// Backoff is Doubled with jitter.
func Backoff(failures int, first, limit time.Duration) time.Duration {
	return Jitter(Doubled(failures, first, limit))
}

// Poll reports whether done came true within limit. It suits a short wait for
// the kernel: the first checks follow each other closely.
func Poll(limit time.Duration, done func() bool) bool {
	deadline := time.Now().Add(limit)
	for pause := 200 * time.Microsecond; !done(); pause = min(pause+pause/2, 100*time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
		time.Sleep(pause)
	}
	return true
}

// Signal wakes the goroutine that receives from it. A notification is never lost
// and never blocks. Several that arrive before the goroutine receives count as one.
type Signal chan struct{}

// NewSignal returns a signal with no notification pending.
func NewSignal() Signal { return make(Signal, 1) }

// Notify wakes the receiver.
func (s Signal) Notify() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// Closed reports, without waiting, whether done has been closed.
func Closed(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}

// ResultOr returns what work does, or abandons it and returns fallback when ctx
// ends. It is for work that cannot be interrupted, as on a hung file system.
func ResultOr[T any](ctx context.Context, fallback T, work func() T) T {
	result := make(chan T, 1)
	go func() { result <- work() }()
	select {
	case value := <-result:
		return value
	case <-ctx.Done():
		return fallback
	}
}

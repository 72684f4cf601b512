package rotate

import (
	"math"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const (
	minRetry = 500 * time.Millisecond
	maxRetry = time.Minute
	// minRenewalGap is the least time between two renewals that nobody asked for.
	minRenewalGap = time.Second

	// never stands for a wait that nothing has limited yet.
	never = time.Duration(math.MaxInt64)
)

// schedule decides when to ask for a leaf ahead of, or later than, the time that
// the issuer suggests. Its methods are pure: they do no I/O, and read neither a
// clock nor a random number. A zero time means that there is no such deadline.
type schedule struct {
	// reissueAt is when a change of signing key makes a new leaf due.
	reissueAt time.Time
	// peersReadyAt is when peers will have loaded a root that they need for that leaf.
	peersReadyAt time.Time
	// notBefore holds back the next attempt.
	notBefore time.Time
}

// An event is something that changes the schedule.
type event int

const (
	// keyChanged: the CA signs with another key, which every peer accepts.
	keyChanged event = iota
	// rootUnknownToPeers: the same, but peers must load a new root first.
	rootUnknownToPeers
	// keyIsCurrent: the leaf is from the CA's active key after all.
	keyIsCurrent
	// renewed: a new leaf has been stored.
	renewed
	// onlyRootsRenewed: the issuer gave the old key's leaf again, with new roots.
	onlyRootsRenewed
	// nothingNewer: the issuer expects a new leaf after facts.retryAfter.
	nothingNewer
	// attemptFailed: the last facts.failures attempts have failed.
	attemptFailed
	// forbidden: the rules no longer let the task have a new leaf.
	forbidden
	// woken: the roots, the clock or the node's health has changed.
	woken
)

// facts are the inputs of next.
type facts struct {
	now time.Time
	// window is the rotation window, and random is a number from 0 up to 1.
	window time.Duration
	random float64
	// timeLeft is the time until the leaf expires.
	timeLeft time.Duration
	// failures counts the attempts that have failed in a row, under these roots.
	failures   int
	retryAfter time.Duration
}

// next returns the schedule after an event.
func (s schedule) next(e event, f facts) schedule {
	inWindow := f.now.Add(time.Duration(f.random * float64(f.window)))
	switch e {
	case keyChanged:
		s.reissueAt = earliest(s.reissueAt, inWindow) // so a run of changes cannot starve renewal
	case rootUnknownToPeers:
		s.peersReadyAt, s.reissueAt = f.now.Add(f.window), inWindow.Add(f.window)
	case keyIsCurrent:
		s.reissueAt = time.Time{}
	case renewed:
		s.reissueAt, s.notBefore = time.Time{}, f.now.Add(minRenewalGap)
	case onlyRootsRenewed:
		s.reissueAt = earliest(s.reissueAt, f.now)
	case nothingNewer:
		if s.notBefore = f.now.Add(f.retryAfter); s.reissueAt.After(f.now) {
			s.notBefore = earliest(s.reissueAt, s.notBefore)
		}
	case attemptFailed:
		limit := maxRetry
		if f.timeLeft > 0 {
			limit = min(limit, max(f.timeLeft/10, minRetry)) // faster as expiry nears
		}
		backoff := wait.Doubled(f.failures, minRetry, limit)
		s.notBefore = f.now.Add(backoff - time.Duration(f.random*float64(backoff/2)))
	case forbidden:
		s.notBefore = f.now.Add(maxRetry)
	case woken:
		if f.failures == 0 {
			s.notBefore = time.Time{}
		} else if inWindow.Before(s.notBefore) {
			s.notBefore = inWindow // a whole fleet wakes when an outage ends
		}
	}
	return s
}

// untilDue returns the time until a new leaf is due. The issuer suggests one in
// untilRenewal, which leaves margin before expiry.
func (s schedule) untilDue(now time.Time, untilRenewal, margin time.Duration) time.Duration {
	due := untilRenewal
	if untilPeersReady := s.peersReadyAt.Sub(now); untilPeersReady > max(due, 0) {
		// Renewal waits for peers to load the root, by at most a quarter of the margin.
		due = min(untilPeersReady, due+margin/4)
	}
	if !s.reissueAt.IsZero() {
		due = min(due, s.reissueAt.Sub(now))
	}
	return due
}

// lateBy returns how long ago a change of key made a new leaf due. It is negative
// if none has.
func (s schedule) lateBy(now time.Time) time.Duration {
	if s.reissueAt.IsZero() {
		return -never
	}
	return now.Sub(s.reissueAt)
}

func earliest(deadline, other time.Time) time.Time {
	if deadline.IsZero() || other.Before(deadline) {
		return other
	}
	return deadline
}

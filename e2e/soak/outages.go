package main

import (
	"slices"
	"time"
)

// A cause says what an outage keeps the driver from doing.
type cause int

const (
	// consulAway stops renewals, but not reloads.
	consulAway cause = iota
	// driverAway stops both: the plugin is not running, or cannot write.
	driverAway
)

type outage struct {
	cause cause
	node  *node
	// end is zero while it lasts.
	start, end time.Time
}

// outages are in order of their start.
type outages []*outage

// longestCalm returns the longest stretch between from and to in which the node
// had no outage of that cause or a graver one.
func (all outages) longestCalm(n *node, least cause, from, to time.Time) (longest time.Duration) {
	for _, o := range all {
		if o.node != n || o.cause < least || o.start.After(to) {
			continue
		}
		longest = max(longest, o.start.Sub(from))
		if o.end.IsZero() {
			return longest
		}
		if o.end.After(from) {
			from = o.end
		}
	}
	return max(longest, to.Sub(from))
}

// rotations holds when each change of the CA began, in order.
type rotations []time.Time

// beforeLast returns the rotation before the latest one at a moment, or the zero
// time if there were not two by then.
func (all rotations) beforeLast(at time.Time) time.Time {
	if begun, _ := slices.BinarySearchFunc(all, at, time.Time.Compare); begun >= 2 {
		return all[begun-2]
	}
	return time.Time{}
}

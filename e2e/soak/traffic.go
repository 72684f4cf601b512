package main

import (
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/soak/journal"
)

// slack is how long a disruption counts after its repair, for connections that have yet to learn of it.
const slack = 2 * time.Second

// call is one connection, request or gRPC call through the mesh.
type call struct {
	from    *proxyTask
	service string
	// instance is empty until one has answered.
	instance string
	// It failed between lastGood and endedAt, if err is set.
	lastGood, endedAt time.Time
	err               error
	// missing bytes were cut off by an end that looked whole. changed ones came back wrong.
	missing, changed int
}

// A disruption is a time in which some calls cannot be expected to work.
type disruption struct {
	// end is zero while it lasts.
	start, end time.Time
	affects    func(call) bool
}

func (d *disruption) excuses(c call) bool {
	return !d.start.After(c.endedAt) && (d.end.IsZero() || d.end.Add(slack).After(c.lastGood)) && d.affects(c)
}

// traffic is what the checker knows of the mesh.
type traffic struct {
	disruptions []*disruption
	// failures wait here until every disruption that might excuse them is known.
	failures []call

	// bundles has the files of each proxy. mismatch lasts while one would refuse another.
	bundles  map[*proxyTask]bundle
	lookedAt time.Time
	mismatch *disruption

	// denied is set while the suspect's deny must be in force.
	denied      bool
	suspectOpen int

	echoed                  map[string]int64
	calls, refused, excused int
}

func (t *traffic) String() string {
	var total int64
	for _, n := range t.echoed {
		total += n
	}
	return fmt.Sprintf("%d calls through the mesh echoed %d MiB. Besides, %d were denied, and %d failed for a fault in their way.", t.calls, total>>20, t.refused, t.excused)
}

func (c *checker) locked(do func(*traffic)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	do(&c.traffic)
}

// disrupt excuses some calls until the returned function is called.
func (c *checker) disrupt(affects func(call) bool) (mended func()) {
	d := &disruption{start: time.Now(), affects: affects}
	c.locked(func(t *traffic) { t.disruptions = append(t.disruptions, d) })
	return func() { c.locked(func(*traffic) { d.end = time.Now() }) }
}

func (c *checker) echoed(protocol string, n int) {
	c.locked(func(t *traffic) { t.echoed[protocol] += int64(n) })
}

func (c *checker) ended(done call) {
	done.endedAt = time.Now()
	c.locked(func(t *traffic) {
		switch {
		case done.err == nil:
			t.calls++
		case done.changed > 0:
			c.addLocked(damagedBytes, done.changed, done.from.name+" -> "+done.service, "%v", done.err)
		case errors.Is(done.err, errHung):
			c.countLocked(failedCall, done.from.name+" -> "+done.service, "instance %q hung from %s on", done.instance, done.lastGood.Format(time.TimeOnly))
		case t.denied && done.from.service == suspect:
			t.refused++
		default:
			t.failures = append(t.failures, done)
		}
	})
}

// judgeFailures judges the calls that had ended by a time.
func (c *checker) judgeFailures(until time.Time) {
	t := &c.traffic
	for len(t.failures) > 0 && t.failures[0].endedAt.Before(until) {
		failed := t.failures[0]
		t.failures = t.failures[1:]
		subject := failed.from.name + " -> " + failed.service
		switch {
		case slices.ContainsFunc(t.disruptions, func(d *disruption) bool { return d.excuses(failed) }):
			t.excused++
		case failed.missing > 0:
			c.addLocked(damagedBytes, failed.missing, subject, "instance %q seemed to end early at %s: %v", failed.instance, failed.endedAt.Format(time.TimeOnly), failed.err)
		default:
			c.countLocked(failedCall, subject, "instance %q, at %s: %v", failed.instance, failed.endedAt.Format(time.TimeOnly), failed.err)
		}
	}
}

// lookAtProxies excuses calls while one proxy's files would refuse another's certificate.
// Whether the driver could have prevented that is judged by the peers on the same nodes.
func (c *checker) lookAtProxies() {
	t, now := &c.traffic, time.Now()
	if now.Sub(t.lookedAt) < slack/4 {
		return
	}
	// A node's proxies mostly have the same roots, so each chain is verified once for each set.
	roots := map[int]*x509.CertPool{}
	for p, known := range t.bundles {
		found, err := readSet(p.task.Path("secrets/tls"), known)
		if err != nil {
			c.countLocked(badBundle, p.name, "%v", err)
			continue
		}
		t.bundles[p], roots[found.rootCount] = found, found.roots
	}
	fits := true
	for _, b := range t.bundles {
		for _, pool := range roots {
			fits = fits && (b.chain == nil || journal.Verify(b.chain, x509.VerifyOptions{Roots: pool}) == nil)
		}
	}
	switch {
	case !fits && t.mismatch == nil:
		t.mismatch = &disruption{start: t.lookedAt, affects: func(c call) bool { return c.instance == "" }}
		t.disruptions = append(t.disruptions, t.mismatch)
	case fits && t.mismatch != nil:
		t.mismatch.end, t.mismatch = now, nil
	}
	t.lookedAt = now
}

func (c *checker) suspectConnected() (closed func()) {
	c.locked(func(t *traffic) { t.suspectOpen++ })
	return func() { c.locked(func(t *traffic) { t.suspectOpen-- }) }
}

func (c *checker) suspectSent(instance string, n int) {
	c.locked(func(t *traffic) {
		if t.denied {
			c.addLocked(deniedBytes, n, instance, "%d bytes", n)
		}
	})
}

// setDenied says whether the deny must be in force from now on.
func (c *checker) setDenied(denied bool) {
	c.locked(func(t *traffic) {
		if t.denied = denied; denied && t.suspectOpen > 0 {
			c.addLocked(openAfterDeny, t.suspectOpen, suspect, "%d streams", t.suspectOpen)
		}
	})
}

// awaitNews waits until every proxy must have heard of a change that was just made in Consul.
// That takes longer while a node may still be backing off from an outage.
func (c *checker) awaitNews() {
	const whenCalm = 2 * time.Second
	wait := whenCalm
	c.mu.Lock()
	for _, o := range c.outages {
		wait = max(wait, time.Until(o.end.Add(grace)))
	}
	c.mu.Unlock()
	time.Sleep(wait)
}

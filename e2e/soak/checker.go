package main

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
)

// A breach is a kind of broken promise.
type breach string

const (
	badStart      breach = "starts without a valid bundle"
	badBundle     breach = "torn or older bundles"
	taskStopped   breach = "tasks stopped by the driver"
	reloadOwed    breach = "reloads due and not delivered"
	badHandshake  breach = "handshakes that failed while a renewal was possible"
	lostWrite     breach = "writes to a volume that failed or were lost"
	deniedBytes   breach = "bytes that reached a program from a denied caller"
	openAfterDeny breach = "connections still open after a deny"
	damagedBytes  breach = "bytes lost or reordered"
	failedCall    breach = "calls that failed while an allowed, healthy instance could be reached"
	leakedProcess breach = "leaked processes"
	leakedMount   breach = "leaked mounts"
	leakedCgroup  breach = "leaked cgroups"
	leakedRecord  breach = "leaked records"
	leakedFile    breach = "leaked descriptors"
	leakedMemory  breach = "processes that leaked memory"
)

var breaches = []breach{
	badStart, badBundle, taskStopped, reloadOwed, badHandshake, lostWrite,
	deniedBytes, openAfterDeny, damagedBytes, failedCall,
	leakedProcess, leakedMount, leakedCgroup, leakedRecord, leakedFile, leakedMemory,
}

const (
	leafLife = time.Minute
	// renewalMargin is the least that is left of a leaf when it falls due.
	renewalMargin = 25 * time.Second
	// grace is the calm in which the driver must get a renewal or a reload done.
	grace = 10 * time.Second
	// agentJitter is how long Consul's agent may wait with a new leaf after a rotation.
	agentJitter = 30 * time.Second
	// silence is how long a peer, which writes once a second, may say nothing.
	silence = 20 * time.Second

	lookInterval = 50 * time.Millisecond
)

// checker judges the driver from outside: by the tasks' files and journals, and
// by the soak's own record of what was broken when.
type checker struct {
	log cluster.TB
	// leafDelay is added to grace for what waits for a leaf after a rotation.
	leafDelay time.Duration

	mu        sync.Mutex
	watches   []*watch
	outages   outages
	rotations rotations
	// activeKey is the key ID of the root that the last rotation made.
	activeKey string
	counts    map[breach]int
	reported  map[string]bool
	traffic   traffic

	sets, handshakes int64
	// Rejections that the driver had no chance to prevent, by their reason.
	excusedExpiries, excusedRoots int64
}

func newChecker(log cluster.TB) *checker {
	return &checker{log: log, counts: map[breach]int{}, reported: map[string]bool{}, traffic: traffic{echoed: map[string]int64{}, bundles: map[*proxyTask]bundle{}}}
}

func (c *checker) run(ctx context.Context) {
	for ticks := time.Tick(lookInterval); ; {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
		}
		c.mu.Lock()
		for _, w := range c.watches {
			c.look(w)
		}
		c.lookAtProxies()
		c.judgeFailures(time.Now().Add(-slack))
		c.mu.Unlock()
	}
}

func (c *checker) watch(p *peer, journalPath string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.watches = append(c.watches, &watch{peer: p, journalPath: journalPath, serials: map[string]string{}, heard: time.Now()})
}

// release takes a last look at a peer that the soak is about to stop.
func (c *checker) release(p *peer) {
	c.mu.Lock()
	defer c.mu.Unlock()
	i := slices.IndexFunc(c.watches, func(w *watch) bool { return w.peer == p })
	c.look(c.watches[i])
	c.lookAtVolume(c.watches[i])
	c.watches = slices.Delete(c.watches, i, i+1)
}

// outage notes that the nodes are impaired until the returned function is called.
func (c *checker) outage(why cause, nodes ...*node) (mended func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	var begun outages
	for _, n := range nodes {
		begun = append(begun, &outage{cause: why, node: n, start: time.Now()})
	}
	c.outages = append(c.outages, begun...)
	return func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		for _, o := range begun {
			o.end = time.Now()
		}
	}
}

// rotating notes that the CA is about to change.
func (c *checker) rotating() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.rotations = append(c.rotations, time.Now())
}

func (c *checker) rotated(root *x509.Certificate) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.activeKey = string(root.SubjectKeyId)
}

// awaitCalm lets the grace run out, so that no outage excuses the end state, and
// then requires a valid certificate of every peer.
func (c *checker) awaitCalm() {
	time.Sleep(grace + time.Second)
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, w := range c.watches {
		if time.Now().After(w.onDisk.expires) {
			c.countLocked(badHandshake, w.name, "its certificate expired at %s and was never renewed", w.onDisk.expires)
		}
	}
}

func (c *checker) count(kind breach, subject, format string, args ...any) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.countLocked(kind, subject, format, args...)
}

func (c *checker) countLocked(kind breach, subject, format string, args ...any) {
	c.addLocked(kind, 1, subject, format, args...)
}

// addLocked describes only a subject's first breach of each kind.
func (c *checker) addLocked(kind breach, n int, subject, format string, args ...any) {
	c.counts[kind] += n
	if key := string(kind) + subject; !c.reported[key] {
		c.reported[key] = true
		c.log.Logf("%s  BREACH, %s: %s: %s", time.Now().Format(time.TimeOnly), kind, subject, fmt.Sprintf(format, args...))
	}
}

func (c *checker) hasBreach() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.counts) > 0
}

func (c *checker) summary() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	var text strings.Builder
	fmt.Fprintf(&text, "%d roots, %d changes of files and %d handshakes.\n", len(c.rotations), c.sets, c.handshakes)
	fmt.Fprintf(&text, "Failed with no time to prevent it: %d on an expired leaf, %d on a peer two roots behind.\n", c.excusedExpiries, c.excusedRoots)
	fmt.Fprintf(&text, "%s\n\n", &c.traffic)
	for _, kind := range breaches {
		fmt.Fprintf(&text, "%6d  %s\n", c.counts[kind], kind)
	}
	return text.String()
}

func (c *checker) verdict() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case len(c.counts) > 0:
		return errors.New("a count is not zero")
	case c.sets == 0 || c.handshakes == 0:
		return errors.New("the checker saw no renewal or no handshake, so its zeros prove nothing")
	case len(c.traffic.echoed) < len(protocols) || c.traffic.refused == 0:
		return errors.New("the checker saw no data in some protocol, or no denied call, so its zeros prove nothing")
	}
	return nil
}

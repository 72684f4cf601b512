package consul

import (
	"sync"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
)

// healthGrace is how long a fault lasts before a ready node says so. An
// election or an agent's restart is over sooner.
const healthGrace = 15 * time.Second

// Health says whether a certificate could be issued now.
type Health struct {
	Ready bool
	// Reason is set unless Ready.
	Reason string
	// TrustDomain is the last one seen, if any.
	TrustDomain string
}

// healthTracker turns the outcomes of background requests into a verdict.
type healthTracker struct {
	needsServers   bool
	roots, servers condition
}

// condition is one thing that must work. It is judged at each report, and
// reports come every few seconds while it fails.
type condition struct {
	mu           sync.Mutex
	known        bool
	reason       string // empty while it counts as working
	failingSince time.Time
}

// report records an outcome, and returns whether it began or ended a failure.
func (c *condition) report(err error) (turned bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	turned = (err == nil) != c.failingSince.IsZero()
	switch {
	case err == nil:
		c.reason, c.failingSince = "", time.Time{}
	case turned:
		c.failingSince = time.Now()
	}
	if err != nil && (!c.known || c.reason != "" || Permanent(err) || time.Since(c.failingSince) >= healthGrace) {
		c.reason = err.Error()
	}
	c.known = true
	return turned
}

func (c *condition) state() (known bool, reason string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.known, c.reason
}

// verdict returns false until enough is known.
func (h *healthTracker) verdict(roots *identity.Roots) (Health, bool) {
	known, reason := h.roots.state()
	if known && reason == "" && h.needsServers {
		known, reason = h.servers.state()
	}
	if !known || (reason == "" && roots == nil) {
		return Health{}, false
	}
	health := Health{Ready: reason == "", Reason: reason}
	if roots != nil {
		health.TrustDomain = roots.TrustDomain()
	}
	return health, true
}

// report records an outcome, and logs only the start and the end of a failure.
func (c *Client) report(condition *condition, what string, err error) {
	switch turned := condition.report(err); {
	case turned && err != nil:
		c.options.Logger.Warn(what+" is failing", "error", err)
	case turned:
		c.options.Logger.Info(what + " works again")
	}
	c.changed.Ring()
}

package consul

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const (
	// healthGracePeriod is how long a failure lasts before a healthy node reports
	// it. A leader election or an agent's restart is over sooner.
	healthGracePeriod = 15 * time.Second
	// CheckInterval suits a check that is also run early when it is in doubt.
	CheckInterval = 2 * time.Minute
	// tokenInterval, healthGracePeriod and maxCheckBackoff add up to under a minute.
	tokenInterval   = 20 * time.Second
	maxCheckBackoff = 10 * time.Second
	// minCheckInterval limits the rate of the checks that failed requests ask for.
	minCheckInterval = 2 * time.Second
)

// Check is one thing that must work for the node to be healthy.
type Check struct {
	// Name is for the log.
	Name string
	Run  func(context.Context) error
	// Required holds back the first report of health until this has a result.
	Required bool
	// OnlyImpairs, if set, reports whether some tasks can do without this check.
	OnlyImpairs func(error) bool
	// OnNewRoots runs it again whenever the roots change.
	OnNewRoots bool

	interval time.Duration
	wake     wait.Signal

	mu           sync.Mutex
	known        bool
	fault        error // nil while it counts as working
	last         error
	failingSince time.Time
}

// AddCheck must be called before Watch. It returns check.
func (c *Client) AddCheck(check *Check) *Check {
	check.wake, c.checks = wait.NewSignal(), append(c.checks, check)
	return check
}

// RunSoon runs the check ahead of its interval.
func (c *Check) RunSoon() { c.wake.Notify() }

// LastResult is what Run should return if it got no answer. An outage is for the
// watch of the roots to report.
func (c *Check) LastResult() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.last
}

// record takes a result, and reports whether it began or ended a failure.
func (c *Check) record(err error) (changed bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	changed = (err == nil) != c.failingSince.IsZero()
	switch {
	case err == nil:
		c.fault, c.failingSince = nil, time.Time{}
	case changed:
		c.failingSince = time.Now()
	}
	permanent := issuer.IsRefused(err) && !IsUnknownToken(err)
	if err != nil && (!c.known || c.fault != nil || permanent || time.Since(c.failingSince) >= healthGracePeriod) {
		c.fault = err
	}
	c.known, c.last = true, err
	return changed
}

func (c *Check) state() (known bool, fault error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.known, c.fault
}

// health sums up the checks. It reports false until enough is known.
func (c *Client) health(roots *identity.Roots) (health issuer.Health, known bool) {
	if roots != nil {
		health.TrustDomain = roots.TrustDomain()
	}
	for _, check := range c.checks {
		switch known, fault := check.state(); {
		case check.Required && !known:
			return health, false
		case fault == nil:
		case check.OnlyImpairs != nil && check.OnlyImpairs(fault):
			health.Impaired = cmp.Or(health.Impaired, fault)
		default:
			return issuer.Health{Unavailable: fault, TrustDomain: health.TrustDomain}, true
		}
	}
	return health, roots != nil
}

// report records a result, and logs only the start and the end of a failure.
func (c *Client) report(check *Check, err error) {
	switch changed := check.record(err); {
	case changed && err != nil:
		c.Logger.Warn(check.Name+" is failing", "error", err)
	case changed:
		c.Logger.Info(check.Name + " works again")
	}
	c.changed.Notify()
}

// runCheck repeats a check until ctx ends, more often while it fails.
func (c *Client) runCheck(ctx context.Context, check *Check) {
	for failures := 0; ; {
		err := check.Run(ctx)
		if ctx.Err() != nil {
			return
		}
		c.report(check, err)

		pause := wait.Jitter(cmp.Or(check.interval, CheckInterval))
		if err == nil {
			failures = 0
		} else {
			failures++
			pause = wait.Backoff(failures, minBackoff, maxCheckBackoff)
		}
		if !wait.Sleep(ctx, min(pause, minCheckInterval)) {
			return
		}
		select {
		case <-ctx.Done():
			return
		case <-check.wake:
		case <-time.After(pause - minCheckInterval):
		}
	}
}

package consul

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const (
	// healthGrace is how long a fault lasts before a ready node says so. An
	// election or an agent's restart is over sooner.
	healthGrace = 15 * time.Second

	// refreshInterval suits a check that is also woken when it is in doubt.
	refreshInterval = 2 * time.Minute
	// tokenInterval, healthGrace and maxCheckBackoff add up to under a minute.
	tokenInterval   = 20 * time.Second
	maxCheckBackoff = 10 * time.Second
	// checkFloor bounds the rate of the checks that failed requests ask for.
	checkFloor = 2 * time.Second
)

// Health says whether a certificate could be issued now.
type Health struct {
	// Ready is false while no task could get a certificate.
	Ready bool
	// Reason is set unless Ready. It ends in Fix, if a fix is known.
	Reason, Fix string
	// Impaired says why some tasks cannot get a certificate, though the node is
	// Ready. It ends in ImpairedFix, if a fix is known.
	Impaired, ImpairedFix string
	// TrustDomain is the last one seen, if any.
	TrustDomain string
}

// healthTracker turns the outcomes of background requests into a verdict.
type healthTracker struct {
	// needsToken is set where every job gets the plugin's token.
	needsServers, needsToken           bool
	roots, servers, token, acls, cache condition
}

// checked returns the conditions that have a monitor.
func (h *healthTracker) checked() []*condition {
	return []*condition{&h.servers, &h.token, &h.acls, &h.cache}
}

// condition is one thing that must work. It is judged at each report, and
// reports come every few seconds while it fails.
type condition struct {
	// wake asks its monitor for a check ahead of time.
	wake wait.Signal

	mu           sync.Mutex
	known        bool
	fault        error // nil while it counts as working
	last         error
	failingSince time.Time
}

// report records an outcome, and returns whether it began or ended a failure.
func (c *condition) report(err error) (turned bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	turned = (err == nil) != c.failingSince.IsZero()
	switch {
	case err == nil:
		c.fault, c.failingSince = nil, time.Time{}
	case turned:
		c.failingSince = time.Now()
	}
	if err != nil && (!c.known || c.fault != nil || Permanent(err) || time.Since(c.failingSince) >= healthGrace) {
		c.fault = err
	}
	c.known, c.last = true, err
	return turned
}

func (c *condition) state() (known bool, fault error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.known, c.fault
}

// unchanged is the outcome of a check that got no answer. An outage is for the
// watch of the roots to report.
func (c *condition) unchanged() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.last
}

// verdict returns false until enough is known.
func (h *healthTracker) verdict(roots *identity.Roots) (Health, bool) {
	known, fault := h.roots.state()
	if known && fault == nil && h.needsToken {
		known, fault = h.token.state()
	}
	if known && fault == nil && h.needsServers {
		known, fault = h.servers.state()
	}
	if !known || (fault == nil && roots == nil) {
		return Health{}, false
	}
	_, acls := h.acls.state()
	_, cache := h.cache.state()
	_, token := h.token.state()
	if fault = cmp.Or(fault, acls); fault == nil && errors.Is(cache, errOldCluster) {
		fault = cache
	}

	health := Health{Ready: fault == nil}
	if health.Reason, health.Fix = describe(fault); health.Ready {
		health.Impaired, health.ImpairedFix = describe(cmp.Or(token, cache))
	}
	if roots != nil {
		health.TrustDomain = roots.TrustDomain()
	}
	return health, true
}

func describe(err error) (message, fix string) {
	if err == nil {
		return "", ""
	}
	_, fix = errfix.Split(err)
	return err.Error(), fix
}

// report records an outcome, and logs only the start and the end of a failure.
func (c *Client) report(condition *condition, what string, err error) {
	switch turned := condition.report(err); {
	case turned && err != nil:
		c.options.Logger.Warn(what+" is failing", "error", err)
	case turned:
		c.options.Logger.Info(what + " works again")
	}
	c.changed.Notify()
}

// monitor is a check that keeps a condition up to date.
type monitor struct {
	what      string
	condition *condition
	check     func(context.Context) error
	interval  time.Duration
}

func (c *Client) monitors() []monitor {
	h := &c.health
	monitors := []monitor{{"the search for Consul's servers", &h.servers, c.checkServers, refreshInterval}}
	if c.options.Issuer != config.IssuerServers {
		monitors = []monitor{
			{"the check of Consul's ACLs", &h.acls, c.checkACLs, refreshInterval},
			{"the check of the Consul agent's cache", &h.cache, c.checkCache, refreshInterval},
		}
	}
	if h.needsToken || c.options.Settings.HasToken() && len(c.options.Rules) > 0 {
		monitors = append(monitors, monitor{"the check of the plugin's token", &h.token, c.checkToken, tokenInterval})
	}
	return monitors
}

// monitor runs the check until ctx ends, more often while it fails.
func (c *Client) monitor(ctx context.Context, m monitor) {
	for failures := 0; ; {
		err := m.check(ctx)
		if ctx.Err() != nil {
			return
		}
		c.report(m.condition, m.what, err)
		pause := wait.Jitter(m.interval)
		if err == nil {
			failures = 0
		} else {
			failures++
			pause = wait.Backoff(failures, firstBackoff, maxCheckBackoff)
		}
		if !wait.Sleep(ctx, min(pause, checkFloor)) {
			return
		}
		select {
		case <-ctx.Done():
			return
		case <-m.condition.wake:
		case <-time.After(pause - checkFloor):
		}
	}
}

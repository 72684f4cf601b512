package consul

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consulapi"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const (
	// watchWait keeps the watch, including Consul's jitter of up to wait/16, under
	// the 30 s at which some releases cut replies off.
	watchWait    = 25 * time.Second
	watchTimeout = watchWait + 10*time.Second
	// minWatchInterval limits the rate of a watch whose queries return at once.
	minWatchInterval = 250 * time.Millisecond
	maxWatchBackoff  = 5 * time.Second
)

// latestRoots holds the newest roots seen. No index orders two replies across
// a restore, so a reply counts only if nothing newer came while it was awaited.
type latestRoots struct {
	mu         sync.Mutex
	roots      *identity.Roots
	generation uint64
}

func (l *latestRoots) get() (*identity.Roots, uint64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.roots, l.generation
}

// offer takes roots that were asked for at a generation, and returns whether
// they are now the latest.
func (l *latestRoots) offer(roots *identity.Roots, askedAt uint64) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if roots.Equal(l.roots) {
		return true
	}
	if askedAt != l.generation {
		return false
	}
	l.roots = roots
	l.generation++
	return true
}

// LatestRoots returns nil until there are any.
func (c *Client) LatestRoots() *identity.Roots {
	roots, _ := c.roots.get()
	return roots
}

// Roots returns the latest roots at once, or fetches them if there are none yet.
func (c *Client) Roots(ctx context.Context) (*identity.Roots, error) {
	if roots := c.LatestRoots(); roots != nil {
		return roots, nil
	}
	return c.ConfirmRoots(ctx)
}

// ConfirmRoots reads the roots with a consistent read.
// Callers share a read only if it was sent after they asked.
func (c *Client) ConfirmRoots(ctx context.Context) (*identity.Roots, error) {
	reply, err := c.confirmations.Share(ctx, struct{}{}, 0, func(ctx context.Context, sending func()) (reply rootsReply, err error) {
		err = c.Reads.Do(ctx, true, func(ctx context.Context) error {
			sending()
			reply, err = c.readRoots(ctx, api.QueryOptions{RequireConsistent: true}, RequestTimeout)
			return err
		})
		return reply, err
	})
	return reply.roots, c.rootsError(err)
}

func (c *Client) rootsError(err error) error {
	if err == nil {
		return nil
	}
	return issuer.NodeFault(fmt.Errorf("read the CA roots from Consul at %s: %w", c.Settings.Address, err))
}

func (c *Client) watchRoots(ctx context.Context) {
	var index uint64
	for failures := 0; ; {
		began := time.Now()
		reply, err := c.readRoots(ctx, api.QueryOptions{WaitIndex: index, WaitTime: watchWait}, watchTimeout)
		if ctx.Err() != nil {
			return
		}
		c.report(c.rootsCheck, c.rootsError(err))
		if err != nil || failures > 0 {
			// The start or end of an outage may change every other check's result.
			for _, check := range c.checks {
				check.RunSoon()
			}
		}

		took := time.Since(began)
		pause := minWatchInterval - took
		switch {
		case err != nil:
			failures++
			index, pause = 0, wait.Backoff(failures, minBackoff, maxWatchBackoff)
		case !reply.latest, reply.index == index && took < watchWait:
			// A restore ends a watch early with the old data. Waiting at the
			// old index, now too high, would hide it for a whole round.
			failures, index, pause = 0, 0, wait.Jitter(time.Second)
		default:
			failures, index = 0, max(reply.index, 1)
		}
		if !wait.Sleep(ctx, pause) {
			return
		}
	}
}

type rootsReply struct {
	roots  *identity.Roots
	index  uint64
	latest bool
}

// rootList has the fields that consul/api's type leaves out.
type rootList struct {
	TrustDomain string
	Roots       []struct {
		RootCert          string
		IntermediateCerts []string
		SigningKeyID      string
		Active            bool
	}
}

// readRoots asks the servers' endpoint, since the agent's own serves old roots
// for ten minutes after a restore. Roots are public, and asking without rights
// keeps a deleted token from stopping the watch.
func (c *Client) readRoots(ctx context.Context, query api.QueryOptions, timeout time.Duration) (reply rootsReply, err error) {
	before, generation := c.roots.get()
	query.Token = consulapi.Anonymous
	err = c.askWithin(ctx, "roots", timeout, func(ctx context.Context, agent *consulapi.Agent) error {
		var list rootList
		meta, err := agent.Raw().Query("/v1/connect/ca/roots", &list, query.WithContext(ctx))
		if err != nil {
			return err
		}
		listed := make([]identity.Root, len(list.Roots))
		for i, root := range list.Roots {
			listed[i] = identity.Root{PEM: root.RootCert, Intermediates: root.IntermediateCerts, Active: root.Active, SigningKeyID: root.SigningKeyID}
		}
		reply.index = meta.LastIndex
		reply.roots, err = identity.NewRoots(list.TrustDomain, listed)
		return err
	})
	if err == nil {
		reply.latest = c.roots.offer(reply.roots, generation)
		c.changed.Notify()
		for _, check := range c.checks {
			if check.OnNewRoots && !reply.roots.Equal(before) {
				check.RunSoon()
			}
		}
	}
	return reply, err
}

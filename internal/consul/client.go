// Package consul gets roots and leaves from Consul. One watch of the roots
// serves the node, every request has a deadline of ours, and all of them share
// a few connections. Judging a leaf, and trying again after anything but a rate
// limit, are the caller's work.
package consul

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consulapi"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/discover"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const (
	// The watch, the other reads and the signings together stay within
	// consulapi.MaxConnections, whether they go to the agent or to servers.
	readSlots = 2
	signSlots = consulapi.MaxConnections - readSlots - 1
	// startSlots of the signing slots are never given to renewals.
	startSlots = 2

	// requestTimeout leaves a struggling Consul time to answer. Its own wait
	// for a leader takes 7 s.
	requestTimeout = 30 * time.Second
	firstBackoff   = 250 * time.Millisecond
)

// Options configure a Client. The logger and the callbacks may be nil.
type Options struct {
	Settings config.Consul
	Issuer   config.Issuer
	Logger   hclog.Logger
	// Rules and RequireRule are the plugin's. They tell Run which jobs depend
	// on the plugin's token.
	Rules       []config.Rule
	RequireRule bool

	// OnRoots is called by Run, in order, with the first roots and whenever
	// the watch or ConfirmRoots finds different ones.
	OnRoots func(*identity.Roots)
	// OnHealth is called by Run with the first verdict and each change of it.
	OnHealth func(Health)
	// OnRequest is called after each request that was not abandoned, from any
	// goroutine. The operation is roots, acl, leaf, members or sign.
	OnRequest func(operation string, err error)
}

// Request asks for one leaf.
type Request struct {
	Spec identity.Spec
	// Token is sent as it is, and must not be empty.
	Token string
	// PluginToken says that Token is the plugin's, and not the task's.
	PluginToken bool
	// Unwanted, if set, judges the leaf in the agent's cache. Should it return
	// true, the agent is given a moment to replace that leaf, and whatever it
	// then holds is returned.
	Unwanted func(identity.Leaf) bool
	// Urgent marks a task's start, which goes ahead of renewals and never
	// waits behind a hung request.
	Urgent bool
}

// Client is a node's one link to Consul. It is safe for concurrent use.
type Client struct {
	options Options
	agent   func() (*consulapi.Agent, error)

	reads, signings *pool
	confirmations   flights[struct{}, rootsReply]
	checks          flights[rightQuery, struct{}]
	leaves          flights[leafQuery, leafReply]
	discoveries     flights[string, struct{}]

	// serversWithoutACLs is set while the servers last said that ACLs are off.
	serversWithoutACLs atomic.Bool

	roots    latestRoots
	health   healthTracker
	servers  serverList
	throttle *throttle
	cached   cachedLeaves
	// changed wakes Run to make the callbacks.
	changed wait.Signal
}

// New returns a client. It contacts nothing and reads no file.
func New(options Options) *Client {
	if options.Logger == nil {
		options.Logger = hclog.NewNullLogger()
	}
	c := &Client{
		options:  options,
		agent:    sync.OnceValues(func() (*consulapi.Agent, error) { return consulapi.NewAgent(options.Settings.Endpoint) }),
		reads:    newPool(readSlots, 0),
		signings: newPool(signSlots, startSlots),
		throttle: newThrottle(),
		changed:  wait.NewSignal(),
	}
	for _, condition := range c.health.checked() {
		condition.wake = wait.NewSignal()
	}
	c.servers.stale = c.health.servers.wake
	c.health.needsServers = options.Issuer == config.IssuerServers
	c.health.needsToken = options.RequireRule && options.Settings.HasToken()
	return c
}

// Run watches the roots, and keeps the health and the list of servers fresh,
// until ctx ends. The other methods work without it.
func (c *Client) Run(ctx context.Context) {
	var wg sync.WaitGroup
	defer wg.Wait()
	wg.Go(func() { c.watchRoots(ctx) })
	for _, m := range c.monitors() {
		wg.Go(func() { c.monitor(ctx, m) })
	}
	if c.options.Issuer == config.IssuerServers {
		if err := discover.ClearTextRisk(c.options.Settings); err != nil {
			c.options.Logger.Warn(err.Error())
		}
	}

	var toldRoots *identity.Roots
	var toldHealth Health
	for {
		select {
		case <-ctx.Done():
			return
		case <-c.changed:
		}
		roots, _ := c.roots.get()
		if roots != toldRoots && c.options.OnRoots != nil {
			toldRoots = roots
			c.options.OnRoots(roots)
		}
		if health, ok := c.health.verdict(roots); ok && health != toldHealth && c.options.OnHealth != nil {
			toldHealth = health
			c.options.OnHealth(health)
		}
	}
}

// Issue makes one attempt to get a leaf, under a deadline of its own that
// starts when its turn comes.
func (c *Client) Issue(ctx context.Context, request Request) (identity.Leaf, error) {
	if request.Token == "" {
		return identity.Leaf{}, permanent(errors.New("no Consul token was chosen for the request"))
	}
	if err := consulapi.CheckToken(request.Token); err != nil {
		return identity.Leaf{}, permanent(err)
	}
	if c.options.Issuer == config.IssuerServers {
		leaf, err := c.issueFromServers(ctx, request)
		c.noteRefusal(err)
		if err != nil {
			return leaf, fmt.Errorf("have Consul's servers sign a certificate for service %q: %w", request.Spec.Service, err)
		}
		return leaf, nil
	}
	leaf, err := c.issueFromAgent(ctx, request)
	c.noteRefusal(err)
	c.noteCached(request, leaf, err)
	if err != nil {
		return leaf, fmt.Errorf("get a certificate for service %q from Consul at %s: %w",
			request.Spec.Service, c.options.Settings.Address, err)
	}
	return leaf, nil
}

// ask makes one request of the agent under a deadline.
func (c *Client) ask(ctx context.Context, operation string, timeout time.Duration, send func(context.Context, *consulapi.Agent) error) error {
	agent, err := c.agent()
	if err != nil {
		return nodeError{permanent(err)}
	}
	limited, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	switch err = send(limited, agent); {
	case errors.Is(err, consulapi.ErrACLsOff):
		c.count(ctx, operation, nil) // an answer, not a failure
		return err
	case err != nil:
		err = c.explainAgent(err)
	}
	c.count(ctx, operation, err)
	return err
}

func (c *Client) count(ctx context.Context, operation string, err error) {
	if c.options.OnRequest != nil && (err == nil || ctx.Err() == nil) {
		c.options.OnRequest(operation, err)
	}
}

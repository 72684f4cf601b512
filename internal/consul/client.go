// Package consul is what both issuers share, and in part the proxies: the node's one watch of the CA
// roots, its health checks, and a few connections on which every request has a
// timeout.
package consul

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consulapi"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const (
	// The watch, the other reads and the signings together stay within
	// consulapi.MaxConnections, whether they go to the agent or to servers.
	readSlots = 2
	// SignSlots is how many signings may be in flight.
	SignSlots = consulapi.MaxConnections - readSlots - 1
	// StartSlots of those are never given to renewals.
	StartSlots = 2

	// RequestTimeout leaves a slow Consul time to answer. Its own wait for a
	// leader takes 7 s.
	RequestTimeout = 30 * time.Second
	minBackoff     = 250 * time.Millisecond
)

// Client is a node's one link to Consul. It is safe for concurrent use.
type Client struct {
	Settings config.Consul
	Logger   hclog.Logger
	// Reads and Signings limit the requests in flight.
	Reads, Signings *Pool

	rules     []config.Rule
	onRequest func(operation string, err error)
	agent     func() (*consulapi.Agent, error)
	throttle  *throttle

	roots         latestRoots
	confirmations Flights[struct{}, rootsReply]

	// checks begins with rootsCheck, and holds tokenCheck if jobs use that token.
	checks                 []*Check
	rootsCheck, tokenCheck *Check
	// changed wakes Watch to make its calls.
	changed wait.Signal
}

// New returns a client. It contacts nothing and reads no file.
func New(options issuer.Options) *Client {
	connections := consulapi.MaxConnections
	if options.Issuer == config.IssuerServers {
		// net/http may dial one more than it has requests, and the servers need all the others.
		connections -= SignSlots
	}
	c := &Client{
		Settings:  options.Consul,
		Logger:    cmp.Or(options.Logger, hclog.NewNullLogger()),
		Reads:     newPool(readSlots, 0),
		Signings:  newPool(SignSlots, StartSlots),
		rules:     options.Rules,
		onRequest: options.OnRequest,
		agent:     sync.OnceValues(func() (*consulapi.Agent, error) { return consulapi.NewWithLimit(options.Consul.Endpoint, connections) }),
		throttle:  newThrottle(),
		changed:   wait.NewSignal(),
	}
	c.rootsCheck = c.AddCheck(&Check{Name: "the watch of Consul's CA roots", Required: true})
	c.tokenCheck = &Check{
		Name: "the check of the plugin's token", Run: c.checkToken, interval: tokenInterval,
		// Without require_rule, tasks can still bring their own tokens.
		Required: options.RequireRule, OnlyImpairs: func(error) bool { return !options.RequireRule },
	}
	if c.Settings.HasToken() && (options.RequireRule || len(c.rules) > 0) {
		c.AddCheck(c.tokenCheck)
	}
	return c
}

// Name is what messages call an issuer that is built on this client.
func (*Client) Name() string { return "Consul" }

// Watch follows the roots and runs the health checks until ctx ends. It also
// reports roots that ConfirmRoots finds first.
func (c *Client) Watch(ctx context.Context, onRoots func(*identity.Roots), onHealth func(issuer.Health)) {
	var wg sync.WaitGroup
	defer wg.Wait()
	wg.Go(func() { c.watchRoots(ctx) })
	for _, check := range c.checks[1:] {
		wg.Go(func() { c.runCheck(ctx, check) })
	}

	var reportedRoots *identity.Roots
	var reportedHealth string
	for {
		select {
		case <-ctx.Done():
			return
		case <-c.changed:
		}
		roots := c.LatestRoots()
		if roots != reportedRoots {
			reportedRoots = roots
			onRoots(roots)
		}
		// A lasting fault is a new error value each time, so the text is compared.
		if health, known := c.health(roots); known && fmt.Sprint(health) != reportedHealth {
			reportedHealth = fmt.Sprint(health)
			onHealth(health)
		}
	}
}

// Ask makes one request of the agent, within RequestTimeout.
func (c *Client) Ask(ctx context.Context, operation string, send func(context.Context, *consulapi.Agent) error) error {
	return c.askWithin(ctx, operation, RequestTimeout, send)
}

func (c *Client) askWithin(ctx context.Context, operation string, timeout time.Duration, send func(context.Context, *consulapi.Agent) error) error {
	agent, err := c.agent()
	if err != nil {
		return issuer.NodeFault(issuer.Refuse(err))
	}
	limited, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	switch err = send(limited, agent); {
	case errors.Is(err, consulapi.ErrACLsOff):
		c.Count(ctx, operation, nil) // an answer, not a failure
		return err
	case err != nil:
		err = ExplainAgent(c.Settings, err)
	}
	c.Count(ctx, operation, err)
	return err
}

// Count passes a request's result to the metrics, unless it was cancelled.
func (c *Client) Count(ctx context.Context, operation string, err error) {
	if c.onRequest != nil && (err == nil || ctx.Err() == nil) {
		c.onRequest(operation, err)
	}
}

package consul

import (
	"context"
	"errors"
	"fmt"

	"github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consulapi"
)

// An agent checks no token when it answers from its cache of leaves, and from
// Consul 1.16 all tokens share that cache. So the plugin checks for itself.

// placeholderToken is no token's secret, since those are UUIDs. Servers refuse
// it exactly when they enforce ACLs.
const placeholderToken = "nomad-driver-leaf-acl-check"

var errAgentWithoutACLs = misconfigured(
	"the servers enforce ACLs but this Consul agent does not, so it cannot say which token may have a certificate",
	`set acl { enabled = true } on the agent, or use issuer = "servers"`)

// rightQuery is what makes two checks the same.
type rightQuery struct {
	service, token string
	urgent         bool
}

// checkRight returns nil only if the request's token has service:write, or ACLs
// are off. Callers share a check only if it was sent after they asked.
func (c *Client) checkRight(ctx context.Context, request Request) error {
	query := rightQuery{request.Spec.Service, request.Token, request.Urgent}
	_, err := c.checks.share(ctx, query, 0, func(ctx context.Context, sending func()) (struct{}, error) {
		return struct{}{}, c.signings.do(ctx, query.urgent, func(ctx context.Context) error {
			sending()
			err := c.authorize(ctx, query.token, query.service)
			switch {
			case tokenRefused(err):
				return c.confirmRefusal(ctx, query, err)
			case !errors.Is(err, consulapi.ErrACLsOff):
				return err
			case c.serversWithoutACLs.Load():
				return nil
			}
			return c.confirmACLsOff(ctx)
		})
	})
	return err
}

func (c *Client) authorize(ctx context.Context, token, service string) error {
	var allowed []bool
	err := c.ask(ctx, "acl", requestTimeout, func(ctx context.Context, agent *consulapi.Agent) (err error) {
		allowed, err = agent.MayWrite(ctx, token, service)
		return err
	})
	if err == nil && !allowed[0] {
		return permanent(errDenied)
	}
	return err
}

// confirmRefusal keeps an outage from failing a job for good. An agent that
// reaches no server denies without saying why, and some releases then take the
// token for unknown for 30 s.
func (c *Client) confirmRefusal(ctx context.Context, query rightQuery, refusal error) error {
	if err := c.findToken(ctx, query.token); err != nil {
		return err
	}
	if !UnknownToken(refusal) {
		// The servers may have come back only after the first answer.
		if err := c.authorize(ctx, query.token, query.service); !UnknownToken(err) {
			return err
		}
	}
	return errors.New("the servers know the token, but the agent's cache of tokens has not caught up yet")
}

func (c *Client) findToken(ctx context.Context, token string) error {
	return c.ask(ctx, "acl", requestTimeout, func(ctx context.Context, agent *consulapi.Agent) error {
		return agent.FindToken(ctx, token)
	})
}

// showToken sends a token to the servers, past an agent that has no ACLs of its
// own. It fails if they enforce ACLs and do not know the token.
func (c *Client) showToken(ctx context.Context, token string) error {
	return c.ask(ctx, "acl", requestTimeout, func(ctx context.Context, agent *consulapi.Agent) error {
		options := api.QueryOptions{Token: token, AllowStale: true}
		_, _, err := agent.Catalog().Service("consul", "", options.WithContext(ctx))
		return err
	})
}

// confirmACLsOff asks the servers what an agent without ACLs cannot tell.
func (c *Client) confirmACLsOff(ctx context.Context) error {
	err := c.showToken(ctx, placeholderToken)
	switch {
	case err == nil:
		c.serversWithoutACLs.Store(true)
		return nil
	case tokenRefused(err):
		c.serversWithoutACLs.Store(false)
		return errAgentWithoutACLs
	}
	return fmt.Errorf("ask whether the servers enforce ACLs: %w", err)
}

// checkACLs returns an error if the agent could check no task's token. It also
// keeps serversWithoutACLs fresh, which saves each start a request.
func (c *Client) checkACLs(ctx context.Context) error {
	return c.reads.do(ctx, false, func(ctx context.Context) error {
		if c.serversWithoutACLs.Load() {
			if err := c.confirmACLsOff(ctx); !errors.Is(err, errAgentWithoutACLs) {
				return nil // during an outage, the last answer stands
			}
		}
		switch err := c.authorize(ctx, consulapi.Anonymous, "consul"); {
		case errors.Is(err, consulapi.ErrACLsOff):
			return c.confirmACLsOff(ctx)
		case err == nil, tokenRefused(err):
			return nil
		default:
			return fmt.Errorf("check a token's rights with Consul at %s: %w", c.options.Settings.Address, err)
		}
	})
}

package consul

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consulapi"
)

// noteRefusal has the plugin's token checked at once if a request found fault
// with the node.
func (c *Client) noteRefusal(err error) {
	if NodeFault(err) {
		c.health.token.wake.Notify()
	}
}

// checkToken returns an error if the plugin's token could serve no job at all.
func (c *Client) checkToken(ctx context.Context) error {
	token, err := c.options.Settings.CurrentToken()
	if err != nil {
		return fmt.Errorf("get the plugin's Consul token: %w", err)
	}
	err = c.reads.do(ctx, false, func(ctx context.Context) error {
		switch err := c.findToken(ctx, token); {
		case errors.Is(err, consulapi.ErrACLsOff):
			return c.showToken(ctx, token)
		case err != nil:
			return err
		}
		return c.checkRuledServices(ctx, token)
	})
	switch {
	case UnknownToken(err):
		return unknownToken(true)
	case err == nil, NodeFault(err):
		return err
	}
	return c.health.token.unchanged()
}

// checkRuledServices fails if the token may have none of the services that the
// rules grant.
func (c *Client) checkRuledServices(ctx context.Context, token string) error {
	services := namedServices(c.options.Rules)
	if len(services) == 0 {
		return nil
	}
	var allowed []bool
	err := c.ask(ctx, "acl", requestTimeout, func(ctx context.Context, agent *consulapi.Agent) (err error) {
		allowed, err = agent.MayWrite(ctx, token, services...)
		return err
	})
	if err != nil || slices.Contains(allowed, true) {
		return err
	}
	return misconfigured("the plugin's Consul token lacks service:write on every service that the allow rules grant",
		fmt.Sprintf(`grant it service %q { policy = "write" }, and the same for any others`, services[0]))
}

// namedServices returns every service that the rules grant, or none if a
// pattern leaves that open.
func namedServices(rules []config.Rule) []string {
	var services []string
	for _, rule := range rules {
		for _, pattern := range rule.Services {
			service := strings.ReplaceAll(pattern, config.JobPlaceholder, rule.Job)
			if strings.Contains(service, "*") {
				return nil
			}
			services = append(services, service)
		}
	}
	slices.Sort(services)
	return slices.Compact(services)
}

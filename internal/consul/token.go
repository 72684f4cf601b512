package consul

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consulapi"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
)

// CheckCredential refuses a token that cannot be sent.
func CheckCredential(credential issuer.Credential) error {
	if credential.Token == "" {
		return issuer.Refuse(errors.New("no Consul token was chosen for the request"))
	}
	if err := consulapi.CheckToken(credential.Token); err != nil {
		return issuer.Refuse(err)
	}
	return nil
}

// MayWrite reports for each service whether the token has service:write on it.
func (c *Client) MayWrite(ctx context.Context, token string, services ...string) (allowed []bool, err error) {
	err = c.Ask(ctx, "acl", func(ctx context.Context, agent *consulapi.Agent) (err error) {
		allowed, err = agent.MayWrite(ctx, token, services...)
		return err
	})
	return allowed, err
}

// ConfirmDenial returns nil if the agent's denial of service:write can be believed.
func (c *Client) ConfirmDenial(ctx context.Context, token, service string) error {
	return c.Ask(ctx, "acl", func(ctx context.Context, agent *consulapi.Agent) error {
		return agent.ConfirmDenial(ctx, token, consulapi.MayWriteService(service))
	})
}

// FindToken returns nil if the servers know the token.
func (c *Client) FindToken(ctx context.Context, token string) error {
	return c.Ask(ctx, "acl", func(ctx context.Context, agent *consulapi.Agent) error {
		return agent.FindToken(ctx, token)
	})
}

// ProbeToken is consulapi.Agent.ProbeToken, as one of the client's requests.
func (c *Client) ProbeToken(ctx context.Context, token string) error {
	return c.Ask(ctx, "acl", func(ctx context.Context, agent *consulapi.Agent) error {
		return agent.ProbeToken(ctx, token)
	})
}

// RecheckTokenAfter checks the plugin's token at once if err is the node's fault.
func (c *Client) RecheckTokenAfter(err error) {
	if issuer.IsNodeFault(err) {
		c.tokenCheck.RunSoon()
	}
}

// checkToken returns an error if the plugin's token could serve no job at all.
func (c *Client) checkToken(ctx context.Context) error {
	token, err := c.Settings.CurrentToken()
	if err != nil {
		return fmt.Errorf("get the plugin's Consul token: %w", err)
	}
	err = c.Reads.Do(ctx, false, func(ctx context.Context) error {
		switch err := c.FindToken(ctx, token); {
		case errors.Is(err, consulapi.ErrACLsOff):
			return c.ProbeToken(ctx, token)
		case err != nil:
			return err
		}
		return c.checkRuledServices(ctx, token)
	})
	switch {
	case IsUnknownToken(err):
		return UnknownToken(true)
	case err == nil, issuer.IsNodeFault(err):
		return err
	}
	return c.tokenCheck.LastResult()
}

// checkRuledServices fails if the token may have none of the services that the
// rules grant. A pattern leaves that open.
func (c *Client) checkRuledServices(ctx context.Context, token string) error {
	services := config.GrantedServices(c.rules)
	isPattern := func(service string) bool { return strings.Contains(service, "*") }
	if len(services) == 0 || slices.ContainsFunc(services, isPattern) {
		return nil
	}
	allowed, err := c.MayWrite(ctx, token, services...)
	if err != nil || slices.Contains(allowed, true) {
		return err
	}
	if err := c.ConfirmDenial(ctx, token, services[0]); err != nil {
		return err
	}
	return Misconfigured("the plugin's Consul token lacks service:write on every service that the allow rules grant",
		fmt.Sprintf(`grant it service %q { policy = "write" }, and the same for any others`, services[0]))
}

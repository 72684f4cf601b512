package consulagent

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consulapi"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
)

// An agent checks no token when it answers from its cache of leaves, and from
// Consul 1.16 all tokens share that cache. So the plugin checks for itself.

var errAgentWithoutACLs = consul.Misconfigured(
	"the servers enforce ACLs but this Consul agent does not, so it cannot say which token may have a certificate",
	`set acl { enabled = true } on the agent, or use issuer = "servers"`)

// rightQuery is what makes two checks the same.
type rightQuery struct {
	service, token string
	urgent         bool
}

// checkRight returns nil only if the request's token has service:write, or ACLs
// are off. Callers share a check only if it was sent after they asked.
func (a *agent) checkRight(ctx context.Context, request issuer.Request) error {
	query := rightQuery{request.Spec.Service, request.Token, request.Urgent}
	_, err := a.rights.Share(ctx, query, 0, func(ctx context.Context, sending func()) (struct{}, error) {
		return struct{}{}, a.Signings.Do(ctx, query.urgent, func(ctx context.Context) error {
			sending()
			err := a.authorize(ctx, query.token, query.service)
			switch {
			case consul.IsTokenRefused(err):
				return a.confirmRefusal(ctx, query, err)
			case !errors.Is(err, consulapi.ErrACLsOff):
				return err
			case a.serversWithoutACLs.Load():
				return nil
			}
			return a.confirmACLsOff(ctx)
		})
	})
	return err
}

func (a *agent) authorize(ctx context.Context, token, service string) error {
	allowed, err := a.MayWrite(ctx, token, service)
	if err == nil && !allowed[0] {
		return consul.ErrDenied
	}
	return err
}

// confirmRefusal keeps an outage from failing a job permanently. An agent that
// reaches no server denies without saying why, and some releases then take the
// token for unknown for 30 s.
func (a *agent) confirmRefusal(ctx context.Context, query rightQuery, refusal error) error {
	if err := a.FindToken(ctx, query.token); err != nil {
		return err
	}
	if !consul.IsUnknownToken(refusal) {
		// The servers may have come back only after the first answer.
		if err := a.ConfirmDenial(ctx, query.token, query.service); !consul.IsUnknownToken(err) {
			return cmp.Or(err, refusal)
		}
	}
	return consulapi.ErrStaleDenial
}

// confirmACLsOff asks the servers what an agent without ACLs cannot tell.
func (a *agent) confirmACLsOff(ctx context.Context) error {
	err := a.ProbeToken(ctx, consulapi.PlaceholderToken)
	switch {
	case err == nil:
		a.serversWithoutACLs.Store(true)
		return nil
	case consul.IsTokenRefused(err):
		a.serversWithoutACLs.Store(false)
		return errAgentWithoutACLs
	}
	return fmt.Errorf("ask whether the servers enforce ACLs: %w", err)
}

// checkACLs returns an error if the agent could check no task's token. It also
// keeps serversWithoutACLs fresh, which saves each start a request.
func (a *agent) checkACLs(ctx context.Context) error {
	return a.Reads.Do(ctx, false, func(ctx context.Context) error {
		if a.serversWithoutACLs.Load() {
			if err := a.confirmACLsOff(ctx); !errors.Is(err, errAgentWithoutACLs) {
				return nil // during an outage, the last answer stands
			}
		}
		switch err := a.authorize(ctx, consulapi.Anonymous, "consul"); {
		case errors.Is(err, consulapi.ErrACLsOff):
			return a.confirmACLsOff(ctx)
		case err == nil, consul.IsTokenRefused(err):
			return nil
		default:
			return fmt.Errorf("check a token's rights with Consul at %s: %w", a.Settings.Address, err)
		}
	})
}

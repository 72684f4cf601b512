package consulapi

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/hashicorp/consul/api"
)

// maxQuestions is Consul's limit for one request to its authorizer.
const maxQuestions = 64

// ErrACLsOff means that ACLs are off in the agent's own configuration. Its
// servers may still enforce them.
var ErrACLsOff = errors.New("ACL support disabled")

// ErrStaleDenial means that the agent denies what its servers allow.
var ErrStaleDenial = errors.New("the servers know the token, but the agent's cache of tokens has not caught up yet")

// Question asks for one right, such as "write" on the "service" named by Segment.
type Question struct{ Resource, Segment, Access string }

// MayRead asks for the right to read a resource.
func MayRead(resource, name string) Question {
	return Question{Resource: resource, Segment: name, Access: "read"}
}

// MayWriteService asks for service:write.
func MayWriteService(name string) Question {
	return Question{Resource: "service", Segment: name, Access: "write"}
}

// MayWrite reports for each service whether the token has service:write on it.
func (a *Agent) MayWrite(ctx context.Context, token string, services ...string) ([]bool, error) {
	questions := make([]Question, len(services))
	for i, service := range services {
		questions[i] = MayWriteService(service)
	}
	return a.Allowed(ctx, token, questions...)
}

// Allowed answers each question for a token. An empty token means the endpoint's.
//
// It asks the endpoint behind Consul's own UI, since the only public way to learn of a
// right is to use it. A client agent answers from its cache of tokens and policies,
// which by default is up to 30 s old.
func (a *Agent) Allowed(ctx context.Context, token string, questions ...Question) ([]bool, error) {
	var allowed []bool
	for batch := range slices.Chunk(questions, maxQuestions) {
		var answers []struct {
			Segment string
			Allow   bool
		}
		if _, err := a.Read(ctx, Request{Path: "/v1/internal/acl/authorize", Token: token, Body: batch}, &answers); err != nil {
			return nil, markACLsOff(err)
		}
		for i, question := range batch {
			if i >= len(answers) || answers[i].Segment != question.Segment {
				return nil, fmt.Errorf("%w: it does not say what the token may do with %s %q", ErrBadReply, question.Resource, question.Segment)
			}
			allowed = append(allowed, answers[i].Allow)
		}
	}
	return allowed, nil
}

// ConfirmDenial returns nil if the agent's denial of a right to a service can be believed.
//
// An agent before Consul 1.11 that was asked about a token before it first reached a server
// denies that token everything, for up to 30 s after it has reached one. Whoever may write a
// service may also read it, and that is a right which the servers can be asked about.
func (a *Agent) ConfirmDenial(ctx context.Context, token string, denied Question) error {
	allowed, err := a.Allowed(ctx, token, denied, MayRead("service", denied.Segment))
	switch {
	case err != nil:
		return err
	case allowed[0]:
		return ErrStaleDenial
	case allowed[1]:
		return nil
	}
	entry := Request{Path: "/v1/config/service-defaults/" + denied.Segment, Query: url.Values{"stale": {""}}, Token: token}
	_, err = a.Read(ctx, entry, &struct{}{})
	status, _ := errors.AsType[api.StatusError](err)
	switch {
	case err == nil, strings.Contains(status.Body, "Config entry not found"):
		return ErrStaleDenial
	case status.Code == http.StatusForbidden, status.Code == http.StatusNotFound: // the latter from a proxy before the agent
		return nil
	}
	return err
}

// FindToken returns nil if Consul knows the token. An empty token means the
// endpoint's. A server answers, never the agent's cache, and needs no leader.
func (a *Agent) FindToken(ctx context.Context, token string) error {
	_, _, err := a.ACL().TokenReadSelf((&api.QueryOptions{Token: token, AllowStale: true}).WithContext(ctx))
	return markACLsOff(err)
}

// PlaceholderToken cannot be a real token's secret, since those are UUIDs. Servers refuse
// it exactly when they enforce ACLs.
const PlaceholderToken = "nomad-driver-leaf-acl-check"

// ProbeToken sends a token to the servers, past an agent that has no ACLs of its
// own. It fails if they enforce ACLs and do not know the token.
func (a *Agent) ProbeToken(ctx context.Context, token string) error {
	_, _, err := a.Catalog().Service("consul", "", (&api.QueryOptions{Token: token, AllowStale: true}).WithContext(ctx))
	return err
}

// markACLsOff needs both Consul's status and its text, since a proxy may also
// answer 401.
func markACLsOff(err error) error {
	status, ok := errors.AsType[api.StatusError](err)
	if ok && status.Code == http.StatusUnauthorized && strings.TrimSpace(status.Body) == ErrACLsOff.Error() {
		return ErrACLsOff
	}
	return err
}

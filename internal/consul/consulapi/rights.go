package consulapi

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/hashicorp/consul/api"
)

// maxQuestions is Consul's limit for one request to its authorizer.
const maxQuestions = 64

// ErrACLsOff means that ACLs are off in the agent's own configuration. Its
// servers may still enforce them.
var ErrACLsOff = errors.New("ACL support disabled")

type question struct{ Resource, Segment, Access string }

// MayWrite reports for each service whether the token has service:write on it.
// An empty token means the endpoint's.
//
// It asks the endpoint behind Consul's own UI, since the only public way to
// learn this is to have a certificate signed. A client agent answers from its
// cache of tokens and policies, which by default is up to 30 s old.
func (a *Agent) MayWrite(ctx context.Context, token string, services ...string) ([]bool, error) {
	var allowed []bool
	for batch := range slices.Chunk(services, maxQuestions) {
		questions := make([]question, len(batch))
		for i, service := range batch {
			questions[i] = question{Resource: "service", Segment: service, Access: "write"}
		}
		var answers []struct {
			Segment string
			Allow   bool
		}
		if err := a.post(ctx, "/v1/internal/acl/authorize", token, questions, &answers); err != nil {
			return nil, markACLsOff(err)
		}
		for i, service := range batch {
			if i >= len(answers) || answers[i].Segment != service {
				return nil, fmt.Errorf("%w: it does not say what the token may do with service %q", ErrBadReply, service)
			}
			allowed = append(allowed, answers[i].Allow)
		}
	}
	return allowed, nil
}

// FindToken returns nil if Consul knows the token. An empty token means the
// endpoint's. A server answers, never the agent's cache, and needs no leader.
func (a *Agent) FindToken(ctx context.Context, token string) error {
	_, _, err := a.ACL().TokenReadSelf((&api.QueryOptions{Token: token, AllowStale: true}).WithContext(ctx))
	return markACLsOff(err)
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

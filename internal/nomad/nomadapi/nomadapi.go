// Package nomadapi builds clients for a Nomad agent's HTTP API. They borrow
// nothing from the environment: no address, token, region, namespace or proxy.
package nomadapi

import (
	"errors"
	"net/http"
	"strings"

	"github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/endpoint"
)

const (
	tokenHeader = "X-Nomad-Token"
	maxReply    = 64 << 20
)

// New returns a client for the endpoint. It contacts nothing and reads no
// file: the token file and the TLS files are read for each request. A token in
// QueryOptions replaces the endpoint's. Callers set each request's deadline.
func New(agent endpoint.Endpoint) (*api.Client, error) {
	transport, base, err := agent.Transport("Nomad")
	if err != nil {
		return nil, err
	}
	// Calls are rare, and idle connections would count against the agent's limit
	// of 100 from one address.
	transport.DisableKeepAlives = true
	return api.NewClient(&api.Config{Address: base.String(), HttpClient: endpoint.NewClient(&authorizer{agent: agent, next: transport})})
}

// authorizer adds the endpoint's current token, and bounds the reply.
type authorizer struct {
	agent endpoint.Endpoint
	next  http.RoundTripper
}

func (a *authorizer) RoundTrip(request *http.Request) (*http.Response, error) {
	if request.Header.Get(tokenHeader) == "" && a.agent.HasToken() {
		token, err := a.agent.CurrentToken()
		if err != nil {
			return nil, err
		}
		request = request.Clone(request.Context())
		request.Header.Set(tokenHeader, token)
	}
	response, err := a.next.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	response.Body = http.MaxBytesReader(nil, response.Body, maxReply)
	return response, nil
}

// Denied reports whether Nomad's ACLs refused a request, or did not know its token.
func Denied(err error) bool {
	reply, ok := errors.AsType[api.UnexpectedResponseError](err)
	return ok && (reply.StatusCode() == http.StatusForbidden || reply.StatusCode() == http.StatusUnauthorized ||
		// Older agents answer 500 where the refusal came from a server.
		strings.Contains(reply.Body(), "Permission denied") || strings.Contains(reply.Body(), "ACL token"))
}

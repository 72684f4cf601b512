// Package nomadapi builds clients for a Nomad agent's HTTP API. They borrow
// nothing from the environment: no address, token, region, namespace or proxy.
package nomadapi

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
)

const (
	tokenHeader    = "X-Nomad-Token"
	connectTimeout = 5 * time.Second
	maxReply       = 64 << 20
)

// New returns a client for the endpoint. It contacts nothing and reads no
// file: the token file and the TLS files are read for each request. A token in
// QueryOptions replaces the endpoint's. Callers set each request's deadline.
func New(endpoint config.Endpoint) (*api.Client, error) {
	dialer := &net.Dialer{Timeout: connectTimeout}
	transport := &http.Transport{
		DialContext: dialer.DialContext,
		DialTLSContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			tlsConfig, err := endpoint.TLS.ClientConfig()
			if err != nil {
				return nil, err
			}
			return (&tls.Dialer{NetDialer: dialer, Config: tlsConfig}).DialContext(ctx, network, address)
		},
		// Calls are rare, and idle connections would count against the agent's
		// limit of 100 from one address.
		DisableKeepAlives: true,
	}

	address := endpoint.Address
	if path, ok := strings.CutPrefix(address, "unix://"); ok {
		address = "http://localhost"
		transport.DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) {
			return dialer.DialContext(ctx, "unix", path)
		}
	}
	if parsed, err := url.Parse(address); err != nil || parsed.Host == "" || (parsed.Scheme != "http" && parsed.Scheme != "https") {
		return nil, fmt.Errorf("the Nomad address %q is not an http, https or unix URL", endpoint.Address)
	}
	return api.NewClient(&api.Config{
		Address: address,
		HttpClient: &http.Client{
			Transport: &authorizer{endpoint: endpoint, next: transport},
			// A redirect would take the token along.
			CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		},
	})
}

// authorizer adds the endpoint's current token, and bounds the reply.
type authorizer struct {
	endpoint config.Endpoint
	next     http.RoundTripper
}

func (a *authorizer) RoundTrip(request *http.Request) (*http.Response, error) {
	if request.Header.Get(tokenHeader) == "" && a.endpoint.HasToken() {
		token, err := a.endpoint.CurrentToken()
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

// Package consulapi builds clients for a Consul agent's HTTP API. They send
// only the token they were given, to only the address they were given, and
// hand on only whole replies of bounded size.
package consulapi

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
)

const (
	// MaxConnections is the most that one client holds open. Consul allows 200
	// from one address, and Nomad's own count against that.
	MaxConnections = 9

	connectTimeout = 5 * time.Second
	// idleTimeout frees connections between bursts of work.
	idleTimeout = 30 * time.Second
)

// Agent is consul/api's client, with the calls that it lacks.
type Agent struct {
	*api.Client
	settings *api.Config
}

// NewAgent returns a client for the endpoint. It contacts nothing and reads no
// file: the token file is read for each request, and the TLS files for each
// connection. A token in QueryOptions replaces the endpoint's.
func NewAgent(endpoint config.Endpoint) (*Agent, error) {
	settings, err := settingsFor(endpoint)
	if err != nil {
		return nil, err
	}
	client, err := api.NewClient(settings)
	if err != nil {
		return nil, err
	}
	return &Agent{Client: client, settings: settings}, nil
}

// New is NewAgent for a caller that needs only consul/api's calls.
func New(endpoint config.Endpoint) (*api.Client, error) {
	agent, err := NewAgent(endpoint)
	if err != nil {
		return nil, err
	}
	return agent.Client, nil
}

func settingsFor(endpoint config.Endpoint) (*api.Config, error) {
	transport := &http.Transport{
		DialContext:            (&net.Dialer{Timeout: connectTimeout}).DialContext,
		MaxConnsPerHost:        MaxConnections,
		MaxIdleConnsPerHost:    MaxConnections,
		IdleConnTimeout:        idleTimeout,
		MaxResponseHeaderBytes: 64 << 10,
	}
	settings := &api.Config{
		// consul/api fills an empty token from the environment.
		Token: endpointToken,
		HttpClient: &http.Client{
			Transport: &guard{endpoint: endpoint, next: transport},
			// A redirect would take the token along.
			CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		},
	}
	if path, ok := strings.CutPrefix(endpoint.Address, "unix://"); ok {
		settings.Scheme, settings.Address = "http", "localhost"
		transport.DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) {
			return (&net.Dialer{Timeout: connectTimeout}).DialContext(ctx, "unix", path)
		}
		return settings, nil
	}

	address, err := url.Parse(endpoint.Address)
	if err != nil || address.Host == "" || (address.Scheme != "http" && address.Scheme != "https") {
		return nil, fmt.Errorf("the Consul address %q is not an http, https or unix URL", endpoint.Address)
	}
	settings.Scheme, settings.Address, settings.PathPrefix = address.Scheme, address.Host, strings.TrimRight(address.Path, "/")
	transport.DialTLSContext = func(ctx context.Context, network, address string) (net.Conn, error) {
		tlsConfig, err := endpoint.TLS.ClientConfig()
		if err != nil {
			return nil, err
		}
		return (&tls.Dialer{NetDialer: &net.Dialer{Timeout: connectTimeout}, Config: tlsConfig}).DialContext(ctx, network, address)
	}
	return settings, nil
}

// Package consulapi builds clients for a Consul agent's HTTP API. They send
// only the token they were given, to only the address they were given, and
// hand on only whole replies of bounded size.
package consulapi

import (
	"strings"
	"time"

	"github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/endpoint"
)

const (
	// MaxConnections is the most that one client holds open. Consul allows 200
	// from one address, and Nomad's own count against that.
	MaxConnections = 9

	// idleTimeout frees connections between bursts of work.
	idleTimeout = 30 * time.Second
)

// Agent is consul/api's client, with the calls that it lacks.
type Agent struct {
	*api.Client
	settings *api.Config
}

// New returns a client for the endpoint. It contacts nothing and reads no
// file: the token file is read for each request, and the TLS files for each
// connection. A token in QueryOptions replaces the endpoint's.
func New(agent endpoint.Endpoint) (*Agent, error) { return NewWithLimit(agent, MaxConnections) }

// NewWithLimit is New for a client with another number of connections.
func NewWithLimit(agent endpoint.Endpoint, connections int) (*Agent, error) {
	transport, base, err := agent.Transport("Consul")
	if err != nil {
		return nil, err
	}
	transport.MaxConnsPerHost, transport.MaxIdleConnsPerHost, transport.IdleConnTimeout = connections, connections, idleTimeout
	settings := &api.Config{
		Scheme: base.Scheme, Address: base.Host, PathPrefix: strings.TrimRight(base.Path, "/"),
		// consul/api fills an empty token from the environment.
		Token:      endpointToken,
		HttpClient: endpoint.NewClient(&guard{agent: agent, next: transport}),
	}
	client, err := api.NewClient(settings)
	if err != nil {
		return nil, err
	}
	return &Agent{Client: client, settings: settings}, nil
}

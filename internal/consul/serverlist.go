package consul

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consulapi"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/discover"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

var errNeedsServerTLS = misconfigured("the servers use TLS, and a token will not be sent to them in clear text",
	"add a server_tls block to the plugin's consul block")

// serverList is the last list of servers that worked.
type serverList struct {
	// stale asks Run for a refresh.
	stale wait.Signal

	mu         sync.Mutex
	datacenter string
	addresses  []string // the next to use is first
	// lost is set while none of them answers. They are still tried.
	lost bool
	// token is the task's token that last listed the servers, kept for
	// refreshes in the background where the plugin has none.
	token string
}

func (l *serverList) get() (datacenter string, addresses []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.datacenter, slices.Clone(l.addresses)
}

func notAmong(tried []discover.Server) func(string) bool {
	return func(address string) bool {
		return !slices.ContainsFunc(tried, func(s discover.Server) bool { return s.Address == address })
	}
}

func (l *serverList) hasBeyond(tried []discover.Server) bool {
	_, addresses := l.get()
	return slices.ContainsFunc(addresses, notAmong(tried))
}

// take returns a server that is not in tried, or "", and sends it to the back.
func (l *serverList) take(tried []discover.Server) string {
	l.mu.Lock()
	defer l.mu.Unlock()
	i := slices.IndexFunc(l.addresses, notAmong(tried))
	if i < 0 {
		return ""
	}
	address := l.addresses[i]
	l.addresses = append(slices.Delete(l.addresses, i, i+1), address)
	return address
}

// drop forgets a server that failed, unless it is the last, until a refresh
// finds it working.
func (l *serverList) drop(address string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.addresses) > 1 {
		l.addresses = slices.DeleteFunc(l.addresses, func(other string) bool { return other == address })
	}
	l.stale.Notify()
}

// Servers returns the addresses that signing requests go to, sorted, or none
// while no server answers.
func (c *Client) Servers() []string {
	c.servers.mu.Lock()
	defer c.servers.mu.Unlock()
	if c.servers.lost {
		return nil
	}
	return slices.Sorted(slices.Values(c.servers.addresses))
}

// Datacenter returns the agent's datacenter. If the servers have yet to be
// found and the plugin has no token, the given one finds them.
func (c *Client) Datacenter(ctx context.Context, token string) (string, error) {
	if datacenter, _ := c.servers.get(); datacenter != "" {
		return datacenter, nil
	}
	err := c.discover(ctx, token)
	if datacenter, _ := c.servers.get(); datacenter != "" {
		return datacenter, nil
	}
	return "", err
}

// ProbeServers lists the servers and tries each over the configured transport.
// The token is used if the plugin has none; it may be empty.
func (c *Client) ProbeServers(ctx context.Context, token string) ([]discover.Server, error) {
	members, err := c.listServers(ctx, token)
	if err != nil {
		return nil, err
	}
	return c.probe(ctx, members), nil
}

// finder returns a finder that can probe and explain, but not list.
func (c *Client) finder() discover.Consul { return discover.Consul{Settings: c.options.Settings} }

func (c *Client) listServers(ctx context.Context, token string) (members discover.Members, err error) {
	if c.options.Settings.HasToken() {
		token = ""
	}
	err = c.reads.do(ctx, true, func(ctx context.Context) error {
		return c.ask(ctx, "members", requestTimeout, func(ctx context.Context, agent *consulapi.Agent) error {
			members, err = discover.Consul{Agent: agent.Client, Settings: c.options.Settings}.List(ctx, token)
			return err
		})
	})
	if err != nil {
		switch pluginToken := c.options.Settings.HasToken(); {
		case UnknownToken(err) && (pluginToken || token != ""):
			err = unknownToken(pluginToken)
		case errors.Is(err, discover.ErrHiddenByACLs) && pluginToken:
			err = nodeError{fmt.Errorf("the plugin's token: %w", err)}
		default:
			err = nodeError{err} // another task's token may yet find them
		}
		return members, fmt.Errorf("list the servers through Consul at %s: %w", c.options.Settings.Address, err)
	}
	if members.UseTLS && c.options.Settings.ServerTLS == nil {
		return members, errNeedsServerTLS
	}
	return members, nil
}

func (c *Client) probe(ctx context.Context, members discover.Members) []discover.Server {
	return discover.Probe(ctx, members.Addresses, func(ctx context.Context, address string) error {
		return c.signings.do(ctx, true, func(ctx context.Context) error {
			return c.finder().Probe(ctx, members.Datacenter, address)
		})
	})
}

// discover refreshes the list. An empty or failed answer leaves it as it was.
func (c *Client) discover(ctx context.Context, token string) error {
	if c.options.Settings.HasToken() {
		token = ""
	}
	_, err := c.discoveries.share(ctx, token, hungAfter, func(ctx context.Context, sending func()) (struct{}, error) {
		sending()
		members, err := c.listServers(ctx, token)
		if err != nil {
			return struct{}{}, err
		}
		live, err := discover.Reachable(c.probe(ctx, members))
		if ctx.Err() != nil {
			return struct{}{}, context.Cause(ctx)
		}
		l := &c.servers
		l.mu.Lock()
		defer l.mu.Unlock()
		l.datacenter, l.token = members.Datacenter, token
		if err != nil {
			if len(l.addresses) == 0 && token != "" {
				l.stale.Notify() // Run could not see the servers without this token
			}
			return struct{}{}, fmt.Errorf("find Consul's servers: %w", err)
		}
		l.addresses, l.lost = live, false
		return struct{}{}, nil
	})
	return err
}

// checkServers refreshes the list, and returns an error only if a task could
// not expect to reach a server.
func (c *Client) checkServers(ctx context.Context) error {
	c.servers.mu.Lock()
	token := c.servers.token
	c.servers.mu.Unlock()

	err := c.discover(ctx, token)
	if err == nil || errors.Is(err, errNeedsServerTLS) {
		return err
	}
	datacenter, known := c.servers.get()
	_, lost := discover.Reachable(c.probe(ctx, discover.Members{Datacenter: datacenter, Addresses: known}))
	c.servers.mu.Lock()
	c.servers.lost = lost != nil
	c.servers.mu.Unlock()

	switch hidden := errors.Is(err, discover.ErrHiddenByACLs); {
	case !c.options.Settings.HasToken() && (hidden || UnknownToken(err)):
		return nil // the next task brings a token of its own
	case lost != nil:
		return err
	case hidden, UnknownToken(err):
		c.options.Logger.Warn("the plugin's token cannot list Consul's servers, so new ones will not be found", "error", err)
	}
	return nil
}

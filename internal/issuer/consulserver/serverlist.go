package consulserver

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consulapi"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/discover"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
)

var errNeedsServerTLS = consul.Misconfigured("the servers use TLS, and a token will not be sent to them in clear text",
	"add a server_tls block to the plugin's consul block")

// serverList is the last list of servers that worked.
type serverList struct {
	// check refreshes the list.
	check *consul.Check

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
	l.check.RunSoon()
}

// Servers returns the addresses that signing requests go to, sorted, or none
// while no server answers.
func (s *signer) Servers() []string {
	s.servers.mu.Lock()
	defer s.servers.mu.Unlock()
	if s.servers.lost {
		return nil
	}
	return slices.Sorted(slices.Values(s.servers.addresses))
}

// Datacenter returns the agent's datacenter. If the servers have yet to be
// found and the plugin has no token, the given one finds them.
func (s *signer) Datacenter(ctx context.Context, token string) (string, error) {
	if datacenter, _ := s.servers.get(); datacenter != "" {
		return datacenter, nil
	}
	err := s.discover(ctx, token)
	if datacenter, _ := s.servers.get(); datacenter != "" {
		return datacenter, nil
	}
	return "", err
}

// ProbeServers lists the servers and tries each over the configured transport.
func (s *signer) ProbeServers(ctx context.Context) ([]discover.Server, error) {
	members, err := s.listServers(ctx, "")
	if err != nil {
		return nil, err
	}
	return s.probe(ctx, members), nil
}

// finder returns a finder that can probe and explain, but not list.
func (s *signer) finder() discover.Consul { return discover.Consul{Settings: s.Settings} }

func (s *signer) listServers(ctx context.Context, token string) (members discover.Members, err error) {
	if s.Settings.HasToken() {
		token = ""
	}
	err = s.Reads.Do(ctx, true, func(ctx context.Context) error {
		return s.Ask(ctx, "members", func(ctx context.Context, agent *consulapi.Agent) error {
			members, err = discover.Consul{Agent: agent.Client, Settings: s.Settings}.List(ctx, token)
			return err
		})
	})
	if err != nil {
		switch pluginToken := s.Settings.HasToken(); {
		case consul.IsUnknownToken(err) && (pluginToken || token != ""):
			err = consul.UnknownToken(pluginToken)
		case errors.Is(err, discover.ErrHiddenByACLs) && pluginToken:
			err = issuer.NodeFault(fmt.Errorf("the plugin's token: %w", err))
		default:
			err = issuer.NodeFault(err) // another task's token may yet find them
		}
		return members, fmt.Errorf("list the servers through Consul at %s: %w", s.Settings.Address, err)
	}
	if members.UseTLS && s.Settings.ServerTLS == nil {
		return members, errNeedsServerTLS
	}
	return members, nil
}

func (s *signer) probe(ctx context.Context, members discover.Members) []discover.Server {
	return discover.Probe(ctx, members.Addresses, func(ctx context.Context, address string) error {
		return s.Signings.Do(ctx, true, func(ctx context.Context) error {
			return s.finder().Probe(ctx, members.Datacenter, address)
		})
	})
}

// discover refreshes the list. An empty or failed answer leaves it as it was.
func (s *signer) discover(ctx context.Context, token string) error {
	if s.Settings.HasToken() {
		token = ""
	}
	_, err := s.discoveries.Share(ctx, token, consul.HungAfter, func(ctx context.Context, sending func()) (struct{}, error) {
		sending()
		members, err := s.listServers(ctx, token)
		if err != nil {
			return struct{}{}, err
		}
		live, err := discover.Reachable(s.probe(ctx, members))
		if ctx.Err() != nil {
			return struct{}{}, context.Cause(ctx)
		}
		l := &s.servers
		l.mu.Lock()
		defer l.mu.Unlock()
		l.datacenter, l.token = members.Datacenter, token
		if err != nil {
			if len(l.addresses) == 0 && token != "" {
				l.check.RunSoon() // the check could not see the servers without this token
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
func (s *signer) checkServers(ctx context.Context) error {
	s.servers.mu.Lock()
	token := s.servers.token
	s.servers.mu.Unlock()

	err := s.discover(ctx, token)
	if err == nil || errors.Is(err, errNeedsServerTLS) {
		return err
	}
	datacenter, known := s.servers.get()
	_, lost := discover.Reachable(s.probe(ctx, discover.Members{Datacenter: datacenter, Addresses: known}))
	s.servers.mu.Lock()
	s.servers.lost = lost != nil
	s.servers.mu.Unlock()

	switch hidden := errors.Is(err, discover.ErrHiddenByACLs); {
	case !s.Settings.HasToken() && (hidden || consul.IsUnknownToken(err)):
		return nil // the next task brings a token of its own
	case lost != nil:
		return err
	case hidden, consul.IsUnknownToken(err):
		s.Logger.Warn("the plugin's token cannot list Consul's servers, so new ones will not be found", "error", err)
	}
	return nil
}

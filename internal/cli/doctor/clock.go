package doctor

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/endpoint"
)

const (
	// Consul dates a certificate one minute back, so a node further behind than
	// that finds each new one not yet valid.
	skewLimit   = time.Minute
	skewWarning = 10 * time.Second

	maxClocks = 3

	syncClock = "synchronise the clocks with NTP, on this node and on the servers"
)

// checkClock compares this clock with others that can be read without a token.
// Consul's servers tell theirs only by signing, which would be a change.
func (c *checker) checkClock(ctx context.Context) Result {
	if roots, err := c.roots(); err == nil {
		if early := roots.Active().NotBefore.Sub(c.host.Now()); early > skewWarning {
			return fail("by this node's clock, Consul's active root is not valid for another %s", early.Round(time.Second)).fix(syncClock)
		}
	}
	var worst time.Duration
	var worstPeer string
	for _, peer := range c.clockPeers(ctx) {
		skew, err := c.skewFrom(ctx, peer)
		// A peer on this host counts only when it disagrees.
		if err == nil && skew.Abs() >= worst.Abs() && (!isLoopback(peer.Address) || skew.Abs() > skewWarning) {
			worst, worstPeer = skew, peer.Address
		}
	}
	direction := "ahead of"
	if worst < 0 {
		direction = "behind"
	}
	switch {
	case worst.Abs() >= skewLimit:
		return fail("this node is %s %s %s", worst.Abs(), direction, worstPeer).fix(syncClock)
	case worst.Abs() > skewWarning:
		return warn("this node is %s %s %s", worst.Abs(), direction, worstPeer).fix(syncClock)
	case worstPeer != "":
		return ok("within %s of %s", worst.Abs()+time.Second, worstPeer)
	case c.host.ClockSynchronised:
		return ok("the kernel reports it synchronised; no other host's could be read")
	}
	return warn("the kernel does not report it synchronised, and no other host's could be read").fix(syncClock)
}

// clockPeers returns Consul's agent and some of Nomad's servers.
func (c *checker) clockPeers(ctx context.Context) []endpoint.Endpoint {
	client := c.consulAPI()
	if client == nil {
		return nil
	}
	peers := []endpoint.Endpoint{c.plugin.Consul.Endpoint}
	options := (&api.QueryOptions{AllowStale: true}).WithContext(ctx)
	entries, _, _ := client.Catalog().Service(c.plugin.Nomad.ServerServiceName, "http", options) // the agent alone will do
	scheme, _, _ := strings.Cut(c.plugin.Nomad.Address, "://")
	tls := c.plugin.Nomad.TLS
	tls.ServerName = "server." + c.agent.Region + ".nomad"
	for _, entry := range entries {
		if strings.HasPrefix(entry.ServiceID, "_nomad-server-") && len(peers) < maxClocks {
			address := net.JoinHostPort(cmp.Or(entry.ServiceAddress, entry.Address), strconv.Itoa(entry.ServicePort))
			peers = append(peers, endpoint.Endpoint{Address: scheme + "://" + address, TLS: tls})
		}
	}
	return peers
}

// skewFrom returns how far this clock is ahead of a peer's, at least.
func (c *checker) skewFrom(ctx context.Context, peer endpoint.Endpoint) (time.Duration, error) {
	before := c.host.Now()
	page, err := get(ctx, peer.Address+"/v1/status/leader", peer.TLS)
	if err != nil {
		return 0, err
	}
	if page.date.IsZero() {
		return 0, errors.New("the reply has no date")
	}
	if behind := c.host.Now().Sub(page.date); behind < 0 {
		return behind.Truncate(time.Second), nil
	}
	return max(before.Sub(page.date), 0).Truncate(time.Second), nil
}

func isLoopback(address string) bool {
	parsed, err := url.Parse(address)
	return err == nil && (parsed.Hostname() == "localhost" || net.ParseIP(parsed.Hostname()).IsLoopback())
}

// Package probe finds out why a call in the mesh fails. It looks a service up as a proxy
// would, handshakes with each instance, and names the first thing that goes wrong.
package probe

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/handshake"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/watch"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/neterr"
)

const (
	// lookupTimeout is for the instances, and again for the intentions.
	lookupTimeout = 10 * time.Second
	// linger is how long a server has to turn the caller away.
	linger = time.Second
	// Timeout is the longest that Run takes.
	Timeout = 2*lookupTimeout + handshake.Timeout + linger
	// maxInstances are all called at once.
	maxInstances = 128
)

// Directory is what a probe needs of Consul. A *watch.Lookup is one.
type Directory interface {
	Route(context.Context, mesh.Destination) (mesh.Route, error)
	Registered(context.Context, identity.ID) (watch.Registered, error)
	Intentions(ctx context.Context, service string) (*mesh.Intentions, mesh.Protocol, error)
}

// Caller is whom a probe stands in for.
type Caller struct {
	// Bundle is nil for a caller with no certificate.
	Bundle *identity.Bundle
	// Roots is nil if they are not known, and no chain is verified then.
	Roots *identity.Roots
	NetNS string
	// Upstreams are those of the caller's proxy, if it has one.
	Upstreams []mesh.Upstream
	// Domain is that of Consul's DNS.
	Domain    string
	Directory Directory
}

// call is one handshake to make, and its result.
type call struct {
	Result

	serverName string
	want       expectation
	seen       handshake.Result
}

type prober struct {
	Caller

	target Target
	calls  []*call
	notes  []string
}

// Run fails only if it cannot tell where to call.
func Run(ctx context.Context, caller Caller, target Target) (Report, error) {
	p := &prober{Caller: caller, target: target}
	find := p.findInstances
	if target.Host != "" {
		find = p.findHost
	}
	limited, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	if err := find(limited); err != nil {
		return Report{}, err
	}
	if len(p.calls) > maxInstances {
		p.notef("Only %d of the %d instances were called", maxInstances, len(p.calls))
		p.calls = p.calls[:maxInstances]
	}

	var wg sync.WaitGroup
	for _, c := range p.calls {
		if c.Cause == "" {
			wg.Go(func() { p.make(ctx, c) })
		}
	}
	wg.Wait()

	var report Report
	if p.Bundle != nil {
		report.As = p.Bundle.ID().String()
		p.applyIntentions(ctx)
	}
	for _, c := range p.calls {
		if report.Results = append(report.Results, c.Result); c.Cause == OK && p.Bundle == nil && c.seen.AskedForCertificate {
			p.notef("The server asked for a certificate, and may refuse requests without one; pass -as")
		}
	}
	report.Notes = p.notes
	return report, ctx.Err()
}

func (p *prober) notef(format string, args ...any) {
	if note := fmt.Sprintf(format, args...); !slices.Contains(p.notes, note) {
		p.notes = append(p.notes, note)
	}
}

func (p *prober) make(ctx context.Context, c *call) {
	request := handshake.Request{NetNS: p.NetNS, Address: c.Address, ServerName: c.serverName, Linger: linger}
	if p.Bundle != nil {
		request.Certificate = p.Bundle.TLS()
	}
	c.want.roots, c.seen = p.Roots, handshake.Do(ctx, request)
	if c.set(judge(c.seen, c.want, p.Bundle, time.Now())); len(c.seen.Chain) > 0 {
		c.Served = describe(c.seen.Chain[0])
	}
}

// findHost checks a name as an ordinary client does, unless there is an identity to expect.
func (p *prober) findHost(ctx context.Context) error {
	c, host := &call{want: expectation{service: p.target.Expect}}, p.target.Host
	p.calls = append(p.calls, c)
	if p.target.Expect != "" {
		c.serverName = p.dnsName(p.target.Expect)
	}
	ip, err := netip.ParseAddr(host)
	if err != nil {
		ips, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
		if err != nil {
			c.set(because(Unreachable, "%v", neterr.Plain(err)).withFix("correct the name, or write the address and pass -service"))
			return nil
		}
		// Most servers listen on IPv4, if only on one.
		if ip, c.serverName = ips[max(slices.IndexFunc(ips, func(ip netip.Addr) bool { return ip.Unmap().Is4() }), 0)], host; p.target.Expect == "" {
			c.want.name = host
		}
	}
	c.Address = netip.AddrPortFrom(ip.Unmap(), p.target.Port)
	return nil
}

func (p *prober) dnsName(service string) string {
	return service + ".service." + cmp.Or(p.Domain, "consul")
}

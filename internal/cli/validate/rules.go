package validate

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/address"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/watch"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/policy"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/sandbox"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/volume"
)

// rules returns the node's, or else those of a node that allows the task all that any can.
func (c *checker) rules() Node {
	if c.node != nil {
		return *c.node
	}
	everyAddress := []netip.Prefix{netip.PrefixFrom(netip.IPv4Unspecified(), 0), netip.PrefixFrom(netip.IPv6Unspecified(), 0)}
	return Node{
		config.Plugin{
			AllowCommands: true, AllowLowPorts: true, UnveilByTask: true, Proxy: config.ProxyAllowed, Consul: config.Consul{Domain: "consul"},
			Rules: []config.Rule{{Namespace: "*", Job: "*", DNSNames: c.settings.DNSNames, IPRanges: everyAddress}},
		},
		issuer.Capabilities{Names: true},
	}
}

// checkCertificate leaves out what a rule may turn out to grant.
func (c *checker) checkCertificate() error {
	node, asked := c.rules(), c.settings
	unknownService := isPlaceholder(asked.Service)
	node.RequireRule = node.RequireRule && !unknownService
	asked.Unveil = slices.DeleteFunc(slices.Clone(asked.Unveil), func(u sandbox.Unveil) bool { return isPlaceholder(u.Path) })
	if node.Names {
		asked.DNSNames = slices.DeleteFunc(slices.Clone(asked.DNSNames), func(name string) bool { return unknownService || isPlaceholder(name) })
		asked.IPAddresses = slices.DeleteFunc(slices.Clone(asked.IPAddresses), func(ip netip.Addr) bool { return ip.String() == hostIP })
	}
	lucky := c.id
	lucky.Addresses = asked.IPAddresses
	if _, err := policy.Authorize(node.Plugin, node.Capabilities, lucky, asked); err == nil {
		return nil
	}
	_, err := policy.Authorize(node.Plugin, node.Capabilities, c.id, asked)
	return err
}

func (c *checker) checkUser() error {
	if c.node == nil || c.task.User == "" || strings.Contains(c.task.User, "${") {
		return nil
	}
	return policy.CheckUser(c.node.Plugin, c.id, c.task.User)
}

// checkReloadAddresses only warns, since an address may turn out to be the allocation's.
func (c *checker) checkReloadAddresses() {
	if err := policy.CheckReloadAddresses(c.id, c.settings); err != nil {
		c.report(true, err.Error())
	}
}

func (c *checker) checkMounts() error {
	var mounts []volume.Mount
	for i, mount := range withoutNil(c.task.VolumeMounts) {
		mounts = append(mounts, volume.Mount{Destination: c.knownOr(valueOr(mount.Destination, ""), fmt.Sprintf("/%d-%s", i, marker))})
	}
	var devices []string
	for _, device := range withoutNil(valueOr(c.task.Resources, api.Resources{}).Devices) {
		devices = append(devices, device.Name)
	}
	err := policy.CheckMounts(c.settings, mounts, devices)
	mounts, _ = volume.Check(mounts) // for its clean paths; CheckMounts has its error
	for _, mount := range mounts {
		err = cmp.Or(err, sandbox.CheckDestination(mount, taskDir))
	}
	return err
}

func (c *checker) network() api.NetworkResource {
	return valueOr(cmp.Or(c.group.Networks...), api.NetworkResource{})
}

func (c *checker) checkDNS() error {
	dns := c.network().DNS
	if dns == nil || !c.settings.HasProcess() {
		return nil
	}
	servers := slices.DeleteFunc(slices.Clone(dns.Servers), func(server string) bool { return strings.Contains(server, "${") })
	return sandbox.DNS{Servers: servers, Searches: dns.Searches, Options: dns.Options}.Check()
}

func (c *checker) checkProxy() error {
	if c.settings.Proxy == nil {
		return nil
	}
	node, mode := c.rules().Plugin, c.network().Mode
	site := policy.ProxySite{Allocation: address.Allocation{Dir: "/alloc-" + marker, Task: c.task.Name, MountDir: taskDir}, HostNetwork: mode == "" || mode == "host"}
	if err := policy.CheckProxy(node, site); err != nil {
		return err
	}
	check := func(l mesh.Listeners) (mesh.Listeners, error) {
		return policy.Listeners(node, c.id, site, withoutAccounts(l))
	}
	var err error
	if !c.settings.Proxy.IsEmpty() {
		_, err = check(*c.settings.Proxy)
	} else if services, known := c.registrations(&c.group); known && !isPlaceholder(c.settings.Service) {
		err = watch.Task{Service: c.settings.Service, Check: check}.CheckRegistrations(services)
	}
	if err != nil {
		return fmt.Errorf("proxy: %w", err)
	}
	return nil
}

// withoutAccounts drops the users that would be looked up on this host, and not the node.
func withoutAccounts(l mesh.Listeners) mesh.Listeners {
	l.Upstreams = slices.Clone(l.Upstreams)
	for i, u := range l.Upstreams {
		l.Upstreams[i].Users = slices.DeleteFunc(slices.Clone(u.Users), func(name string) bool {
			return strings.Trim(strings.TrimPrefix(name, "nomad-"), "0123456789") != ""
		})
	}
	return l
}

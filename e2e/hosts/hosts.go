// Package hosts makes hosts on two networks out of network namespaces. The
// switches are in a namespace too, so this machine's own network is untouched,
// and everything goes when the test and its processes have ended. It needs root.
package hosts

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/netns"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// PrivateRange is the network that only servers are on.
const PrivateRange = "10.10.0.0/24"

// Network is a public and a private switch. No host has a default route, since
// Linux would then answer for a private address on the public link.
type Network struct {
	switches string
	hosts    int
}

// Host is one machine. Its IP is its IPv4 address on the public network.
type Host struct {
	cluster.Host
	IPv6 string
	// PrivateIP is set for a host on both networks.
	PrivateIP string

	network *Network
	// ports holds the switch behind each of the host's ports.
	ports map[string]string
}

// New returns a network with no hosts.
func New(t cluster.TB) *Network {
	t.Helper()
	n := &Network{switches: newNamespace(t)}
	ip(t, n.switches, "link add public up type bridge", "link add private up type bridge")
	return n
}

// AddClient adds a host on the public network alone.
func (n *Network) AddClient(t cluster.TB) *Host {
	t.Helper()
	n.hosts++
	h := &Host{network: n, ports: map[string]string{}, IPv6: fmt.Sprintf("fd20::%d", n.hosts)}
	h.NetNS, h.IP = newNamespace(t), fmt.Sprintf("10.20.0.%d", n.hosts)
	h.plugIn(t, "public", h.IP)
	ip(t, h.NetNS, "link set lo up", "address add "+h.IPv6+"/64 dev public nodad")
	return h
}

// AddServer adds a host on both networks.
func (n *Network) AddServer(t cluster.TB) *Host {
	t.Helper()
	h := n.AddClient(t)
	h.PrivateIP = fmt.Sprintf("10.10.0.%d", n.hosts)
	h.plugIn(t, "private", h.PrivateIP)
	return h
}

func (h *Host) plugIn(t cluster.TB, network, address string) {
	t.Helper()
	port := fmt.Sprint(network, h.network.hosts)
	h.ports[port] = network
	ip(t, h.NetNS, fmt.Sprintf("link add %s up type veth peer name %s netns %s", network, port, h.network.switches),
		"address add "+address+"/24 dev "+network)
	ip(t, h.network.switches, "link set "+port+" up master "+network)
}

// Listen returns a listener on a free port of the host's loopback, which ends with t.
func (h *Host) Listen(t cluster.TB) (listener net.Listener) {
	t.Helper()
	testkit.Must(t, elsewhere(func() (err error) {
		if err = netns.Join(h.NetNS); err == nil {
			listener, err = net.Listen("tcp", "127.0.0.1:0")
		}
		return err
	}))
	t.Cleanup(func() { _ = listener.Close() }) // its user may have done so
	return listener
}

// Silence unplugs the host at the switches, so that nobody is told.
func (h *Host) Silence(t cluster.TB) {
	t.Helper()
	for port := range h.ports {
		ip(t, h.network.switches, "link set "+port+" nomaster")
	}
}

// Reconnect undoes Silence.
func (h *Host) Reconnect(t cluster.TB) {
	t.Helper()
	for port, network := range h.ports {
		ip(t, h.network.switches, "link set "+port+" master "+network)
	}
}

func ip(t cluster.TB, namespace string, commands ...string) {
	t.Helper()
	cmd := exec.Command("nsenter", "--net="+namespace, "ip", "-batch", "-")
	cmd.Stdin = strings.NewReader(strings.Join(commands, "\n") + "\n")
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("ip %q: %v\n%s", commands, err, out)
	}
}

const threadNamespace = "/proc/thread-self/ns/net"

// newNamespace returns the path of a descriptor that holds a new namespace.
func newNamespace(t cluster.TB) string {
	t.Helper()
	var namespace *os.File
	err := elsewhere(func() (err error) {
		if err = unix.Unshare(unix.CLONE_NEWNET); err == nil {
			namespace, err = os.Open(threadNamespace)
		}
		return err
	})
	if err != nil {
		t.Fatalf("make a network namespace: %v", err)
	}
	t.Cleanup(func() { namespace.Close() })
	return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), namespace.Fd())
}

// elsewhere runs work, which may move its thread to another namespace, and then
// moves the thread back.
func elsewhere(work func() error) error {
	runtime.LockOSThread()
	home, err := os.Open(threadNamespace)
	if err != nil {
		return err
	}
	defer home.Close()
	err = work()
	if stuck := unix.Setns(int(home.Fd()), unix.CLONE_NEWNET); stuck != nil {
		return errors.Join(err, stuck) // still locked, so no other goroutine gets this thread
	}
	runtime.UnlockOSThread()
	return err
}

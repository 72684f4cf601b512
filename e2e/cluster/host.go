package cluster

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"strconv"
	"sync/atomic"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/netns"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

const loopback = "127.0.0.1"

// Host is where an agent runs. The zero value is this machine's loopback.
type Host struct {
	NetNS string // a network namespace's path, such as /proc/PID/ns/net; its loopback must be up
	IP    string // the address that the agent advertises
}

func (h Host) ip() string { return cmp.Or(h.IP, loopback) }

// wrap makes a command line run on h. "ip netns exec" would hide the cgroups.
func (h Host) wrap(args []string) []string {
	if h.NetNS == "" {
		return args
	}
	return append([]string{"nsenter", "--net=" + h.NetNS, "--"}, args...)
}

// Dial connects from h to an IP address and port.
func (h Host) Dial(ctx context.Context, network, address string) (net.Conn, error) {
	return netns.Dial(ctx, h.NetNS, network, address)
}

func (h Host) httpClient() *http.Client {
	return &http.Client{Transport: &http.Transport{
		DialContext:           h.Dial,
		MaxIdleConnsPerHost:   8,
		ResponseHeaderTimeout: Scale(2 * defaultTimeout),
	}}
}

// Below Nomad's dynamic ports and the kernel's ephemeral ones, so that nothing
// takes a port while its agent starts or restarts.
const firstPort, portCount = 10000, 10000

var (
	portOffset = rand.Int32N(portCount)
	portsTaken atomic.Int32
)

// FreePort returns a port that is free for TCP and UDP, and never the same twice.
func FreePort(t TB) int {
	t.Helper()
	for range portCount {
		port := firstPort + int(portOffset+portsTaken.Add(1))%portCount
		tcp, err := net.Listen("tcp", hostPort(loopback, port))
		if err != nil {
			continue
		}
		udp, err := net.ListenPacket("udp", hostPort(loopback, port))
		_ = tcp.Close()
		if err == nil {
			_ = udp.Close()
			return port
		}
	}
	testkit.Must(t, fmt.Errorf("no free port from %d to %d", firstPort, firstPort+portCount))
	return 0
}

func hostPort(host string, port int) string { return net.JoinHostPort(host, strconv.Itoa(port)) }

package hosts

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
)

// Dial is one attempt to connect to the private network.
type Dial struct {
	Address string
	// PID is the caller's, or 0 if it hung up before it could be named.
	PID int
}

// RecordPrivateDials makes a client host take its own connections to these
// ports of any private address, note who made them, and hang up. The returned
// function lists them so far.
func (h *Host) RecordPrivateDials(t cluster.TB, ports ...string) func() []Dial {
	t.Helper()
	ip(t, h.NetNS, "route add local "+PrivateRange+" dev lo")
	var (
		wg    sync.WaitGroup
		mu    sync.Mutex
		dials []Dial
	)
	t.Cleanup(wg.Wait)
	for _, port := range ports {
		listener := h.listen(t, "0.0.0.0:"+port)
		t.Cleanup(func() { listener.Close() })
		wg.Go(func() {
			for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
				dial := Dial{Address: conn.LocalAddr().String(), PID: h.owner(conn.RemoteAddr())}
				mu.Lock()
				dials = append(dials, dial)
				mu.Unlock()
				conn.Close()
			}
		})
	}
	return func() []Dial {
		mu.Lock()
		defer mu.Unlock()
		return slices.Clone(dials)
	}
}

func (h *Host) listen(t cluster.TB, address string) (listener net.Listener) {
	t.Helper()
	err := elsewhere(func() error {
		namespace, err := os.Open(h.NetNS)
		if err != nil {
			return err
		}
		defer namespace.Close()
		if err = unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET); err == nil {
			listener, err = net.Listen("tcp4", address)
		}
		return err
	})
	if err != nil {
		t.Fatalf("listen on %s: %v", address, err)
	}
	return listener
}

// owner returns the process whose socket is bound to address, or 0.
func (h *Host) owner(address net.Addr) int {
	out, _ := exec.Command("nsenter", "--net="+h.NetNS, "ss", "-Htnp", fmt.Sprint("src ", address)).Output()
	_, rest, _ := strings.Cut(string(out), "pid=")
	digits, _, _ := strings.Cut(rest, ",")
	pid, _ := strconv.Atoi(digits)
	return pid
}

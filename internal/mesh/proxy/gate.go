package proxy

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// slowHandshake is the age from which a handshake gives way to one that is waiting.
const slowHandshake = time.Second

var (
	errNotTLS        = errors.New("it does not speak TLS")
	errNoHandshake   = errors.New("the proxy is too busy for another handshake")
	errSlowHandshake = errors.New("its handshake took too long")
)

// gate bounds what callers cost before they have proved who they are. A caller waits,
// at the price of a goroutine, until its first message has arrived whole, and only then
// gets one of a few places for a handshake. At both steps the oldest gives way, so that
// a flood cannot lock good callers out.
type gate struct {
	limits limits

	mu sync.Mutex
	// Both have the oldest first.
	waiting, handshaking []*pending
	// byHost counts the waiting.
	byHost map[netip.Addr]int
}

// pending is a caller that has not finished its handshake.
type pending struct {
	*socket

	host netip.Addr
	// done is closed when it stops waiting.
	done chan struct{}

	// These are guarded by the gate's mu. since is when it got its place.
	spoke bool
	since time.Time
}

func newGate(limits limits) *gate { return &gate{limits: limits, byHost: map[netip.Addr]int{}} }

// enter makes room at the cost of the host that has the most waiting, and reports
// whether that was needed. The caller must call leave.
func (g *gate) enter(k *socket) (p *pending, displaced bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if displaced = len(g.waiting) >= g.limits.waiting; displaced {
		oldest := slices.MaxFunc(g.waiting, func(a, b *pending) int { return g.byHost[a.host] - g.byHost[b.host] })
		oldest.abort()
		g.dequeue(oldest)
	}
	p = &pending{socket: k, done: make(chan struct{})}
	if from, ok := k.RemoteAddr().(*net.TCPAddr); ok {
		p.host = from.AddrPort().Addr()
	}
	g.waiting = append(g.waiting, p)
	g.byHost[p.host]++
	return p, displaced
}

func (g *gate) dequeue(p *pending) {
	if wait.Closed(p.done) {
		return
	}
	close(p.done)
	g.waiting = without(g.waiting, p)
	if g.byHost[p.host]--; g.byHost[p.host] == 0 {
		delete(g.byHost, p.host)
	}
}

// await returns when p may start its handshake, or io.EOF if it has sent nothing, as a
// TCP check does.
func (g *gate) await(p *pending, deadline time.Time) error {
	if err := p.awaitFirstRecord(); err != nil {
		return err
	}
	for time.Now().Before(deadline) {
		g.mu.Lock()
		p.spoke = true
		g.fillPlaces()
		placed := !p.since.IsZero()
		g.mu.Unlock()
		if placed {
			return nil
		} else if wait.Closed(p.done) {
			break
		}
		select {
		case <-p.done:
		case <-time.After(slowHandshake / 4):
		}
	}
	return errNoHandshake
}

func (g *gate) fillPlaces() {
	for {
		full := len(g.handshaking) >= g.limits.handshakes
		if full && time.Since(g.handshaking[0].since) < slowHandshake {
			return
		}
		next := slices.IndexFunc(g.waiting, func(p *pending) bool { return p.spoke })
		if next < 0 {
			return
		}
		if full {
			g.handshaking[0].abort()
			g.handshaking = slices.Delete(g.handshaking, 0, 1)
		}
		p := g.waiting[next]
		p.since, g.handshaking = time.Now(), append(g.handshaking, p)
		g.dequeue(p)
	}
}

func (g *gate) leave(p *pending) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.dequeue(p)
	g.handshaking = without(g.handshaking, p)
	g.fillPlaces()
}

// closeSilent keeps callers that say nothing from holding up a stop.
func (g *gate) closeSilent() {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, p := range g.waiting {
		if !p.spoke {
			p.abort()
		}
	}
}

func without[T comparable](list []T, item T) []T {
	return slices.DeleteFunc(list, func(other T) bool { return other == item })
}

// awaitFirstRecord leaves what has arrived with the kernel.
func (p *pending) awaitFirstRecord() error {
	const handshakeRecord, maxRecord = 22, 16 << 10
	raw, err := p.SyscallConn()
	if err != nil {
		return io.EOF
	}
	result := io.EOF
	// Whatever ends the wait, result says how far the caller had come.
	_ = raw.Read(func(fd uintptr) (done bool) {
		var header [recordHeader]byte
		n, _, err := unix.Recvfrom(int(fd), header[:], unix.MSG_PEEK)
		if n <= 0 {
			return !errors.Is(err, unix.EAGAIN)
		}
		size := recordLength(header)
		switch queued, _ := unix.IoctlGetInt(int(fd), unix.SIOCINQ); {
		case header[0] != handshakeRecord || size > maxRecord:
			result = errNotTLS
		case n < recordHeader || queued < recordHeader+size:
			result = errSlowHandshake
			return false
		default:
			result = nil
		}
		return true
	})
	return result
}

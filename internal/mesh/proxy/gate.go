package proxy

import (
	"encoding/binary"
	"errors"
	"io"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"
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
// gets one of a few places for a handshake. Those who dawdle at either step give way
// to newcomers, so that a flood cannot lock good callers out.
type gate struct {
	limits limits
	places chan struct{}

	mu sync.Mutex
	// Both have the oldest first.
	waiting, handshaking []*pending
}

// pending is a caller that has not finished its handshake.
type pending struct {
	*socket

	// These are guarded by the gate's mu.
	spoke bool
	since time.Time
}

func newGate(limits limits) *gate {
	return &gate{limits: limits, places: make(chan struct{}, limits.handshakes)}
}

// enter returns nil if there is no room. Otherwise the caller must call leave.
func (g *gate) enter(k *socket) *pending {
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(g.waiting) >= g.limits.waiting {
		silent := slices.IndexFunc(g.waiting, func(p *pending) bool { return !p.spoke })
		if silent < 0 {
			return nil
		}
		g.waiting[silent].abort()
		g.waiting = slices.Delete(g.waiting, silent, silent+1)
	}
	p := &pending{socket: k}
	g.waiting = append(g.waiting, p)
	return p
}

// await returns when p may start its handshake, or io.EOF if it has sent nothing, as a
// TCP check does.
func (g *gate) await(p *pending, deadline time.Time) error {
	if err := p.awaitFirstRecord(); err != nil {
		return err
	}
	g.mu.Lock()
	p.spoke = true
	g.mu.Unlock()
	for ; time.Now().Before(deadline); g.closeSlowest() {
		select {
		case g.places <- struct{}{}:
			g.mu.Lock()
			defer g.mu.Unlock()
			p.since, g.waiting, g.handshaking = time.Now(), without(g.waiting, p), append(g.handshaking, p)
			return nil
		case <-time.After(slowHandshake / 4):
		}
	}
	return errNoHandshake
}

func (g *gate) leave(p *pending) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.waiting, g.handshaking = without(g.waiting, p), without(g.handshaking, p); !p.since.IsZero() {
		<-g.places
	}
}

func (g *gate) closeSlowest() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(g.handshaking) > 0 && time.Since(g.handshaking[0].since) > slowHandshake {
		g.handshaking[0].abort()
		g.handshaking = slices.Delete(g.handshaking, 0, 1)
	}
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
	const headerSize, handshakeRecord, maxRecord = 5, 22, 16 << 10
	raw, err := p.SyscallConn()
	if err != nil {
		return io.EOF
	}
	result := io.EOF
	// Whatever ends the wait, result says how far the caller had come.
	_ = raw.Read(func(fd uintptr) (done bool) {
		var header [headerSize]byte
		n, _, err := unix.Recvfrom(int(fd), header[:], unix.MSG_PEEK)
		if n <= 0 {
			return !errors.Is(err, unix.EAGAIN)
		}
		size := int(binary.BigEndian.Uint16(header[3:]))
		switch queued, _ := unix.IoctlGetInt(int(fd), unix.SIOCINQ); {
		case header[0] != handshakeRecord || size > maxRecord:
			result = errNotTLS
		case n < headerSize || queued < headerSize+size:
			result = errSlowHandshake
			return false
		default:
			result = nil
		}
		return true
	})
	return result
}

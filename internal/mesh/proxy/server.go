package proxy

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/address"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/forward"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/jsonsock"
)

const acceptRetryDelay = 50 * time.Millisecond

// server serves one snapshot at a time. addListener, apply and drain are called from
// one goroutine.
type server struct {
	limits   limits
	log      *logger
	dirs     address.Dirs
	restarts int

	config    atomic.Pointer[config]
	listeners map[address.Address]*listener

	gate    *gate
	callers callers
	// turnedAway holds the callers that only get an error in HTTP.
	turnedAway crowd
	inbound    counters
	exposed    exposer
	httpClient func() *forward.Client
	buffers    *buffers
	pressure   *pressure
	requests   requests
	heap       heap
	programs   programs
	// open counts the connections of all kinds.
	open atomic.Int64

	// work counts the accept loops and the connections. drained is closed after the last.
	work    sync.WaitGroup
	drained chan struct{}
}

// config is a snapshot, parsed. It is replaced whole, and never changed.
type config struct {
	*mesh.Snapshot

	tls *credentials
	// upstreams is keyed by Destination.String. Its values outlast the config.
	upstreams map[string]*upstream
}

type listener struct {
	acceptor

	at      address.Address
	started bool
	// http serves the connections that speak it, and strangers those of callers that no
	// intention has allowed.
	http, strangers forward.Server
}

// acceptor is a TCP or a Unix listener.
type acceptor interface {
	net.Listener
	syscall.Conn
	SetDeadline(time.Time) error
}

func newServer(limits limits, log io.Writer, dirs address.Dirs) *server {
	s := &server{
		limits: limits, log: newLogger(log), dirs: dirs, listeners: map[address.Address]*listener{},
		gate: newGate(limits), drained: make(chan struct{}), buffers: newBuffers(limits),
		turnedAway: crowd{limit: limits.handshakes, lifetime: strangerTimeout},
		exposed:    exposer{crowd: crowd{limit: maxExposedConnections, lifetime: exposedLifetime}},
	}
	s.httpClient = sync.OnceValue(func() *forward.Client { return forward.NewClient(limits.http(), limits.connections/4) })
	return s
}

// addListener takes a copy of a listening socket.
func (s *server) addListener(at address.Address, socket *os.File) error {
	l, err := net.FileListener(socket)
	if err != nil {
		return fmt.Errorf("take over the listener on %s: %w", at, err)
	}
	if old := s.listeners[at]; old != nil {
		_ = old.Close() // the shim has shut it down
	}
	s.listeners[at] = &listener{acceptor: l.(acceptor), at: at, http: forward.Server{Limits: s.limits.http()}, strangers: forward.Server{Limits: strangers()}}
	return nil
}

// apply puts a snapshot in force, for open connections too, or changes nothing.
func (s *server) apply(snapshot *mesh.Snapshot) (err error) {
	if snapshot.Version < 1 || snapshot.Version > mesh.Version {
		return fmt.Errorf("this proxy serves snapshots up to version %d, not %d", mesh.Version, snapshot.Version)
	}
	old, next := s.config.Load(), &config{Snapshot: snapshot, upstreams: map[string]*upstream{}}
	if old != nil && old.Credentials == snapshot.Credentials && reflect.DeepEqual(old.TLS, snapshot.TLS) {
		next.tls = old.tls
	} else if next.tls, err = parseCredentials(snapshot.Credentials, snapshot.TLS); err != nil {
		return err
	}
	for _, u := range snapshot.Listeners.Upstreams {
		name := u.Destination.String()
		if next.upstreams[name] = newUpstream(); old != nil && old.upstreams[name] != nil {
			next.upstreams[name] = old.upstreams[name]
		}
	}
	s.config.Store(next)
	s.closeDenied(next)
	s.cutDenied(next)
	s.programs.keep(next.Listeners)
	if old != nil {
		for name, u := range old.upstreams {
			s.follow(u, name, next)
		}
	}

	wanted := snapshot.Listeners.Addresses()
	for at, l := range s.listeners {
		if !slices.Contains(wanted, at) {
			_ = l.Close() // the shim has shut it down
			delete(s.listeners, at)
		} else if !l.started {
			l.started = true
			s.work.Go(func() { s.acceptAll(l) })
		}
	}
	return nil
}

func (s *server) acceptAll(l *listener) {
	defer l.Close()
	defer l.http.Stop()
	defer l.strangers.Stop()
	for {
		conn, err := l.Accept()
		switch {
		case err == nil:
			s.dispatch(l, conn)
		case errors.Is(err, os.ErrDeadlineExceeded):
			s.acceptQueued(l)
			return
		case errors.Is(err, net.ErrClosed), errors.Is(err, unix.EINVAL): // the latter, after the shim's shutdown
			return
		default:
			time.Sleep(acceptRetryDelay) // out of descriptors or memory, for now
		}
	}
}

// acceptQueued takes what had connected before the drain. A program may have written
// its last message and exited before we ever saw the connection.
func (s *server) acceptQueued(l *listener) {
	_ = l.SetDeadline(time.Now().Add(time.Second)) // else Accept fails
	for {
		poll := []unix.PollFd{{Events: unix.POLLIN}}
		jsonsock.WithDescriptor(l, func(fd int) {
			poll[0].Fd = int32(fd)
			_, _ = unix.Poll(poll, 0) // it leaves Revents empty if it fails
		})
		if poll[0].Revents != unix.POLLIN {
			return
		}
		conn, err := l.Accept()
		if err != nil {
			return
		}
		s.dispatch(l, conn)
	}
}

// dispatch goes by the present snapshot, in which a port may have a new purpose.
func (s *server) dispatch(l *listener, conn net.Conn) {
	c, accepted := s.config.Load(), s.newSocket(conn)
	if c.Listeners.Inbound != nil && c.Listeners.Inbound.Listen == l.at {
		pending, displaced := s.gate.enter(accepted)
		if displaced {
			s.inbound.overLimit.Add(1)
		}
		s.work.Go(func() { s.serveInbound(l, pending) })
	} else if u := c.Listeners.UpstreamAt(l.at); u != nil {
		s.acceptOutbound(l, c, u, accepted)
	} else {
		s.serveExposed(l, accepted)
	}
}

// drain stops accepting, and has drained closed when the last connection has ended.
func (s *server) drain() {
	for _, l := range s.listeners {
		_ = l.SetDeadline(time.Now()) // it fails for one that is closed already
	}
	s.gate.closeSilent()
	go func() {
		s.work.Wait()
		close(s.drained)
	}()
}

package proxy

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"io/fs"
	"net"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/address"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/neterr"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// caller is an inbound connection that was allowed.
type caller struct {
	id   identity.ID
	from net.Addr
	// cut ends the connection, and the dial of the program if that is under way.
	cut context.CancelFunc
}

// callers holds the open inbound connections, to be judged again at each change.
type callers struct {
	mu   sync.Mutex
	open map[*caller]struct{}
}

func (s *server) serveInbound(p *pending) {
	secure, id, err := s.handshake(p)
	s.gate.leave(p)
	if errors.Is(err, errBareConnect) {
		_ = p.Close() // a check may take a reset for a failure
		return
	}
	service := s.config.Load().Service
	if err != nil {
		s.inbound.failed.Add(1)
		s.log.printf("failed %s -> %s: %v", p.RemoteAddr(), service, err)
		_ = p.Close() // after the alert that says why
		return
	}

	ctx, cut := context.WithCancel(context.Background())
	who := &caller{id: id, from: p.RemoteAddr(), cut: cut}
	inbound, decision := s.authorize(who)
	if !decision.Allowed {
		s.inbound.denied.Add(1)
		s.log.printf("denied %s -> %s, from %s: %s", id.Service, service, who.from, decision.Reason)
		secure.abort()
		cut()
		return
	}
	context.AfterFunc(ctx, secure.abort)
	if refusal := s.admit(&s.inbound, inbound.MaxConnections); refusal != "" {
		s.log.printf("refused %s -> %s, from %s: %s", id.Service, service, who.from, refusal)
		s.forget(who)
		return
	}
	done := func() {
		s.forget(who)
		s.release(&s.inbound)
	}
	program, err := s.awaitProgram(ctx, inbound)
	if err != nil {
		if ctx.Err() == nil {
			s.inbound.failed.Add(1)
			s.log.printf("failed %s -> %s, from %s: cannot reach the program at %s: %v", id.Service, service, who.from, inbound.To, neterr.Plain(err))
		}
		done()
		return
	}
	context.AfterFunc(ctx, program.abort)
	s.inbound.ok.Add(1)
	s.relay(id.Service+" -> "+service, program, secure, &s.inbound, done)
}

var errBareConnect = errors.New("the caller sent nothing")

func (s *server) handshake(p *pending) (secure secured, id identity.ID, err error) {
	deadline := time.Now().Add(s.limits.handshakeTimeout)
	_ = p.SetDeadline(deadline) // it fails only if the gate has closed the socket
	if err := s.gate.await(p, deadline); errors.Is(err, io.EOF) {
		return secure, id, errBareConnect
	} else if err != nil {
		return secure, id, err
	}
	secure = secured{tls.Server(p.socket, s.config.Load().tls.server), p.socket}
	if err = secure.handshake(); errors.Is(err, os.ErrDeadlineExceeded) || errors.Is(err, net.ErrClosed) {
		return secure, id, errSlowHandshake
	} else if err != nil {
		return secure, id, neterr.Plain(err)
	}
	id, err = serviceID(secure.ConnectionState().PeerCertificates[0])
	return secure, id, cmp.Or(err, p.SetDeadline(time.Time{}))
}

// authorize decides and registers in one step, so that no change can fall in between.
func (s *server) authorize(who *caller) (*mesh.Inbound, mesh.Decision) {
	s.callers.mu.Lock()
	defer s.callers.mu.Unlock()
	c := s.config.Load()
	decision := c.authorize(who.id)
	if decision.Allowed {
		if s.callers.open == nil {
			s.callers.open = map[*caller]struct{}{}
		}
		s.callers.open[who] = struct{}{}
	}
	return c.Listeners.Inbound, decision
}

func (c *config) authorize(id identity.ID) mesh.Decision {
	if id.TrustDomain != c.tls.trustDomain {
		return mesh.Decision{Reason: "the mesh has a new trust domain"}
	}
	return c.Authorize(id)
}

func (s *server) forget(who *caller) {
	s.callers.mu.Lock()
	defer s.callers.mu.Unlock()
	delete(s.callers.open, who)
	who.cut()
}

// closeDenied ends the open connections that a new config denies, and no others.
func (s *server) closeDenied(c *config) {
	s.callers.mu.Lock()
	defer s.callers.mu.Unlock()
	for who := range s.callers.open {
		if decision := c.authorize(who.id); !decision.Allowed {
			delete(s.callers.open, who)
			who.cut()
			s.inbound.denied.Add(1)
			s.log.printf("closed %s -> %s, from %s: %s", who.id.Service, c.Service, who.from, decision.Reason)
		}
	}
}

// awaitProgram keeps trying a program that is not listening, since the proxy is up
// before it and stays up while it restarts.
func (s *server) awaitProgram(ctx context.Context, inbound *mesh.Inbound) (*socket, error) {
	ctx, cancel := context.WithTimeout(ctx, cmp.Or(inbound.ConnectTimeout, defaultConnectTimeout))
	defer cancel()
	for failures := 1; ; failures++ {
		conn, err := s.dialProgram(ctx, inbound.To)
		if err == nil {
			return s.newSocket(conn), nil
		}
		absent := errors.Is(err, unix.ECONNREFUSED) || errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.EAGAIN)
		if !absent || !wait.Sleep(ctx, wait.Backoff(failures, 10*time.Millisecond, 200*time.Millisecond)) {
			return nil, err
		}
	}
}

func (s *server) dialProgram(ctx context.Context, to address.Address) (net.Conn, error) {
	var dialer net.Dialer
	if !to.IsSocket() {
		return dialer.DialContext(ctx, "tcp", to.String())
	}
	var fds taskfs.PathFDs
	defer fds.Close()
	socket, err := s.dirs.Open(to, &fds)
	if err != nil {
		return nil, err
	}
	return dialer.DialContext(ctx, "unix", socket.ProcPath())
}

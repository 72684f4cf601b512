package proxy

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/neterr"
)

// retryWindow covers the other proxy's wait for its program. A reset that comes later
// ends a connection that had been accepted.
const retryWindow = 3 * defaultConnectTimeout

// acceptOutbound runs in the accept loop, since the kernel names a caller's user only
// while that still has its socket.
func (s *server) acceptOutbound(l *listener, c *config, listener *mesh.Upstream, program *socket) {
	u := c.upstreams[listener.Destination.String()]
	if err := c.checkUser(listener, program); err != nil {
		u.denied.Add(1)
		s.log.printf("denied %s -> %s: %v", c.Service, listener.Destination, err)
		program.abort()
		return
	}
	route, _ := c.Route(listener.Destination)
	if route.Protocol.IsHTTP() {
		s.serveOutboundHTTP(l, c, listener, program)
		return
	}
	if refusal := s.admit(&u.counters, listener.MaxConnections); refusal != "" {
		s.log.printf("refused %s -> %s: %s", c.Service, listener.Destination, refusal)
		program.abort()
		return
	}
	s.work.Go(func() {
		o := &outbound{server: s, upstream: u, route: route, attempts: u.attempts(route)}
		if o.dial(nil) != nil {
			program.abort()
			s.release(&u.counters)
			return
		}
		done := u.carry(o, listener.Destination)
		s.relay(c.Service+" -> "+listener.Destination.String(), program, o, &u.counters, func() {
			done()
			u.closed(o.instance.Address)
			s.release(&u.counters)
		})
	})
}

func (c *config) checkUser(listener *mesh.Upstream, conn *socket) error {
	if !listener.CheckUser {
		return nil
	}
	uid, err := peerUID(conn)
	if err == nil && !slices.Contains(c.DynamicUsers, uid) && !slices.Contains(listener.UIDs, uid) {
		return fmt.Errorf("the caller, uid %d, is not a dynamic user of this allocation; to admit all of that user's processes, list it in the upstream's users", uid)
	}
	return err
}

// outbound is the stream to an upstream. Until a byte has passed in either direction,
// a failure moves it to the next instance.
type outbound struct {
	server   *server
	upstream *upstream

	// mu is held while dialling, so the program's first bytes wait for the result.
	mu       sync.Mutex
	route    mesh.Route
	attempts []mesh.Attempt
	instance mesh.Attempt
	dialedAt time.Time
	used     bool

	// settled is set by the reader once the first read is over.
	settled bool

	current atomic.Pointer[secured]
	aborted atomic.Bool
}

// dial tries the remaining instances, and reports a failure of them all. cause is why
// the last one failed.
func (o *outbound) dial(cause error) error {
	c := o.server.config.Load()
	refusal := cmp.Or(o.route.Refusal, c.TLS.Outgoing.Refusal)
	for refusal == "" && len(o.attempts) > 0 && !o.aborted.Load() {
		attempt := o.attempts[0]
		o.attempts = o.attempts[1:]
		o.upstream.opened(attempt.Address)
		secure, err := o.server.connect(context.Background(), attempt, o.route.ConnectTimeout)
		if err != nil {
			o.upstream.closed(attempt.Address)
			o.upstream.markFailing(attempt.Address)
			cause = fmt.Errorf("instance %s: %w", attempt.Address, neterr.Plain(err))
			continue
		}
		if old := o.current.Swap(&secure); old != nil {
			old.abort()
			o.upstream.closed(o.instance.Address)
		}
		if o.instance, o.dialedAt = attempt, time.Now(); o.aborted.Load() {
			secure.abort()
		}
		return nil
	}
	switch {
	case refusal != "":
		cause = errors.New(refusal)
	case cause == nil:
		cause = noInstances(o.route.Targets)
	}
	o.upstream.failed.Add(1)
	o.server.log.printf("failed %s -> %s: %v", c.Service, o.route.Destination, cause)
	return cause
}

func noInstances(targets []mesh.Target) error {
	if len(targets) == 0 {
		return errors.New("its instances are not known yet")
	}
	if problem := targets[0].Problem; problem != "" {
		return errors.New("it has no healthy instance: " + problem)
	}
	return errors.New("it has no healthy instance")
}

func (s *server) connect(ctx context.Context, attempt mesh.Attempt, timeout time.Duration, alpn ...string) (secured, error) {
	deadline := time.Now().Add(cmp.Or(timeout, defaultConnectTimeout))
	conn, err := (&net.Dialer{Deadline: deadline}).DialContext(ctx, "tcp", attempt.Address.String())
	if err != nil {
		return secured{}, err
	}
	k := s.newSocket(conn)
	defer context.AfterFunc(ctx, k.abort)()
	secure := secured{tls.Client(k, s.config.Load().tls.client(attempt, alpn)), k}
	if err := cmp.Or(k.SetDeadline(deadline), secure.handshake(), k.SetDeadline(time.Time{})); err != nil {
		_ = k.Close() // after the alert that says why
		return secured{}, err
	}
	return secure, nil
}

// readNow finds out whether the instance took the connection. Under TLS 1.3 it judges
// our certificate after our handshake has ended, and intentions later still.
func (o *outbound) readNow(data []byte) (int, error) {
	for {
		n, err := o.current.Load().readNow(data)
		if o.settled || errors.Is(err, syscall.EAGAIN) || !o.firstRead(n, err) {
			return n, err
		}
	}
}

// firstRead reports whether it has moved to another instance.
func (o *outbound) firstRead(n int, err error) (moved bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	// A write may have been told of the reset, which then reads as an ordinary end.
	ended := errors.Is(err, io.EOF) && !o.base().wasReset()
	if n > 0 || err == nil || ended || o.aborted.Load() || time.Since(o.dialedAt) > retryWindow {
		o.upstream.ok.Add(1)
	} else {
		if errors.Is(err, io.EOF) {
			err = syscall.ECONNRESET
		}
		// This may be a denial, which is no reason to fail over to another service.
		o.attempts = slices.DeleteFunc(o.attempts, func(a mesh.Attempt) bool { return o.used || a.Target != o.instance.Target })
		cause := fmt.Errorf("instance %s ended the connection unanswered (%w); an intention may deny it, and that instance's log says why", o.instance.Address, neterr.Plain(err))
		o.upstream.markFailing(o.instance.Address)
		moved = o.dial(cause) == nil
	}
	if o.settled = !moved; o.settled {
		o.route, o.attempts = mesh.Route{}, nil
	}
	return moved
}

// use returns the connection for good.
func (o *outbound) use() *secured {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.used = true
	return o.current.Load()
}

func (o *outbound) Write(data []byte) (int, error) { return o.use().Write(data) }
func (o *outbound) CloseWrite() error              { return o.use().CloseWrite() }
func (o *outbound) Close() error                   { return o.current.Load().Close() }
func (o *outbound) base() *socket                  { return o.current.Load().socket }

func (o *outbound) abort() {
	o.aborted.Store(true)
	o.current.Load().abort()
}

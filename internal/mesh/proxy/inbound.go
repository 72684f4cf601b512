package proxy

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"os"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/neterr"
)

func (s *server) serveInbound(l *listener, p *pending) {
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
	c, decision := s.authorize(who)
	if c.Protocol.IsHTTP() {
		s.serveInboundHTTP(ctx, l, c, who, secure, decision)
		return
	}
	inbound := c.Listeners.Inbound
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
	program, err := s.awaitProgram(ctx, behind(inbound))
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
	c := s.config.Load()
	secure = secured{tls.Server(p.socket, c.tls.serverFor(c.Protocol)), p.socket}
	if err = secure.handshake(); errors.Is(err, os.ErrDeadlineExceeded) || errors.Is(err, net.ErrClosed) {
		return secure, id, errSlowHandshake
	} else if err != nil {
		return secure, id, neterr.Plain(err)
	}
	id, err = serviceID(secure.ConnectionState().PeerCertificates[0])
	return secure, id, cmp.Or(err, p.SetDeadline(time.Time{}))
}

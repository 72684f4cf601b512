package proxy

import (
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/x509"
	"errors"
	"fmt"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/forward"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/httprule"
)

// maxCallerHeader is where the list of a caller's DNS names is cut short.
const maxCallerHeader = 2 << 10

// serveInboundHTTP takes a caller that has been judged. ctx ends when it is cut.
func (s *server) serveInboundHTTP(ctx context.Context, l *listener, c *config, who *caller, secure secured, decision mesh.Decision) {
	side := forward.Side{Name: "inbound proxy of " + c.Service, Identity: c.tls.id}
	r := &request{name: who.id.Service + " -> " + c.Service, from: who.from, counters: &s.inbound, caller: who}
	var refusal *forward.Failure
	if !decision.Allowed {
		s.inbound.denied.Add(1)
		refusal = forward.Failf(forward.Denied, "%s", decision.Reason)
	} else if reason := s.admitHTTP(&s.inbound, c.Listeners.Inbound.MaxConnections, l.http.CloseIdle); reason != "" {
		refusal = forward.Failf(forward.OverLimit, "%s", reason)
	}
	if refusal != nil {
		s.forget(who)
		s.turnAway(l, secure, side, r, refusal)
		return
	}
	s.inbound.ok.Add(1)
	conn := s.newCallerConn(secure, r.name, &s.inbound, func() {
		s.forget(who)
		s.release(&s.inbound)
	})
	context.AfterFunc(ctx, conn.Abort)
	described := []string{describeCaller(c.tls.id, secure.ConnectionState().PeerCertificates[0])}
	l.http.Serve(conn, side, func(x *forward.Exchange) {
		s.serveRequest(x, r, func() *forward.Failure { return s.carryInbound(x, r, described) })
	})
}

// describeCaller writes one element of x-forwarded-client-cert, as Envoy does. It leaves
// out the certificates themselves, which overflow some programs' limits on headers.
func describeCaller(own string, cert *x509.Certificate) string {
	// A certificate's names are whatever its owner asked for.
	isPlain := func(text string) bool {
		return !strings.ContainsFunc(text, func(c rune) bool { return c < ' ' || c > '~' || strings.ContainsRune(`",;=\`, c) })
	}
	subject := ""
	if name := cert.Subject.CommonName; name != "" && isPlain(name) {
		subject = "CN=" + name
	}
	uri := strings.NewReplacer(",", "%2C", ";", "%3B", "=", "%3D").Replace(cert.URIs[0].String())
	text := fmt.Sprintf(`By=%s;Hash=%x;Subject="%s";URI=%s`, own, sha256.Sum256(cert.Raw), subject, uri)
	for _, name := range cert.DNSNames {
		if isPlain(name) && len(text)+len(name) < maxCallerHeader {
			text += ";DNS=" + name
		}
	}
	return text
}

func (s *server) carryInbound(x *forward.Exchange, r *request, described []string) *forward.Failure {
	c, protocol := s.config.Load(), r.caller.protocol
	if c.Protocol.IsHTTP() {
		protocol = c.Protocol
	} else {
		x.CloseCaller() // its next connection is carried as TCP
	}
	x.HTTP2 = protocol.IsHTTP2()
	if failure := x.Prepare(c.Service); failure != nil {
		return failure
	}
	if err := c.HTTP.Normalization.Apply(&x.Request); errors.Is(err, httprule.ErrRedirect) {
		return forward.Failf(forward.Redirect, "%v", err)
	} else if err != nil {
		return forward.Failf(forward.BadRequest, "%v", err)
	}
	if !c.HTTP.HideCaller {
		x.Request.Header[forward.CallerHeader] = described
	}

	// It is listed before it is judged, so that no change can fall in between.
	refusal := s.admitRequest(x, r, 0)
	c = s.config.Load()
	if failure := cmp.Or(c.judgeRequest(r.caller, x), refusal); failure != nil {
		return failure
	}
	// A program that ignores a body would read it as another request, which no rule has seen.
	x.LastOnConnection = x.HasBody() && !c.Authorize(r.caller.id).Allowed
	inbound := c.Listeners.Inbound
	x.Begin(inbound.Timeouts.Request, inbound.Timeouts.Idle)
	response, failure := x.Send(s.poolFor(behind(inbound), &s.inbound))
	if failure != nil {
		return failure
	}
	return x.Respond(response)
}

func (c *config) judgeRequest(who *caller, x *forward.Exchange) *forward.Failure {
	if decision := c.AuthorizeRequest(who.id, &x.Request); !decision.Allowed {
		return forward.Failf(forward.Denied, "%s", decision.Reason)
	}
	return nil
}

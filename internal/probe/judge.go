package probe

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"strings"
	"syscall"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/handshake"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/neterr"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/printable"
)

// expectation is what a caller demands of a server. Any part may be empty.
type expectation struct {
	roots               *identity.Roots
	service, datacenter string
	name                string
}

// judge names the first thing that goes wrong, apart from intentions. own may be nil.
func judge(seen handshake.Result, want expectation, own *identity.Bundle, now time.Time) verdict {
	if len(seen.Chain) == 0 {
		return judgeSilence(seen)
	}
	if v := judgeChain(seen.Chain, want, now); v.cause != OK {
		return v
	}
	return judgeWelcome(seen, own, now)
}

// judgeSilence is for a server that sent no certificate.
func judgeSilence(seen handshake.Result) verdict {
	_, otherProtocol := errors.AsType[tls.RecordHeaderError](seen.Err)
	switch {
	case !seen.Connected && errors.Is(seen.Err, syscall.ECONNREFUSED):
		return because(Unreachable, "nothing listens there: %v", seen.Err).
			withFix("check that the task runs, and listens on this address and not only on loopback")
	case !seen.Connected:
		return because(Unreachable, "cannot connect: %v", seen.Err).withFix("check the route and the firewalls between the caller and that address")
	case otherProtocol, !neterr.IsAlert(seen.Err) && neterr.HungUp(seen.Err), neterr.TimedOut(seen.Err):
		return because(NotTLS, "it takes connections, but does not answer in TLS: %v", seen.Err).
			withFix("call the port that serves TLS, which for a task with a proxy is the proxy's; a program that starts in plain text, as PostgreSQL does, cannot be probed")
	default:
		return failedHandshake(seen)
	}
}

func failedHandshake(seen handshake.Result) verdict {
	return because(HandshakeFailed, "the handshake failed: %v", seen.Err).
		withFix("see the server's log; it must take TLS 1.2 or later, and have a certificate for the name that is called")
}

func judgeChain(chain []*x509.Certificate, want expectation, now time.Time) verdict {
	leaf := chain[0]
	id, isService := serviceOf(leaf)
	switch {
	case !isService:
		return because(Untrusted, "its certificate is not that of a Consul service").withFix("have the server use secrets/tls/cert.pem, or call another port")
	case want.roots != nil && !strings.EqualFold(id.TrustDomain, want.roots.TrustDomain()):
		return because(OtherTrustDomain, "its certificate is from the trust domain %s, and ours is %s", short(id.TrustDomain), want.roots.TrustDomain()).
			withFix("call an instance of this Consul cluster; if Consul was rebuilt, restart the task that still has a certificate from the old one")
	case !now.Before(leaf.NotAfter):
		return because(Expired, "its certificate expired at %s", timestamp(leaf.NotAfter)).
			withFix("run nomad-driver-leaf status on its node; if the files there are fresh, the program ignores its reloads, so restart it and give it a reload_check")
	case now.Before(leaf.NotBefore):
		return because(Untrusted, "its certificate is not valid until %s", timestamp(leaf.NotBefore)).withFix("check the clocks of this host and of Consul's servers")
	}
	if want.roots != nil {
		if err := want.roots.Verify(chain, now); err != nil {
			return because(Untrusted, "%s", short(err.Error())).
				withFix("have the server send all of cert.pem, and not only its first certificate; then check with nomad-driver-leaf status that both tasks are renewed and reloaded")
		}
	}
	if want.service != "" && id.Service != want.service || want.datacenter != "" && id.Datacenter != want.datacenter {
		return because(WrongIdentity, "it is service %q of %s, and not %q%s", short(id.Service), short(id.Datacenter), want.service, of(want.datacenter)).
			withFix("correct the service key in that task's config, or the registration or address that leads to it")
	}
	if want.name != "" && leaf.VerifyHostname(want.name) != nil {
		return because(WrongName, "its certificate is not for the name %q, but for [%s]", want.name, printable.Quoted(describe(leaf).Names)).
			withFix(`have the client verify one of those, or add the name to the server's dns_names, which needs issuer = "servers"; for a client that verifies the identity, pass -service`)
	}
	return passed
}

// judgeWelcome is about what the server made of the caller.
func judgeWelcome(seen handshake.Result, own *identity.Bundle, now time.Time) verdict {
	objected := neterr.IsAlert(seen.Err) || seen.Err != nil && (!seen.Finished || own == nil)
	const staleRoots = "have the server trust all of secrets/tls/ca.pem; if it reads that only once, restart it, and give it a roots_change_mode"
	switch refused := seen.AskedForCertificate && objected; {
	case refused && own == nil:
		return because(CertificateRefused, "it demands a certificate, and none was presented").withFix("pass -as, with the allocation that makes the call")
	case refused && !now.Before(own.NotAfter()):
		return because(CertificateRefused, "it refused the caller's certificate, which expired at %s", timestamp(own.NotAfter())).
			withFix("run nomad-driver-leaf status to see why that is not renewed")
	case refused:
		return because(CertificateRefused, "it refused the caller's certificate: %v", seen.Err).withFix(staleRoots + "; or it admits only certain services")
	case seen.OtherCAs:
		// nginx finishes the handshake even so, and refuses each request.
		return because(CertificateRefused, "it asks for a certificate from other CAs than the caller's").withFix(staleRoots)
	case !seen.Finished, neterr.IsAlert(seen.Err):
		return failedHandshake(seen)
	case seen.Err != nil:
		return because(Closed, "it closed the connection after the handshake").
			withFix("see the server's log; it may be at a limit, or admit only certain services by a rule of its own")
	}
	return passed
}

func serviceOf(cert *x509.Certificate) (id identity.ID, ok bool) {
	if len(cert.URIs) != 1 {
		return id, false
	}
	id, err := identity.ParseID(cert.URIs[0])
	return id, err == nil
}

func of(datacenter string) string {
	if datacenter == "" {
		return ""
	}
	return " of " + datacenter
}

func timestamp(t time.Time) string { return t.UTC().Format(time.RFC3339) }

package proxy

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
)

// sessionsKept is how many instances a connection can resume a session with.
const sessionsKept = 64

const alpnHTTP1, alpnHTTP2 = "http/1.1", "h2"

// credentials are a snapshot's, parsed. New ones start with new ticket keys and an
// empty cache, so no session outlives the certificate or the roots that it was made with.
type credentials struct {
	certificate     tls.Certificate
	roots           *x509.CertPool
	rootList        []*x509.Certificate
	id, trustDomain string
	settings        mesh.TLS

	server *tls.Config
	// http1 and http2 are server for a service that prefers that version.
	http1, http2 func() *tls.Config
	sessions     tls.ClientSessionCache
}

func parseCredentials(pem mesh.Credentials, settings mesh.TLS) (*credentials, error) {
	c := &credentials{roots: x509.NewCertPool(), settings: settings, sessions: tls.NewLRUClientSessionCache(sessionsKept)}
	var err error
	if c.certificate, err = tls.X509KeyPair([]byte(pem.Chain), []byte(pem.Key)); err != nil {
		return nil, fmt.Errorf("read the task's certificate: %w", err)
	}
	if c.rootList, err = identity.ParseCertificates([]byte(pem.Roots)); err != nil {
		return nil, fmt.Errorf("read the snapshot's roots: %w", err)
	}
	for _, root := range c.rootList {
		c.roots.AddCert(root)
	}
	own, err := serviceID(c.certificate.Leaf)
	if err != nil {
		return nil, err
	}
	c.trustDomain, c.id = own.TrustDomain, own.String()
	c.server = c.config(settings.Incoming)
	c.server.Certificates, c.server.ClientAuth = []tls.Certificate{c.certificate}, tls.RequireAnyClientCert
	// Unlike the other hooks, this one also runs for a resumed session.
	c.server.VerifyConnection = func(state tls.ConnectionState) error {
		_, err := c.verify(state, x509.ExtKeyUsageClientAuth)
		return err
	}
	c.http1, c.http2 = c.offering(alpnHTTP1, alpnHTTP2), c.offering(alpnHTTP2, alpnHTTP1)
	return c, nil
}

func (c *credentials) offering(protocols ...string) func() *tls.Config {
	return sync.OnceValue(func() *tls.Config {
		config := c.server.Clone()
		config.NextProtos = protocols
		return config
	})
}

// serverFor names no ALPN protocol for TCP, since a list that a peer's does not overlap
// fails the handshake. For HTTP it names both, and gRPC's clients insist on one.
func (c *credentials) serverFor(protocol mesh.Protocol) *tls.Config {
	switch {
	case protocol.IsHTTP2():
		return c.http2()
	case protocol.IsHTTP():
		return c.http1()
	}
	return c.server
}

func (*credentials) config(settings mesh.TLSSettings) *tls.Config {
	config := &tls.Config{
		MinVersion: max(settings.MinVersion, tls.VersionTLS12), MaxVersion: settings.MaxVersion, CipherSuites: settings.CipherSuites,
		DynamicRecordSizingDisabled: true,
	}
	for _, curve := range settings.Curves {
		config.CurvePreferences = append(config.CurvePreferences, tls.CurveID(curve))
	}
	return config
}

func (c *credentials) client(attempt mesh.Attempt, alpn []string) *tls.Config {
	config := c.config(c.settings.Outgoing)
	config.NextProtos = alpn
	config.ServerName, config.ClientSessionCache = attempt.Target.SNI, instanceSessions{c.sessions, attempt.Address.String()}
	// Whichever CAs the server lists, this is the only certificate that we have.
	config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &c.certificate, nil }
	// The server proves a SPIFFE ID and not a host name, so we verify it ourselves.
	config.InsecureSkipVerify = true
	want := attempt.Target.Identity
	config.VerifyConnection = func(state tls.ConnectionState) error {
		id, err := c.verify(state, x509.ExtKeyUsageServerAuth)
		if err == nil && id.String() != want {
			return fmt.Errorf("the server is %s, not %s", id, want)
		}
		return err
	}
	return config
}

// verify returns the service that a peer's chain names.
func (c *credentials) verify(state tls.ConnectionState, usage x509.ExtKeyUsage) (identity.ID, error) {
	chain := state.PeerCertificates
	if len(chain) == 0 {
		return identity.ID{}, errors.New("it sent no certificate")
	}
	id, err := serviceID(chain[0])
	if err != nil {
		return id, err
	}
	if id.TrustDomain != c.trustDomain {
		return id, fmt.Errorf("its certificate, for %s, is from another trust domain", id)
	}
	// A session's chain was verified against these same roots, so only time can have spoilt it.
	now := time.Now()
	outOfDate := func(cert *x509.Certificate) bool { return now.Before(cert.NotBefore) || now.After(cert.NotAfter) }
	if state.DidResume && !slices.ContainsFunc(chain, outOfDate) && !slices.ContainsFunc(c.rootList, outOfDate) {
		return id, nil
	}
	options := x509.VerifyOptions{Roots: c.roots, Intermediates: x509.NewCertPool(), KeyUsages: []x509.ExtKeyUsage{usage}}
	for _, cert := range chain[1:] {
		options.Intermediates.AddCert(cert)
	}
	if _, err := chain[0].Verify(options); err != nil {
		return id, fmt.Errorf("its certificate, for service %s, is not valid: %w", id.Service, err)
	}
	return id, nil
}

// serviceID refuses agents, servers and gateways, whose certificates come from the same CA.
func serviceID(cert *x509.Certificate) (identity.ID, error) {
	if len(cert.URIs) != 1 || cert.IsCA {
		return identity.ID{}, errors.New("its certificate is not a leaf with exactly one SPIFFE ID")
	}
	uri := cert.URIs[0]
	id, err := identity.ParseID(uri)
	if err == nil && (id.String() != uri.String() || id.Service == "") {
		err = fmt.Errorf("%q is not the SPIFFE ID of a Consul service", uri)
	}
	if id.TrustDomain = strings.ToLower(id.TrustDomain); id.Partition == "default" {
		id.Partition = ""
	}
	return id, err
}

// instanceSessions keeps a session for each instance. They share their SNI, by which
// crypto/tls would keep only one.
type instanceSessions struct {
	tls.ClientSessionCache

	address string
}

func (s instanceSessions) Get(sni string) (*tls.ClientSessionState, bool) {
	return s.ClientSessionCache.Get(sni + " " + s.address)
}

func (s instanceSessions) Put(sni string, session *tls.ClientSessionState) {
	s.ClientSessionCache.Put(sni+" "+s.address, session)
}

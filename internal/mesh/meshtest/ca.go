package meshtest

import (
	"crypto"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"net/url"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// CA signs whatever a test asks for, which Consul would not.
type CA struct {
	Root        *x509.Certificate
	Key         crypto.Signer
	TrustDomain string
}

// NewCA returns a CA with a new root.
func NewCA(t testkit.Cleaner, trustDomain string) CA {
	t.Helper()
	key, err := identity.EC256.Generate()
	testkit.Must(t, err)
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "root"}, IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(24 * time.Hour),
	}
	return CA{CA{template, key, trustDomain}.sign(t, template, key), key, trustDomain}
}

func (ca CA) sign(t testkit.Cleaner, template *x509.Certificate, key crypto.Signer) *x509.Certificate {
	t.Helper()
	der, err := x509.CreateCertificate(rand.Reader, template, ca.Root, key.Public(), ca.Key)
	testkit.Must(t, err)
	cert, err := x509.ParseCertificate(der)
	testkit.Must(t, err)
	return cert
}

// ID returns the SPIFFE ID of a service in dc1.
func (ca CA) ID(service string) string {
	return identity.ServiceID(ca.TrustDomain, "dc1", service).String()
}

// Leaf returns a certificate with these URIs.
func (ca CA) Leaf(t testkit.Cleaner, notAfter time.Time, uris ...string) tls.Certificate {
	t.Helper()
	key, err := identity.EC256.Generate()
	testkit.Must(t, err)
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "leaf"}, NotBefore: time.Now().Add(-time.Hour), NotAfter: notAfter,
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth, x509.ExtKeyUsageServerAuth},
	}
	for _, text := range uris {
		uri, err := url.Parse(text)
		testkit.Must(t, err)
		template.URIs = append(template.URIs, uri)
	}
	cert := ca.sign(t, template, key)
	return tls.Certificate{Certificate: [][]byte{cert.Raw}, PrivateKey: key, Leaf: cert}
}

// Service returns a good certificate for a service.
func (ca CA) Service(t testkit.Cleaner, service string) tls.Certificate {
	t.Helper()
	return ca.Leaf(t, time.Now().Add(12*time.Hour), ca.ID(service))
}

// Credentials returns Service's certificate as a snapshot holds it.
func (ca CA) Credentials(t testkit.Cleaner, service string) mesh.Credentials {
	t.Helper()
	cert := ca.Service(t, service)
	key, err := x509.MarshalPKCS8PrivateKey(cert.PrivateKey)
	testkit.Must(t, err)
	return mesh.Credentials{
		Key:   string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})),
		Chain: string(identity.EncodeCertificates(cert.Leaf)), Roots: string(identity.EncodeCertificates(ca.Root)),
	}
}

// Bundle returns Service's certificate as a task has it.
func (ca CA) Bundle(t testkit.Cleaner, service string) *identity.Bundle {
	t.Helper()
	pem := ca.Credentials(t, service)
	leaf, err := identity.ParseLeaf([]byte(pem.Chain), []byte(pem.Key))
	testkit.Must(t, err)
	roots, err := identity.NewRoots(ca.TrustDomain, []identity.Root{{PEM: pem.Roots, Active: true}})
	testkit.Must(t, err)
	bundle, err := identity.Assemble(leaf, roots)
	testkit.Must(t, err)
	return bundle
}

// Impostors returns, by what is wrong with each, certificates that must not pass for a service's.
func (ca CA) Impostors(t testkit.Cleaner, service string) map[string]tls.Certificate {
	t.Helper()
	later, base := time.Now().Add(time.Hour), "spiffe://"+ca.TrustDomain
	return map[string]tls.Certificate{
		"another trust domain": ca.Leaf(t, later, identity.ServiceID("other.consul", "dc1", service).String()),
		"another CA":           NewCA(t, ca.TrustDomain).Service(t, service),
		"expired":              ca.Leaf(t, time.Now().Add(-time.Minute), ca.ID(service)),
		"an agent's":           ca.Leaf(t, later, base+"/agent/client/dc/dc1/id/"+service),
		"a server's":           ca.Leaf(t, later, base+"/agent/server/dc/dc1"),
		"a gateway's":          ca.Leaf(t, later, base+"/gateway/mesh/dc/dc1"),
		"two identities":       ca.Leaf(t, later, ca.ID(service), ca.ID("other")),
		"no identity":          ca.Leaf(t, later),
		"a query in its ID":    ca.Leaf(t, later, ca.ID(service)+"?x"),
	}
}

// TLS returns a dialer that presents a certificate, and takes any server. change may be nil.
func (dial Dialer) TLS(cert tls.Certificate, change func(*tls.Config)) Dialer {
	config := &tls.Config{InsecureSkipVerify: true, GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &cert, nil }}
	if change != nil {
		change(config)
	}
	return func() (net.Conn, error) {
		conn, err := dial()
		if err != nil {
			return nil, err
		}
		return tls.Client(conn, config), nil
	}
}

// WithTLS makes a listener present a certificate. It uses the same ticket keys as
// every other, and so resumes their sessions.
func WithTLS(listener net.Listener, cert tls.Certificate) net.Listener {
	config := &tls.Config{Certificates: []tls.Certificate{cert}, ClientAuth: tls.RequireAnyClientCert}
	config.SetSessionTicketKeys([][32]byte{{1}})
	return tls.NewListener(listener, config)
}

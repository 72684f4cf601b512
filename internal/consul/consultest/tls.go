package consultest

import (
	"crypto/tls"
	"crypto/x509"
	"net/netip"
	"os"
	"path/filepath"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/endpoint"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
)

// TLSFiles writes the CA's roots and a new key pair for these host names and
// addresses, so that a CA can also play the one behind agents' certificates.
func (ca *CA) TLSFiles(names ...string) endpoint.TLS {
	bundle, dir := ca.agentSet(names), ca.t.TempDir()
	write := func(name string, content []byte) string {
		path := filepath.Join(dir, name)
		ca.must(os.WriteFile(path, content, 0o600))
		return path
	}
	return endpoint.TLS{
		CAFile:   write("ca.pem", bundle.Roots().PEM()),
		CertFile: write("cert.pem", bundle.ChainPEM()),
		KeyFile:  write("key.pem", bundle.KeyPEM()),
	}
}

// MutualTLS returns the settings of a server with these names that demands a
// client certificate from this CA.
func (ca *CA) MutualTLS(names ...string) *tls.Config {
	bundle := ca.agentSet(names)
	pair, err := tls.X509KeyPair(bundle.ChainPEM(), bundle.KeyPEM())
	ca.must(err)
	clients := x509.NewCertPool()
	clients.AppendCertsFromPEM(bundle.Roots().PEM())
	return &tls.Config{
		MinVersion:   tls.VersionTLS12,
		Certificates: []tls.Certificate{pair},
		ClientAuth:   tls.RequireAndVerifyClientCert,
		ClientCAs:    clients,
	}
}

func (ca *CA) agentSet(names []string) *identity.Bundle {
	want := identity.Spec{Service: "agent"}
	for _, name := range names {
		if address, err := netip.ParseAddr(name); err == nil {
			want.IPAddresses = append(want.IPAddresses, address)
		} else {
			want.DNSNames = append(want.DNSNames, name)
		}
	}
	bundle, err := identity.Check(ca.Issue(want), ca.Roots(), want, time.Now())
	ca.must(err)
	return bundle
}

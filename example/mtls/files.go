package main

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log"
	"os"
	"os/signal"
	"path"
	"sync/atomic"
	"syscall"
)

type credentials struct {
	pair  tls.Certificate
	roots *x509.CertPool
}

// files holds what was last read from the driver's files.
type files struct{ atomic.Pointer[credentials] }

func watchFiles() (*files, error) {
	hangups := make(chan os.Signal, 1)
	signal.Notify(hangups, syscall.SIGHUP)
	f := &files{}
	if err := f.load(); err != nil {
		return nil, err
	}
	go func() {
		for range hangups {
			if err := f.load(); err != nil {
				log.Printf("reload failed: %v", err)
			}
		}
	}()
	return f, nil
}

func (f *files) load() error {
	pair, err := tls.LoadX509KeyPair(os.Getenv("LEAF_CERT_FILE"), os.Getenv("LEAF_KEY_FILE"))
	if err != nil {
		return err
	}
	bundle, err := os.ReadFile(os.Getenv("LEAF_CA_FILE"))
	if err != nil {
		return err
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(bundle) {
		return errors.New("no certificate in LEAF_CA_FILE")
	}
	f.Store(&credentials{pair, roots})
	log.Printf("loaded %s (serial %x)", pair.Leaf.URIs[0], pair.Leaf.SerialNumber)
	return nil
}

// tlsConfig serves either end of a connection to the service named peer.
func (f *files) tlsConfig(peer string) *tls.Config {
	return &tls.Config{
		GetCertificate:       func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return &f.Load().pair, nil },
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &f.Load().pair, nil },
		// Go's own checks use fixed roots and host names. Ours replace them, to
		// use the latest roots and the SPIFFE ID, which both issuers supply.
		ClientAuth:         tls.RequireAnyClientCert,
		InsecureSkipVerify: true,
		VerifyConnection:   func(state tls.ConnectionState) error { return f.verify(state.PeerCertificates, peer) },
	}
}

func (f *files) verify(chain []*x509.Certificate, service string) error {
	leaf := chain[0]
	options := x509.VerifyOptions{Roots: f.Load().roots, Intermediates: x509.NewCertPool()}
	for _, certificate := range chain[1:] {
		options.Intermediates.AddCert(certificate)
	}
	if _, err := leaf.Verify(options); err != nil {
		return err
	}
	// The peer's ID is our own with another last element.
	want := *f.Load().pair.Leaf.URIs[0]
	want.Path = path.Join(path.Dir(want.Path), service)
	if len(leaf.URIs) != 1 || leaf.URIs[0].String() != want.String() {
		return fmt.Errorf("the peer is %v, not %s", leaf.URIs, &want)
	}
	return nil
}

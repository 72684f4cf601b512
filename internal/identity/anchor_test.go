package identity_test

import (
	"bytes"
	"crypto"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

type signer struct {
	cert *x509.Certificate
	key  crypto.Signer
}

// sign issues template for a new key. The zero signer makes it self-signed.
func (s signer) sign(t *testing.T, keyType identity.KeyType, name string, template x509.Certificate) signer {
	t.Helper()
	key, err := keyType.Generate()
	testkit.Must(t, err)
	template.Subject, template.BasicConstraintsValid = pkix.Name{CommonName: name}, true
	template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().Add(time.Hour)
	if template.IsCA {
		template.KeyUsage = x509.KeyUsageCertSign
	}
	if s.cert == nil {
		s = signer{&template, key}
	}
	der, err := x509.CreateCertificate(rand.Reader, &template, s.cert, key.Public(), s.key)
	testkit.Must(t, err)
	cert, err := x509.ParseCertificate(der)
	testkit.Must(t, err)
	return signer{cert, key}
}

// wantVerdict has OpenSSL and Go verify a chain against a bundle.
func wantVerdict(t *testing.T, what string, trusted bool, bundle []byte, chain ...*x509.Certificate) {
	t.Helper()
	options := x509.VerifyOptions{Roots: x509.NewCertPool(), Intermediates: x509.NewCertPool()}
	options.Roots.AppendCertsFromPEM(bundle)
	options.Intermediates.AppendCertsFromPEM(identity.EncodeCertificates(chain...))
	if _, err := chain[0].Verify(options); (err == nil) != trusted {
		t.Errorf("%s: Go says %v, want trusted: %t", what, err, trusted)
	}

	ca, cert := filepath.Join(t.TempDir(), "ca.pem"), filepath.Join(t.TempDir(), "cert.pem")
	testkit.Must(t, os.WriteFile(ca, bundle, 0o600))
	testkit.Must(t, os.WriteFile(cert, identity.EncodeCertificates(chain...), 0o600))
	out, err := exec.Command("openssl", "verify", "-x509_strict", "-CAfile", ca, "-untrusted", cert, cert).CombinedOutput()
	if (err == nil) != trusted {
		t.Errorf("%s: OpenSSL says %v, want trusted: %t\n%s", what, err, trusted, out)
	}
}

func TestBundleTrustsARootThatIsNotSelfSignedAndNoMore(t *testing.T) {
	if _, err := exec.LookPath("openssl"); err != nil && os.Getenv("CI") != "true" {
		t.Skip("needs openssl")
	}
	for _, keys := range [][2]identity.KeyType{
		{identity.EC256, identity.EC256}, {identity.RSA2048, identity.EC384}, {identity.EC256, identity.RSA2048},
	} {
		t.Run(string(keys[0]+" signs "+keys[1]), func(t *testing.T) {
			company := signer{}.sign(t, keys[0], "company", x509.Certificate{IsCA: true})
			consul := company.sign(t, keys[1], "consul", x509.Certificate{IsCA: true, PermittedDNSDomains: []string{"consul"}})
			other := company.sign(t, identity.EC256, "other", x509.Certificate{IsCA: true})
			leaf := func(by signer, name string) *x509.Certificate {
				return by.sign(t, identity.EC256, "leaf", x509.Certificate{DNSNames: []string{name}}).cert
			}
			bundle := func(listed ...*x509.Certificate) []byte {
				roots, err := identity.NewRoots("d.consul", []identity.Root{{PEM: string(identity.EncodeCertificates(listed...)), Active: true}})
				testkit.Must(t, err)
				return roots.PEM()
			}

			alone := bundle(consul.cert)
			wantVerdict(t, "Consul's leaf", true, alone, leaf(consul, "web.consul"))
			wantVerdict(t, "Consul's leaf with its issuers", true, alone, leaf(consul, "web.consul"), consul.cert, company.cert)
			wantVerdict(t, "a name that Consul's CA may not sign", false, alone, leaf(consul, "web.example"))
			wantVerdict(t, "the company's leaf", false, alone, leaf(company, "web.consul"), company.cert)
			wantVerdict(t, "another CA's leaf", false, alone, leaf(other, "web.consul"), other.cert, company.cert)
			if !bytes.Equal(alone, bundle(consul.cert)) {
				t.Error("the same root gave two bundles")
			}
			wantVerdict(t, "another CA's leaf, where Consul lists the company", true,
				bundle(consul.cert, company.cert), leaf(other, "web.consul"), other.cert)
		})
	}
}

func TestBundleLeavesOtherRootsAsTheyAre(t *testing.T) {
	ca := consultest.NewCA(t)
	ca.Rotate(true)
	ca.RotateToExternalRoot(true)
	if roots := ca.Roots(); !bytes.Equal(roots.PEM(), identity.EncodeCertificates(roots.Certificates()...)) {
		t.Error("the bundle differs from Consul's roots")
	}
}

package ca

import (
	"crypto"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

type authority struct {
	cert *x509.Certificate
	key  crypto.Signer
}

// sign issues template for a new key. The zero authority makes it self-signed.
func (a authority) sign(t *testing.T, name string, template x509.Certificate) authority {
	t.Helper()
	key, err := identity.EC256.Generate()
	testkit.Must(t, err)
	template.Subject, template.BasicConstraintsValid = pkix.Name{CommonName: name}, true
	template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().AddDate(1, 0, 0)
	if template.IsCA {
		template.KeyUsage = x509.KeyUsageCertSign | x509.KeyUsageCRLSign | x509.KeyUsageDigitalSignature
	}
	if a.cert == nil {
		a = authority{&template, key}
	}
	der, err := x509.CreateCertificate(rand.Reader, &template, a.cert, key.Public(), a.key)
	testkit.Must(t, err)
	cert, err := x509.ParseCertificate(der)
	testkit.Must(t, err)
	return authority{cert, key}
}

// issueConsulsRoot rotates the built-in CA to a root that a has signed, and
// lists the issuers with it.
func (a authority) issueConsulsRoot(t *testing.T, c *cluster.Cluster, name string, template x509.Certificate, issuers ...*x509.Certificate) {
	t.Helper()
	template.IsCA, template.URIs = true, []*url.URL{{Scheme: "spiffe", Host: c.Roots(t).TrustDomain}}
	root := a.sign(t, name, template)
	key, err := x509.MarshalPKCS8PrivateKey(root.key)
	testkit.Must(t, err)
	c.ConfigureCA(t, map[string]any{
		"PrivateKey": string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})),
		"RootCert":   string(identity.EncodeCertificates(root.cert)) + string(identity.EncodeCertificates(issuers...)),
	})
}

func TestRootThatACompanysCAHasSigned(t *testing.T) {
	c := cluster.New(t)
	c.AddConsul(t, cluster.ConsulConfig{Server: true})
	c.AddNomad(t, cluster.NomadConfig{Server: true}).WaitReady(t)
	c.ConsulAgent.WaitReady(t)
	s := addSite(t, c, c.ConsulAgent, "dc1", "servers")
	demos := runDemos(t, "demo", s)
	wantOneLoadOfEachBundle(t, demos)
	company := authority{}.sign(t, "Company root", x509.Certificate{IsCA: true})
	outsider := []*x509.Certificate{company.sign(t, "outsider", x509.Certificate{}).cert, company.cert}
	wantOutsiderTrusted := func(want bool) {
		t.Helper()
		bundle := demos[0].server.bundle
		if inGo, inOpenSSL := verifyInGo(outsider, bundle), verifyInOpenSSL(t, outsider, bundle); (inGo == nil) != want || (inOpenSSL == nil) != want {
			t.Errorf("of the company's other certificate, Go says %v and OpenSSL %v; want it trusted: %t", inGo, inOpenSSL, want)
		}
	}

	t.Log("the root alone")
	company.issueConsulsRoot(t, c, "Mesh 1", x509.Certificate{})
	followRoot(t, demos)
	wantOneLoadOfEachBundle(t, demos)
	wantAccepted(t, demos)
	wantOutsiderTrusted(false)

	t.Log("a root that may not sign the automatic names, listed with its issuer")
	company.issueConsulsRoot(t, c, "Mesh 2", x509.Certificate{ExcludedDNSDomains: []string{"service.consul"}}, company.cert)
	followRoot(t, demos)
	wantOneLoadOfEachBundle(t, demos)
	wantNames(t, demos[0].server.Task)
	demos[0].server.WaitEvent(t, namesRefused)
	wantAccepted(t, demos)
	wantOutsiderTrusted(true)
	if log := s.client.Log(); !strings.Contains(log, "roots=3") || strings.Contains(log, "roots=4") {
		t.Error("the plugin's log does not count a root and its issuer as one")
	}
}

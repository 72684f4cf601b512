package ca

import (
	"crypto/x509"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// wantAccepted has Go, OpenSSL and Java judge each demo's files.
func wantAccepted(t *testing.T, demos []demo) {
	t.Helper()
	for _, d := range demos {
		for _, p := range d.programs() {
			chain := p.chain(t)
			wantInOrder(t, d.name+": "+p.Name, chain)
			for whose, bundle := range map[string]string{
				"its own": p.bundle, "its earlier": p.oldBundle, demos[0].name + "'s": demos[0].caller.bundle,
			} {
				if bundle == "" {
					continue
				}
				if err := verifyInGo(chain, bundle); err != nil {
					t.Errorf("%s: Go refuses the chain of %s with %s roots: %v", d.name, p.Name, whose, err)
				}
				if err := verifyInOpenSSL(t, chain, bundle); err != nil {
					t.Errorf("%s: OpenSSL refuses the chain of %s with %s roots: %v", d.name, p.Name, whose, err)
				}
			}
		}
		callFromOpenSSL(t, d)
	}
	t.Run("Java", func(t *testing.T) { callFromJava(t, demos) })
}

func (p *program) chain(t *testing.T) []*x509.Certificate {
	t.Helper()
	chain, err := identity.ParseCertificates([]byte(p.ReadFile(t, "secrets/tls/cert.pem")))
	testkit.Must(t, err)
	return chain
}

func wantInOrder(t *testing.T, whose string, chain []*x509.Certificate) {
	t.Helper()
	for i, issuer := range chain[1:] {
		if chain[i].CheckSignatureFrom(issuer) != nil || slices.ContainsFunc(chain[:i+1], issuer.Equal) {
			t.Errorf("%s: certificate %d of %d (%s) is a repeat, or did not sign the one before it", whose, i+2, len(chain), issuer.Subject)
		}
	}
}

func verifyInGo(chain []*x509.Certificate, bundle string) error {
	options := x509.VerifyOptions{Roots: x509.NewCertPool(), Intermediates: x509.NewCertPool()}
	options.Roots.AppendCertsFromPEM([]byte(bundle))
	options.Intermediates.AppendCertsFromPEM(identity.EncodeCertificates(chain[1:]...))
	_, err := chain[0].Verify(options)
	return err
}

func verifyInOpenSSL(t *testing.T, chain []*x509.Certificate, bundle string) error {
	t.Helper()
	dir := t.TempDir()
	ca, cert := filepath.Join(dir, "ca.pem"), filepath.Join(dir, "cert.pem")
	testkit.Must(t, os.WriteFile(ca, []byte(bundle), 0o600))
	testkit.Must(t, os.WriteFile(cert, identity.EncodeCertificates(chain...), 0o600))
	if out, err := exec.Command("openssl", "verify", "-no-CApath", "-CAfile", ca, "-untrusted", cert, cert).CombinedOutput(); err != nil {
		return fmt.Errorf("%w: %s", err, out)
	}
	return nil
}

const greeting = "/svc/caller, from process"

func callFromOpenSSL(t *testing.T, d demo) {
	t.Helper()
	dir := d.caller.Path("secrets/tls")
	args := []string{"openssl", "s_client", "-quiet", "-verify_return_error", "-connect", d.server.Addr(t, "https"),
		"-no-CApath", "-CAfile", dir + "/ca.pem", "-key", dir + "/key.pem", "-cert", dir + "/cert.pem", "-cert_chain", dir + "/cert.pem"}
	cmd := d.client.Command(t, args...)
	cmd.Stdin = strings.NewReader("GET / HTTP/1.0\r\n\r\n")
	if out, err := cmd.CombinedOutput(); !strings.Contains(string(out), greeting) {
		t.Errorf("%s: OpenSSL's call got no greeting: %v\n%s", d.name, err, out)
	}
}

func callFromJava(t *testing.T, demos []demo) {
	if _, err := exec.LookPath("java"); err != nil && os.Getenv("CI") != "true" {
		t.Skip("needs a JDK")
	}
	args := []string{"java", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData", "testdata/Call.java"}
	for _, d := range demos {
		_, port, err := net.SplitHostPort(d.server.Addr(t, "https"))
		testkit.Must(t, err)
		args = append(args, d.caller.Path("secrets/tls"), port)
	}
	out, err := demos[0].client.Command(t, args...).CombinedOutput()
	if got := strings.Count(string(out), greeting); err != nil || got != len(demos) {
		t.Errorf("%d of %d calls were greeted: %v\n%s", got, len(demos), err, out)
	}
}

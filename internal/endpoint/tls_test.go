package endpoint_test

import (
	"bytes"
	"crypto/x509"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/endpoint"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
)

func save(t *testing.T, dir, name, content string) string {
	t.Helper()
	path := filepath.Join(dir, name)
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestRootsAreReadHoweverTheyWereSaved(t *testing.T) {
	one, two := consultest.NewCA(t).Roots(), consultest.NewCA(t).Roots()
	first, second := string(one.PEM()), string(two.PEM())
	want := x509.NewCertPool()
	want.AddCert(one.Active())
	want.AddCert(two.Active())

	dir := t.TempDir()
	save(t, dir, "1.pem", first)
	save(t, dir, "2.pem", second)
	save(t, dir, "README", "not a certificate")
	paths := map[string]string{"directory": dir}
	for name, content := range map[string]string{
		"Windows":          "\ufeff" + strings.ReplaceAll(first+"\ufeff"+second, "\n", "\r\n"),
		"no final newline": strings.TrimSpace(first) + strings.TrimSpace(second),
		"indented":         first + "  " + strings.ReplaceAll(second, "\n", " \n  "),
		"with comments":    "subject=one\n" + first + "# two\n" + second,
	} {
		paths[name] = save(t, t.TempDir(), "ca.pem", content)
	}
	for name, path := range paths {
		if got, err := (endpoint.TLS{CAFile: path}).ClientConfig(); err != nil || !got.RootCAs.Equal(want) {
			t.Errorf("%s: did not read both roots: %v", name, err)
		}
	}
}

func TestBadTLSFilesAreNamed(t *testing.T) {
	ca, dir := consultest.NewCA(t), t.TempDir()
	set, roots := ca.Bundle("web"), string(ca.Roots().PEM())
	cert, key := save(t, dir, "cert", string(set.ChainPEM())), save(t, dir, "key", string(set.KeyPEM()))
	locked := strings.ReplaceAll(string(set.KeyPEM()), "PRIVATE", "ENCRYPTED PRIVATE")
	lockedTheOldWay := strings.Replace(string(set.KeyPEM()), "-\n", "-\nProc-Type: 4,ENCRYPTED\n\n", 1)
	for want, files := range map[string]endpoint.TLS{
		"old has a passphrase":          {CertFile: cert, KeyFile: save(t, dir, "old", lockedTheOldWay)},
		"read ca_file: open":            {CAFile: dir + "/absent"},
		"holds no certificate":          {CAFile: key},
		"damaged or cut short":          {CAFile: save(t, dir, "cut", roots+roots[:100])},
		"is not in PEM form":            {CAFile: save(t, dir, "empty", "")},
		"has a passphrase":              {CertFile: cert, KeyFile: save(t, dir, "locked", locked)},
		"not a certificate and its key": {CertFile: cert, KeyFile: save(t, dir, "other", string(ca.Bundle("db").KeyPEM()))},
	} {
		if _, err := files.ClientConfig(); err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), dir) {
			t.Errorf("got %v, want %q and the file's path", err, want)
		}
	}
}

func TestClientCertificateFollowsItsFiles(t *testing.T) {
	ca, dir := consultest.NewCA(t), t.TempDir()
	old, renewed := ca.Bundle("old"), ca.Bundle("renewed")
	files := endpoint.TLS{CertFile: save(t, dir, "cert", string(old.ChainPEM())), KeyFile: save(t, dir, "key", string(old.KeyPEM()))}
	settings, err := files.ClientConfig()
	if err != nil {
		t.Fatal(err)
	}
	presents := func(when string, want *identity.Bundle) {
		t.Helper()
		if got, err := settings.GetClientCertificate(nil); err != nil || !bytes.Equal(got.Certificate[0], want.Certificate().Raw) {
			t.Errorf("%s: does not present %s: %v", when, want, err)
		}
	}
	save(t, dir, "cert", string(renewed.ChainPEM()))
	presents("halfway through a renewal", old)
	save(t, dir, "key", string(renewed.KeyPEM()))
	presents("after it", renewed)
}

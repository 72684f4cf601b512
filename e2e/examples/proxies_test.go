package examples_test

import (
	"cmp"
	"crypto/rand"
	"crypto/sha1"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"encoding/base64"
	"os"
	"os/exec"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func testHAProxy(t *testing.T, s stage) {
	const greeting = "200 hello from haproxy"
	task := s.run(t, "haproxy").Task(t, "haproxy")
	as := https(t, task, "edge")

	before := mesh.WaitFor(t, greeting, as(s.caller, ""))
	mesh.WantRefused(t, "a client without a certificate", "", as(s.caller.WithoutCertificate(), ""))
	mesh.WaitFor(t, "403", as(s.stranger, ""))

	s.rotate()
	mesh.WaitForRenewal(t, task, before.Served, greeting, as(s.caller, ""))
	wantNoRestart(t, task)

	config, disguised := s.stranger.TLS(t, "edge"), strangerHoldingCallersID(t, s)
	config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return disguised, nil }
	mesh.WaitFor(t, "403", func() (mesh.Reply, error) { return mesh.Get(task.Addr(t, "https"), config, "") })
}

// strangerHoldingCallersID signs, with the key that the test gave the CA, a
// stranger's certificate that has the caller's ID among its other bytes.
func strangerHoldingCallersID(t *testing.T, s stage) *tls.Certificate {
	t.Helper()
	settings, _, err := s.Consul.Connect().CAGetConfig(nil)
	testkit.Must(t, err)
	keyPEM, _ := settings.Config["PrivateKey"].(string)
	caKey, err := identity.ParseKey([]byte(keyPEM))
	testkit.Must(t, err)

	pair := s.stranger.Task.Certificate(t)
	issuer, err := x509.ParseCertificate(pair.Certificate[1])
	testkit.Must(t, err)
	id := s.caller.Task.Certificate(t).Leaf.URIs[0].String()
	pair.Leaf.ExtraExtensions = []pkix.Extension{{Id: asn1.ObjectIdentifier{2, 999}, Value: append([]byte{0x86, byte(len(id))}, id...)}}
	pair.Certificate[0], err = x509.CreateCertificate(rand.Reader, pair.Leaf, issuer, pair.Leaf.PublicKey, caKey)
	testkit.Must(t, err)
	return &pair
}

func testTraefik(t *testing.T, s stage) {
	traefik, err := exec.LookPath(cmp.Or(os.Getenv("TRAEFIK_BIN"), "traefik"))
	if err != nil {
		t.Fatalf("%v; set TRAEFIK_BIN, as make test-examples does", err)
	}
	digest := sha1.Sum([]byte("secret"))
	mesh.PutVariable(t, s.Cluster, "traefik", "users", "caller:{SHA}"+base64.StdEncoding.EncodeToString(digest[:]))
	login := "Basic " + base64.StdEncoding.EncodeToString([]byte("caller:secret"))

	job := s.run(t, "traefik", "traefik="+s.Install(t, traefik), "backend="+s.Build(t, "example/mtls"), "consul="+s.ConsulAgent.HTTPAddr)
	task := job.Task(t, "traefik")
	as := https(t, task, "traefik")

	const backendSawTraefik = "/svc/traefik, from process"
	before := mesh.WaitFor(t, backendSawTraefik, as(s.caller, login))
	mesh.WantRefused(t, "a client without a certificate", "", as(s.caller.WithoutCertificate(), login))
	mesh.WaitFor(t, "401", as(s.stranger, ""))

	task.Restart(t)
	if after := mesh.WaitFor(t, backendSawTraefik, as(s.caller, login)); !after.Served.Equal(before.Served) {
		t.Error("the restarted Traefik has another certificate, want the one from the driver's record")
	}

	shop := job.Task(t, "shop")
	oldShop := shop.Certificate(t)
	s.rotate()
	shop.WaitLog(t, "(serial "+shop.WaitNewCertificate(t, oldShop).Leaf.SerialNumber.Text(16)+")", 1)
	mesh.WaitForRenewal(t, task, before.Served, backendSawTraefik, as(s.caller, login))
	if restarts := task.State(t).Restarts; restarts != 1 {
		t.Errorf("Traefik restarted %d times, want only the one asked for", restarts)
	}
}

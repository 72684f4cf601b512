package cli

import (
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// $AGENT is a fake Consul, $SERVER serves its service api, and $HOSTILE a certificate
// whose names would rewrite a terminal.
func TestProbeScripts(t *testing.T) {
	serve := func(certificate tls.Certificate) string {
		server := httptest.NewUnstartedServer(http.NotFoundHandler())
		server.TLS, server.Config.ErrorLog = &tls.Config{Certificates: []tls.Certificate{certificate}}, log.New(io.Discard, "", 0)
		server.StartTLS()
		t.Cleanup(server.Close)
		return server.Listener.Addr().String()
	}
	agent := consultest.NewAgent(t)
	api := agent.CA.Bundle("api")
	key, template := api.Leaf().Key, &x509.Certificate{Subject: pkix.Name{CommonName: "a\x1b[2J\n\u202eb"}, DNSNames: []string{"\x1b[2J"}}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	testkit.Must(t, err)
	server, hostile := serve(*api.TLS()), serve(tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key})
	runScripts(t, "probe", testscript.Params{Setup: func(env *testscript.Env) error {
		env.Vars = append(env.Vars, "AGENT="+agent.Addr, "SERVER="+server, "HOSTILE="+hostile)
		return nil
	}})
}

package proxy_test

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	consul "github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/hosts"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/meshtest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/probe"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// wantProbe runs probe as a task, or with nil as nobody, and wants one result with this cause.
func (w *world) wantProbe(t *testing.T, as *cluster.Task, cause probe.Cause, words string, args ...string) {
	t.Helper()
	args = append([]string{w.PluginBinary(t), "probe", "-json"}, args...)
	if as != nil {
		args = append(args, "-state-dir", as.Client.StateDir, "-as", as.AllocID[:8]+"/"+as.Name)
	}
	var stderr strings.Builder
	cmd := w.servers.Command(t, args...)
	cmd.Stderr = &stderr
	out, exit := cmd.Output()
	var report probe.Report
	if err := json.Unmarshal(out, &report); err != nil {
		t.Fatalf("%q: %v: %s%s", args, exit, out, &stderr)
	}
	if len(report.Results) != 1 || report.Results[0].Cause != cause || (exit == nil) != (cause == probe.OK) || (report.Results[0].Fix == "") != (cause == probe.OK) {
		t.Errorf("%q: %v: %s\nwant %s alone", args, exit, out, cause)
	}
	if wantText(t, fmt.Sprint(report), words); strings.Contains(string(out)+stderr.String(), "PRIVATE KEY") {
		t.Errorf("%q shows a key", args)
	}
}

// Each service is broken in one way, and the caller has an intention for every one.
func (w *world) probeCauses(t *testing.T) {
	w.intend(t, "medic", "*", allow)
	w.intend(t, "medic", "p-denied", deny)
	w.intend(t, "*", "p-wildcard", deny)
	at := func(name string, port int) {
		register(t, w.Consul, consul.AgentServiceRegistration{Name: name, Port: port})
	}
	serving := func(name string, cert tls.Certificate, change func(*tls.Config), handle func(net.Conn)) {
		config := &tls.Config{Certificates: []tls.Certificate{cert}}
		if change != nil {
			change(config)
		}
		at(name, meshtest.Serve(tls.NewListener(testkit.Listen(t), config), handle).Port())
	}
	greet, stranger := meshtest.Greet("hello"), meshtest.NewCA(t, "11111111-2222-3333-4444-555555555555.consul")

	well := w.serve(t, w.servers, "p-well", "")
	w.serve(t, w.servers, "p-denied", "")
	w.instance(t, consul.AgentServiceRegistration{Name: "p-wildcard"})
	w.instance(t, consul.AgentServiceRegistration{Name: "p-critical", Check: &consul.AgentServiceCheck{TTL: "1h", Status: consul.HealthCritical}})
	cluster.Until(t, "the catalog to have the check", func() bool {
		checks, _, _ := w.Consul.Health().Checks("p-critical", nil)
		return len(checks) > 0
	})
	at("p-dead", cluster.FreePort(t))
	at("p-plain", meshtest.ServeHTTP(t, testkit.Listen(t), http.NotFound).Port())
	at("p-mixed-up", well.port)
	serving("p-old", w.ca.Service(t, "p-old"), func(c *tls.Config) { c.MinVersion, c.MaxVersion = tls.VersionTLS10, tls.VersionTLS11 }, greet)
	serving("p-foreign", stranger.Service(t, "p-foreign"), nil, greet)
	serving("p-expired", w.ca.Leaf(t, time.Now().Add(-time.Minute), w.ca.ID("p-expired")), nil, greet)
	serving("p-forged", meshtest.NewCA(t, w.ca.TrustDomain).Service(t, "p-forged"), nil, greet)
	serving("p-curt", w.ca.Service(t, "p-curt"), nil, func(conn net.Conn) { _ = conn.(*tls.Conn).HandshakeContext(t.Context()) })
	serving("p-stale", w.ca.Service(t, "p-stale"), func(c *tls.Config) {
		c.ClientAuth, c.ClientCAs = tls.RequireAndVerifyClientCert, x509.NewCertPool()
		c.ClientCAs.AddCert(stranger.Root)
	}, greet)

	// It has no proxy, like a program that reads the files.
	medic := w.runGroup(t, w.servers, "medic", w.leafTask(t, "certs", "medic", "", "")).Task(t, "certs")
	medic.WaitRunning(t)
	byName := fmt.Sprint("localhost:", well.port)
	for _, c := range []struct {
		target string
		cause  probe.Cause
		words  string
	}{
		{"p-well", probe.OK, "medic -> *"},
		{"p-unknown", probe.NoInstance, "no such service is registered"},
		{"p-critical", probe.NoInstance, "none of its 1 registered instances"},
		{"p-dead", probe.Unreachable, "nothing listens there"},
		{"p-plain", probe.NotTLS, "does not answer in TLS"},
		{"p-old", probe.HandshakeFailed, "TLS 1.2 or later"},
		{"p-foreign", probe.OtherTrustDomain, stranger.TrustDomain},
		{"p-expired", probe.Expired, "expired at"},
		{"p-forged", probe.Untrusted, "send all of cert.pem"},
		{"p-mixed-up", probe.WrongIdentity, `it is service "p-well"`},
		{byName, probe.WrongName, `"p-well.service.consul"`},
		{"p-stale", probe.CertificateRefused, "ca.pem"},
		{"p-denied", probe.Denied, "medic -> p-denied"},
		{"p-wildcard", probe.Denied, "* -> p-wildcard"},
		{"p-curt", probe.Closed, "after the handshake"},
	} {
		w.wantProbe(t, medic, c.cause, c.words, c.target)
	}
	w.wantProbe(t, medic, probe.OK, "", "-service", "p-well", byName)
	w.wantProbe(t, nil, probe.CertificateRefused, "pass -as", "p-well")
	w.wantProbe(t, nil, probe.Expired, "", "p-expired")

	t.Log("-as is not for other users")
	binary := w.Install(t, w.PluginBinary(t))
	out, err := w.servers.Command(t, "setpriv", "--reuid=65534", "--regid=65534", "--clear-groups",
		binary, "probe", "-state-dir", w.servers.StateDir, "-as", medic.AllocID, "p-well").CombinedOutput()
	if wantText(t, string(out), "as root"); err == nil {
		t.Errorf("nobody could probe as a task: %s", out)
	}
}

// The caller is a sidecar under the agent issuer, and the fix is run as it is printed.
func (w *world) probeFromBridge(t *testing.T) {
	w.reachable(t, "p-far")
	loopback := w.instance(t, consul.AgentServiceRegistration{Name: "p-loopback"})
	job := w.runGroup(t, w.agent, "patient", sidecar("patient", upstreams("p-far", 9000), "")+script("patient", "exec sleep 1000", ""))
	proxy := job.Task(t, "connect-proxy-patient")
	proxy.WaitRunning(t)

	w.wantProbe(t, proxy, probe.Unreachable, "not only on loopback", local(loopback.Port()))
	w.wantProbe(t, proxy, probe.Denied, "consul intention create -allow patient p-loopback", fmt.Sprint(hosts.Address, ":", loopback.Port()))
	const fix = "consul intention create -allow patient p-far"
	w.wantProbe(t, proxy, probe.Denied, fix, "p-far")
	waitRefused(t, inside(t, proxy, 9000))
	testkit.Must(t, w.ConsulAgent.Command(t, append([]string{cluster.ConsulBinary(t)}, strings.Fields(fix)[1:]...)...).Run())
	waitReaches(t, inside(t, proxy, 9000), "p-far")
	w.wantProbe(t, proxy, probe.OK, "patient -> p-far", "p-far")
}

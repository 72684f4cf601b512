package examples_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"slices"
	"strings"
	"testing"

	consul "github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// testServer is for a recipe that admits the caller by its SPIFFE ID.
func testServer(t *testing.T, s stage, recipe, service string) *cluster.Task {
	greeting := "200 hello from " + recipe
	task := s.run(t, recipe).Task(t, "server")
	as := https(t, task, service)

	before := mesh.WaitFor(t, greeting, as(s.caller, ""))
	mesh.WantRefused(t, "a client without a certificate", "", as(s.caller.WithoutCertificate(), ""))
	mesh.WaitFor(t, "403 forbidden", as(s.stranger, ""))

	s.rotate()
	mesh.WaitForRenewal(t, task, before.Served, greeting, as(s.caller, ""))
	wantNoRestart(t, task)
	return task
}

func testPython(t *testing.T, s stage) { testScript(t, s, "python", "quotes") }
func testNode(t *testing.T, s stage)   { testScript(t, s, "node", "search") }

func testScript(t *testing.T, s stage, recipe, service string) {
	task := testServer(t, s, recipe, service)
	s.wantReloadCheckOK(t, task)
	if events := task.Events(t, "killed"); len(events) > 0 {
		t.Error(events[0].DisplayMessage)
	}
}

func testJava(t *testing.T, s stage) {
	task := testServer(t, s, "java", "ledger")
	roots := s.Roots(t).Roots
	trusted := listedByJava(t, task.Path("secrets/tls/truststore.p12"))
	if len(trusted) != len(roots) || len(roots) < 2 {
		t.Errorf("Java sees %d of Consul's %d roots, want all of several", len(trusted), len(roots))
	}
	for _, root := range roots {
		if !slices.Contains(trusted, strings.TrimSpace(root.RootCertPEM)) {
			t.Errorf("Java does not see root %s", root.ID)
		}
	}
	if got, want := len(listedByJava(t, task.Path("secrets/tls/keystore.p12"))), len(task.Certificate(t).Certificate); got != want || want < 2 {
		t.Errorf("Java sees a chain of %d, want all %d with the cross-signed certificate", got, want)
	}
}

// listedByJava returns each certificate that keytool finds in a store, as PEM.
func listedByJava(t *testing.T, store string) (listed []string) {
	t.Helper()
	out, err := exec.Command("keytool", "-list", "-rfc", "-storepass", "changeit", "-keystore", store).CombinedOutput()
	if err != nil {
		t.Fatalf("keytool: %v: %s", err, out)
	}
	certs, err := identity.ParseCertificates(out)
	testkit.Must(t, err)
	for _, cert := range certs {
		listed = append(listed, strings.TrimSpace(string(identity.EncodeCertificates(cert))))
	}
	return listed
}

func testNative(t *testing.T, s stage) {
	for source, action := range map[string]consul.IntentionAction{"*": consul.IntentionActionDeny, "caller": consul.IntentionActionAllow} {
		//nolint:staticcheck // its successor needs Consul 1.9
		_, _, err := s.Consul.Connect().IntentionCreate(&consul.Intention{
			SourceName: source, DestinationName: "greeter", SourceType: consul.IntentionSourceConsul, Action: action,
		}, nil)
		testkit.Must(t, err)
	}
	backend := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "welcome") }))
	defer backend.Close()
	proxy := func(service string, args ...string) {
		s.Spawn(t, "proxy-"+service, cluster.Host{}, append([]string{cluster.ConsulBinary(t), "connect", "proxy", "-service", service}, args...)...)
	}
	task := s.run(t, "native", "program="+s.Build(t, "example/native"), "consul="+s.ConsulAgent.HTTPAddr).Task(t, "greeter")
	upstreamPort := cluster.FreePort(t)
	proxy("backend", "-service-addr", backend.Listener.Addr().String(), "-listen", fmt.Sprintf("127.0.0.1:%d", cluster.FreePort(t)), "-register")
	proxy("caller", "-upstream", fmt.Sprintf("greeter:%d", upstreamPort))

	const greeting = "/svc/caller; backend says: welcome"
	throughProxies := plainHTTP(fmt.Sprintf("127.0.0.1:%d", upstreamPort))
	address := task.Addr(t, "mesh")
	as := func(peer mesh.Peer) mesh.Call {
		return func() (mesh.Reply, error) { return mesh.Get(address, peer.TLS(t, "greeter"), "") }
	}
	mesh.WaitFor(t, greeting, throughProxies)
	before := mesh.WaitFor(t, greeting, as(s.caller))
	mesh.WantRefused(t, "a client without a certificate", "", as(s.caller.WithoutCertificate()))
	mesh.WantRefused(t, "a service that intentions deny", "", as(s.stranger))
	task.WaitLog(t, "caller-2 may not call", 1)

	s.rotate()
	mesh.WaitForRenewal(t, task, before.Served, greeting, as(s.caller))
	mesh.WaitFor(t, greeting, throughProxies)
	wantNoRestart(t, task)
}

package servers

import (
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"slices"
	"strings"
	"testing"

	consul "github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestCoreEachTaskHasItsOwnKey(t *testing.T) {
	c := share(t)
	token := c.ServiceToken(t, "twin").SecretID
	task, first := job{id: "twin-1", service: "twin", token: token}.start(t, c)
	_, second := job{id: "twin-2", service: "twin", token: token}.start(t, c)
	if sameKey(first, second) {
		t.Error("two tasks of one service and token hold the same key")
	}
	if want := []string{"twin.service.consul", "twin.service.dc1.consul"}; !slices.Equal(first.DNSNames, want) {
		t.Errorf("the names are %q, want %q", first.DNSNames, want)
	}
	renew(t, c, task)
}

func TestEveryKeyTypeIsSigned(t *testing.T) {
	c := share(t)
	token := c.ServiceToken(t, "keys").SecretID
	for keyType, want := range map[string]string{"ec384": "(384 bit)", "rsa2048": "(2048 bit)"} {
		task, _ := job{id: keyType, service: "keys", token: token, config: fmt.Sprintf("key_type = %q", keyType)}.start(t, c)
		out, err := exec.Command("openssl", "x509", "-noout", "-text", "-in", task.Path("secrets/tls/cert.pem")).CombinedOutput()
		if err != nil || !strings.Contains(string(out), want) {
			t.Errorf("key_type %s: want %s in (%v)\n%s", keyType, want, err, out)
		}
	}
}

// mtls returns the config of a task that runs the example program.
func mtls(t *testing.T, c *cluster.Cluster, mode string, port int, peer string) string {
	return fmt.Sprintf(`command = %q
args = [%q, "127.0.0.1:%d", "-peer", %q, "-every", "200ms"]
change_mode = "signal"`, c.Build(t, "example/mtls"), mode, port, peer)
}

func TestStockCurlVerifiesTheServiceName(t *testing.T) {
	c := share(t)
	token, port := c.ServiceToken(t, "web", "curl").SecretID, cluster.FreePort(t)
	web, _ := job{id: "web", service: "web", token: token, config: mtls(t, c, "-listen", port, "curl")}.start(t, c)
	caller, _ := job{id: "curl", service: "curl", token: token}.start(t, c)
	web.WaitLog(t, "listening", 1)

	curl := func(name string) ([]byte, error) {
		return c.Client.Command(t, "curl", "--disable", "--silent", "--show-error",
			"--cacert", caller.Path("secrets/tls/ca.pem"), "--cert", caller.Path("secrets/tls/combined.pem"),
			"--resolve", fmt.Sprintf("%s:%d:127.0.0.1", name, port), fmt.Sprintf("https://%s:%d", name, port)).CombinedOutput()
	}
	for _, name := range []string{"web.service.consul", "web.service.dc1.consul"} {
		if out, err := curl(name); err != nil || !strings.Contains(string(out), "/svc/curl") {
			t.Errorf("curl to %s: %v: %s", name, err, out)
		}
	}
	const notVerified = 60
	out, err := curl("db.service.consul")
	if exit, ok := errors.AsType[*exec.ExitError](err); !ok || exit.ExitCode() != notVerified {
		t.Errorf("curl to another service's name: %v: %s", err, out)
	}
}

func TestConsulsProxyDialsOurCertificate(t *testing.T) {
	c := share(t)
	port, upstream := cluster.FreePort(t), cluster.FreePort(t)
	job{id: "native", service: "native", token: c.ServiceToken(t, "native").SecretID, config: mtls(t, c, "-listen", port, "front")}.start(t, c)
	testkit.Must(t, c.Consul.Agent().ServiceRegister(&consul.AgentServiceRegistration{
		Name: "native", Address: "127.0.0.1", Port: port, Connect: &consul.AgentServiceConnect{Native: true},
	}))
	c.Spawn(t, "proxy-out", cluster.Host{}, cluster.ConsulBinary(t), "connect", "proxy",
		"-service", "front", "-upstream", fmt.Sprint("native:", upstream))

	cluster.Eventually(t, "a reply through the proxy", func() error {
		out, err := c.Client.Command(t, "curl", "--disable", "--silent", "--show-error", fmt.Sprint("http://127.0.0.1:", upstream)).CombinedOutput()
		if !strings.Contains(string(out), "/svc/front") {
			return fmt.Errorf("%s (%w)", out, err)
		}
		return nil
	})
}

func TestConsulsProxyAdmitsOurCertificateByIntention(t *testing.T) {
	c := share(t)
	backend := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "from behind") }))
	defer backend.Close()
	port := cluster.FreePort(t)
	proxy := c.Spawn(t, "proxy-in", cluster.Host{}, cluster.ConsulBinary(t), "connect", "proxy",
		"-service", "back", "-service-addr", backend.Listener.Addr().String(), "-listen", fmt.Sprint("127.0.0.1:", port))
	task, _ := job{id: "dialer", service: "dialer", token: c.ServiceToken(t, "dialer").SecretID, config: mtls(t, c, "-call", port, "back")}.start(t, c)

	cluster.Eventually(t, "the proxy to refuse a caller with no intention", func() error {
		if !strings.Contains(proxy.Log(), "authz") {
			return errors.New("its log names no refusal")
		}
		return nil
	})
	if strings.Contains(task.Stdout(), "from behind") {
		t.Error("the caller got through with no intention")
	}
	out, err := proxy.Command(t, cluster.ConsulBinary(t), "intention", "create", "dialer", "back").CombinedOutput()
	if err != nil {
		t.Fatalf("create the intention: %v: %s", err, out)
	}
	task.WaitLog(t, "reply: from behind", 1)
}

func serviceOf(cert *x509.Certificate) string {
	_, service, _ := strings.Cut(cert.URIs[0].Path, "/svc/")
	return service
}

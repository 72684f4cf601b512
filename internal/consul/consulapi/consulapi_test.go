package consulapi

import (
	"crypto/tls"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/endpoint"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func newClient(t *testing.T, agent endpoint.Endpoint) *Agent {
	t.Helper()
	client, err := New(agent)
	if err != nil {
		t.Fatal(err)
	}
	return client
}

func readRoots(client *Agent, token string) error {
	_, _, err := client.Connect().CARoots(&api.QueryOptions{Token: token})
	return err
}

func writeFile(t *testing.T, path, content string) {
	t.Helper()
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
}

func TestOnlyTheChosenTokenIsSent(t *testing.T) {
	file := filepath.Join(t.TempDir(), "token")
	t.Setenv("CONSUL_HTTP_TOKEN", "borrowed")
	t.Setenv("CONSUL_HTTP_TOKEN_FILE", file+".missing")
	a := consultest.NewAgent(t)
	expect := func(client *Agent, override, want string) {
		t.Helper()
		if err := readRoots(client, override); err != nil {
			t.Fatal(err)
		}
		if sent := a.Requests(""); sent[len(sent)-1].Token != want {
			t.Errorf("sent the token %q, want %q", sent[len(sent)-1].Token, want)
		}
	}
	expect(newClient(t, endpoint.Endpoint{Address: "http://" + a.Addr}), "", "")

	client := newClient(t, endpoint.Endpoint{Address: "http://" + a.Addr, TokenFile: file})
	expect(client, "task", "task")
	if err := readRoots(client, ""); err == nil || !strings.Contains(err.Error(), "token_file") {
		t.Errorf("a missing token file gave %v", err)
	}
	for _, token := range []string{"first", "second"} {
		writeFile(t, file, token+"\n")
		expect(client, "", token)
	}
}

func TestTLSFilesAreReadForEachConnection(t *testing.T) {
	t.Parallel()
	ca := consultest.NewCA(t)
	listener := testkit.Listen(t)
	a := consultest.NewAgentOn(t, tls.NewListener(listener, ca.MutualTLS("127.0.0.1")))
	files := ca.TLSFiles()
	client := newClient(t, endpoint.Endpoint{Address: "https://" + a.Addr, TLS: files})

	writeFile(t, files.CAFile, string(consultest.NewCA(t).Roots().PEM()))
	if err := readRoots(client, "secret"); err == nil || len(a.Requests("")) > 0 {
		t.Errorf("a request reached an agent of another CA: %v", err)
	}
	writeFile(t, files.CAFile, string(ca.Roots().PEM()))
	if err := readRoots(client, ""); err != nil {
		t.Error(err)
	}
}

func TestRedirectIsNotFollowed(t *testing.T) {
	t.Parallel()
	a := consultest.NewAgent(t)
	server := httptest.NewServer(http.RedirectHandler("http://"+a.Addr+"/v1/connect/ca/roots", http.StatusTemporaryRedirect))
	defer server.Close()
	err := readRoots(newClient(t, endpoint.Endpoint{Address: server.URL}), "secret")
	if err == nil || len(a.Requests("")) > 0 {
		t.Errorf("the token followed a redirect: %v", err)
	}
}

func TestErrorHoldsNoTokenAndIsShort(t *testing.T) {
	t.Parallel()
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		http.Error(w, strings.Repeat(r.URL.Path+" refused for "+r.Header.Get(tokenHeader)+". ", 1000), http.StatusBadGateway)
	}))
	defer server.Close()
	text := readRoots(newClient(t, endpoint.Endpoint{Address: server.URL + "/prefix/", Token: "hunter2"}), "").Error()
	if strings.Contains(text, "hunter") || len(text) > 2*maxErrorText || !strings.Contains(text, "/prefix/v1/connect/ca/roots refused") {
		t.Errorf("the error has %d bytes and begins %.200q", len(text), text)
	}
}

package nomadapi

import (
	"encoding/json"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"

	"github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/endpoint"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// echo answers with all that could identify the caller.
func echo(w http.ResponseWriter, r *http.Request) {
	_ = json.NewEncoder(w).Encode(r.Header.Get(tokenHeader) + r.Header.Get("Authorization") + r.URL.RawQuery)
}

func newClient(t *testing.T, agent endpoint.Endpoint) *api.Client {
	t.Helper()
	client, err := New(agent)
	testkit.Must(t, err)
	return client
}

func wantSent(t *testing.T, client *api.Client, options *api.QueryOptions, want string) {
	t.Helper()
	var got string
	if _, err := client.Raw().Query("/v1/echo", &got, options); err != nil || got != want {
		t.Errorf("the agent saw %q (%v), want %q", got, err, want)
	}
}

func TestNothingComesFromTheEnvironment(t *testing.T) {
	for _, name := range []string{"NOMAD_TOKEN", "NOMAD_REGION", "NOMAD_NAMESPACE", "NOMAD_HTTP_AUTH", "NOMAD_CACERT"} {
		t.Setenv(name, "borrowed")
	}
	agent := httptest.NewServer(http.HandlerFunc(echo))
	defer agent.Close()
	wantSent(t, newClient(t, endpoint.Endpoint{Address: agent.URL}), nil, "")
	if _, err := New(endpoint.Endpoint{}); err == nil {
		t.Error("an empty address was filled in")
	}
}

func TestTheTokenFileIsReadForEachRequest(t *testing.T) {
	agent := httptest.NewServer(http.HandlerFunc(echo))
	defer agent.Close()
	file := filepath.Join(t.TempDir(), "token")
	client := newClient(t, endpoint.Endpoint{Address: agent.URL, TokenFile: file})
	wantSent(t, client, &api.QueryOptions{AuthToken: "own"}, "own")
	for _, token := range []string{"first", "second"} {
		testkit.Must(t, os.WriteFile(file, []byte(token+"\r\n"), 0o600))
		wantSent(t, client, nil, token)
	}
}

func TestTLSAndUnixSockets(t *testing.T) {
	secure := httptest.NewTLSServer(http.HandlerFunc(echo))
	defer secure.Close()
	caFile := filepath.Join(t.TempDir(), "ca.pem")
	testkit.Must(t, os.WriteFile(caFile, identity.EncodeCertificates(secure.Certificate()), 0o600))
	wantSent(t, newClient(t, endpoint.Endpoint{Address: secure.URL, Token: "t", TLS: endpoint.TLS{CAFile: caFile}}), nil, "t")
	if _, err := newClient(t, endpoint.Endpoint{Address: secure.URL}).Status().Leader(); err == nil {
		t.Error("an agent with an unknown CA was trusted")
	}

	socket := filepath.Join(t.TempDir(), "s")
	listener, err := net.Listen("unix", socket)
	testkit.Must(t, err)
	local := &httptest.Server{Listener: listener, Config: &http.Server{Handler: http.HandlerFunc(echo)}}
	local.Start()
	defer local.Close()
	wantSent(t, newClient(t, endpoint.Endpoint{Address: "unix://" + socket, Token: "t"}), nil, "t")
}

func TestRedirectsAreNotFollowed(t *testing.T) {
	other := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { t.Error("the token went to another address") }))
	defer other.Close()
	agent := httptest.NewServer(http.RedirectHandler(other.URL, http.StatusTemporaryRedirect))
	defer agent.Close()
	if _, err := newClient(t, endpoint.Endpoint{Address: agent.URL, Token: "t"}).Status().Leader(); err == nil || Denied(err) {
		t.Errorf("got %v, want an error that is no denial", err)
	}
}

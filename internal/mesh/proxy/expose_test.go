package proxy

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/address"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/meshtest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestExposeServesExactlyItsPath(t *testing.T) {
	t.Parallel()
	program := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, "saw ", r.RequestURI, r.Header) }))
	defer program.Close()
	n := newNode(t, meshtest.NewCA(t, "td.consul"), "web")
	at, other, to := n.listen(address.Loopback), n.listen(address.Loopback), addressOf(program.Listener)
	n.snapshot.Listeners.Exposed = []mesh.Expose{
		{Listen: at, Path: "/health", To: to}, {Listen: at, Path: "/down", To: address.Address{Socket: "alloc/none"}}, {Listen: other, Path: "/metrics", To: to},
	}
	n.update()
	p := pair{client: n, dial: meshtest.TCP(at.String())}
	for range 2 * maxExposedConnections {
		p.connect() // silent callers do not lock a check out
	}
	for request, want := range map[string]string{
		"GET /health":          "200 saw /healthmap[Connection:[close]]",
		"GET /health?deep=1":   "200 saw /health?deep=1map[Connection:[close]]",
		"GET /down":            "503",
		"GET /metrics":         "404",
		"GET /health/":         "404",
		"GET /health/../admin": "404",
		"GET /%68ealth":        "404",
		"GET http://a/health":  "200 saw /healthmap",
		"OPTIONS *":            "404",
		"CONNECT /health":      "403",
		"GET /health|Connection: upgrade\r\nUpgrade: websocket":                        "403",
		"GET /health|Connection: upgrade\r\nUpgrade: h2c":                              "200 saw /healthmap[Connection:[close]]",
		"GET /health|X-Forwarded-Client-Cert: URI=a\r\nx_forwarded_client_cert: URI=a": "200 saw /healthmap[Connection:[close]]",
	} {
		line, headers, _ := strings.Cut(request, "|")
		conn := p.connect()
		fmt.Fprintf(conn, "%s HTTP/1.1\r\n%s\r\n\r\n", line, strings.TrimSpace("Host: a\r\n"+headers))
		response, err := http.ReadResponse(bufio.NewReader(conn), nil)
		testkit.Must(t, err)
		body, _ := io.ReadAll(response.Body)
		testkit.Must(t, response.Body.Close())
		if got := fmt.Sprint(response.StatusCode, " ", string(body)); !strings.HasPrefix(got, want) {
			t.Errorf("%q got %q, want %q", request, got, want)
		}
	}
}

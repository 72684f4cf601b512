package proxy

import (
	"bufio"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/httprule"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/meshtest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestEachRequestIsJudged(t *testing.T) {
	eachVersion(t, func(t *testing.T, s *site) {
		program := s.serve(meshtest.Named("db"))
		s.permit()
		s.want("POST /a", "403 RBAC: access denied: no permission of the intention web -> db allows it…inbound proxy of db")
		if program.Accepted.Load() > 0 {
			t.Error("the program was dialled for a denied caller")
		}

		s.permit(prefix(mesh.Deny, "/api/admin"), prefix(mesh.Allow, "/api"))
		s.want("GET /api/a?b", "200 db /api/a?b")
		denied := s.want("GET /api/admin?token=secret", "403 RBAC: access denied: permission 1 of the intention web -> db denies it")
		if got := denied.Header.Get("Proxy-Status"); got != `"inbound proxy of db"; error=http_request_denied` {
			t.Errorf("Proxy-Status is %s", got)
		}
		s.services[0].awaitLog("GET /api/admin: permission 1")
		grpc := s.want("POST /other", "200 ", "Content-Type: application/grpc+proto")
		if message, _ := url.PathUnescape(grpc.Header.Get("Grpc-Message")); grpc.Header.Get("Grpc-Status") != "7" || grpc.Body != "" || !strings.HasPrefix(message, "RBAC") {
			t.Errorf("a gRPC call got %v", grpc.Header)
		}
		if counted := s.counted(); counted.Classes != [5]uint64{0, 1, 0, 3, 0} || counted.Denied+counted.Failed != 0 {
			t.Errorf("the caller's proxy counted %+v", counted)
		}
		until(t, "three denials", func() bool { return s.services[0].report().Inbound.Requests.Denied == 3 })
	})
}

func TestNewDenyCutsItsStreamsAndNoOthers(t *testing.T) {
	eachVersion(t, func(t *testing.T, s *site) {
		s.serve(upgrade)
		s.permit(prefix(mesh.Allow, "/"))
		kept, cut, grpc := s.openStream("POST /kept"), s.openStream("POST /cut"), s.openStream("POST /cut", "Content-Type: application/grpc")
		keptSocket, cutSocket := newWire(t, s.dial).send("GET /kept"+askWebSocket), newWire(t, s.dial).send("GET /cut"+askWebSocket)
		wantReply(t, keptSocket.reply(), "101")
		wantReply(t, cutSocket.reply(), "101")

		s.permit(prefix(mesh.Allow, "/kept"))
		if _, err := io.ReadAll(cut.response.Body); err == nil {
			t.Error("the denied stream ended as a whole one")
		}
		if _, err := io.ReadAll(cutSocket.reader); err == nil || strings.Contains(err.Error(), "timeout") {
			t.Errorf("the denied WebSocket ended with %v", err)
		}
		_, err := io.ReadAll(grpc.response.Body)
		if status := grpc.response.Trailer.Get("Grpc-Status"); s.protocol.IsHTTP2() && status != "7" || err == nil && status == "" {
			t.Errorf("the gRPC stream ended with %v and %v", err, grpc.response.Trailer)
		}
		testkit.Must(t, kept.ping())
		testkit.Must(t, keptSocket.echoes())

		t.Log("a caller that is denied altogether loses its idle connections too")
		s.permit()
		until(t, "its connections to be closed", func() bool { return s.services[0].open.Load() == 0 })
	})
}

func TestDenyCutsACallerThatIsNotReading(t *testing.T) {
	eachVersion(t, func(t *testing.T, s *site) {
		s.serve(meshtest.Flood)
		s.direct("web").HTTP(t, s.isHTTP2()).Stall(t, 1, "GET /", false)
		s.permit(prefix(mesh.Allow, "/other"))
		until(t, "the request to end", func() bool { return s.services[0].report().Inbound.Requests.Open == 0 })
	})
}

// The program is as lenient as any: it decodes, merges and resolves a path.
func TestNothingGetsPastARule(t *testing.T) {
	t.Parallel()
	s := newSite(t, "http")
	s.serve(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, r.Method, " ", r.Host, r.RequestURI, r.Header["X-Role"])
	})
	header := func(action mesh.Action, name string, text httprule.Text) mesh.Permission {
		return mesh.Permission{Action: action, Match: httprule.Match{Headers: []httprule.Field{{Name: httprule.HeaderName(name), Text: text}}}}
	}
	s.permit(
		prefix(mesh.Deny, "/public/admin"), mesh.Permission{Action: mesh.Deny, Match: httprule.Match{Methods: []string{"DELETE"}}},
		header(mesh.Deny, "x-role", httprule.Text{Exact: "root"}), header(mesh.Deny, "Host", httprule.Text{Exact: "internal"}),
		prefix(mesh.Allow, "/public"), header(mesh.Allow, "x-role", httprule.Text{Exact: "guest"}),
	)
	for request, want := range map[string]string{
		"GET /public/a%2Fb//c;d?/../admin":                            "200 GET db/public/a%2Fb//c;d?/../admin",
		"GET /secret/../%70ublic":                                     "200 GET db/public[",
		"GET /public/../secret":                                       "403",
		"GET /public/%2e%2E/secret":                                   "403",
		`GET /public\..\secret`:                                       "403",
		"GET /public/..%2fsecret":                                     "403",
		"GET /public/..%5csecret":                                     "403",
		"GET /public/..;/secret":                                      "403",
		"GET /public/%61dmin":                                         "403",
		"GET /public/./admin":                                         "403",
		"GET /public//admin":                                          "403",
		"GET /public%2Fadmin":                                         "403",
		"GET /public;a/admin":                                         "403",
		"GET /public#/../secret":                                      "400",
		"GET /public%00/../x":                                         "400",
		"GET /public/%%32e":                                           "400",
		"GET http://db/public/admin":                                  "403",
		"GET http://internal/public":                                  "403",
		"GET http://INTERNAL/public":                                  "403",
		"GET http://other?/public":                                    "403",
		"GET http://other/public?a":                                   "200 GET other/public?a",
		"delete /public":                                              "403",
		"CONNECT db:80":                                               "403",
		"GET /public|X-ROLE:  root ":                                  "403",
		"GET /public|X-Role: a|X-Role: root":                          "403",
		"GET /secret|X-Role: guest":                                   "200 GET db/secret[guest]",
		"GET /secret|X-Role: guest|X-Role: b":                         "403",
		"GET /secret|X-Role: guest|Connection: x-role":                "403",
		"GET /public|X-Role: root|Connection: X-Role":                 "200 GET db/public[]",
		"POST /public|Content-Length: 1|Content-Length: 2":            "400",
		"POST /public|Content-Length: +1":                             "400",
		"POST /public|Transfer-Encoding: chunked, identity":           "501",
		"POST /public|Transfer-Encoding : chunked":                    "400",
		"GET /public|Connection: Upgrade|Upgrade: h2c|X-Role: caller": "200 GET db/public[caller]",
	} {
		line, headers, _ := strings.Cut(request+"|", "|")
		t.Run(request, func(t *testing.T) {
			wantReply(t, newWire(t, s.direct("web")).send(line+" HTTP/1.1|Host: db|"+headers+"|").reply(), want)
		})
	}

	t.Log("with no deny before it, an allow must hold by itself")
	s.permit(prefix(mesh.Allow, "/public"))
	s.want("GET /public/a%2Fb", "200")
	s.want("GET /public/..%2Fsecret", "403")
}

// The program takes every line that looks like a request for one, until it is told to close.
func TestNoRequestIsSmuggled(t *testing.T) {
	t.Parallel()
	s := newSite(t, "http")
	var smuggled atomic.Int64
	program := s.serveRaw(func(conn net.Conn, reader *bufio.Reader) {
		for closing, inRequest := false, false; ; {
			line, err := reader.ReadString('\n')
			switch line = strings.TrimSpace(line); {
			case err != nil:
				return
			case strings.Contains(line, "/secret"), strings.Contains(line, "h2c"):
				smuggled.Add(1)
			case strings.HasSuffix(line, " HTTP/1.1"):
				inRequest = true
			case line == "Connection: close":
				closing = true
			case line == "" && inRequest:
				inRequest = false
				if _, _ = io.WriteString(conn, "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"); closing {
					return
				}
			}
		}
	})
	s.permit(prefix(mesh.Allow, "/public"))
	const inner = "GET /secret HTTP/1.1|Host: db||"
	size := len(inner) + 3
	for _, outer := range []string{
		fmt.Sprintf("GET /public HTTP/1.1|Host: db|Content-Length: %d||%s", size, inner),
		fmt.Sprintf("POST /public HTTP/1.1|Host: db|Content-Length: 4|Transfer-Encoding: chunked||%x|%s|0||", size, inner),
		fmt.Sprintf("POST /public HTTP/1.1|Host: db|Content-Length: %d|Transfer-Encoding: chunked||0||%s", size+5, inner),
		fmt.Sprintf("POST /public HTTP/1.1|Host: db|Content-Length: %d|Connection: Content-Length||%s", size, inner),
		"POST /public HTTP/1.0|Connection: keep-alive|Transfer-Encoding: chunked||" + inner,
		"GET /public" + askWebSocket + inner,
		"GET /public HTTP/1.1|Host: db|Connection: Upgrade, HTTP2-Settings|Upgrade: h2c|HTTP2-Settings: AAMA||" + inner,
	} {
		w := newWire(t, s.direct("web")).send(outer + "GET /last HTTP/1.1|Host: db|Connection: close||")
		wantReply(t, w.reply(), "200")
		_, _ = io.Copy(io.Discard, w.reader)
	}

	t.Log("HTTP/2 can spell what HTTP/1 cannot")
	for _, fields := range [][2]string{{"GET /secret?", "/public"}, {"GET", "/public HTTP/1.1 /secret"}} {
		w := newWire(t, s.direct("web")).send(http2.ClientPreface)
		var block strings.Builder
		encoder, framer := hpack.NewEncoder(&block), http2.NewFramer(w, w.reader)
		for name, value := range map[string]string{":method": fields[0], ":path": fields[1], ":scheme": "http", ":authority": "db"} {
			testkit.Must(t, encoder.WriteField(hpack.HeaderField{Name: name, Value: value}))
		}
		testkit.Must(t, framer.WriteSettings())
		testkit.Must(t, framer.WriteHeaders(http2.HeadersFrameParam{StreamID: 1, BlockFragment: []byte(block.String()), EndStream: true, EndHeaders: true}))
		for framer.ReadMetaHeaders = hpack.NewDecoder(4096, nil); ; {
			frame, err := framer.ReadFrame()
			testkit.Must(t, err)
			if head, ok := frame.(*http2.MetaHeadersFrame); ok {
				if head.PseudoValue("status") != "400" {
					t.Errorf("%q got %v", fields, head.Fields)
				}
				break
			}
		}
	}
	s.services[0].programs.keep(mesh.Listeners{})
	if until(t, "the program to have read all", func() bool { return program.Open.Load() == 0 }); smuggled.Load() > 0 {
		t.Errorf("the program saw %d smuggled lines", smuggled.Load())
	}
}

func TestMeshEntrysSettingsApply(t *testing.T) {
	t.Parallel()
	s := newSite(t, "http")
	s.serve(func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.RequestURI, r.Header) })
	n := s.services[0]
	n.snapshot.HTTP = mesh.HTTPSettings{HideCaller: true, Normalization: httprule.Normalization{
		MergeSlashes: true, EscapedSlashes: httprule.Redirect, Underscores: httprule.Drop,
	}}
	n.update()
	s.want("GET /a//b", "200 /a/bmap[User-Agent:[test]]", "A_B: c", "User-Agent: test")
	if got := s.want("GET /%2Fevil.example/a?b", "307").Header.Get("Location"); got != "/evil.example/a?b" {
		t.Errorf("the redirect is to %s", got)
	}
}

func TestProgramLearnsWhoIsCalling(t *testing.T) {
	eachVersion(t, func(t *testing.T, s *site) {
		s.serve(func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body)
			fmt.Fprint(w, r.Header, r.Trailer)
		})
		cert := s.client.ca.Service(t, "web")
		client := meshtest.TCP(s.services[0].snapshot.Listeners.Inbound.Listen.String()).TLS(cert, nil).HTTP(t, s.isHTTP2())
		r := meshtest.NewRequest(t.Context(), "POST /", io.MultiReader(strings.NewReader("body")),
			"X-Forwarded-Client-Cert: URI=forged", "X_Forwarded_Client_Cert: URI=forged", "User-Agent: test")
		r.Trailer = http.Header{"X-Forwarded-Client-Cert": {"URI=forged"}}
		wantReply(t, client.Send(r), fmt.Sprintf(`200 map[User-Agent:[test] X-Forwarded-Client-Cert:[By=%s;Hash=%x;Subject="CN=leaf";URI=%s]] map[]`,
			s.client.ca.ID("db"), sha256.Sum256(cert.Leaf.Raw), s.client.ca.ID("web")))
		wantReply(t, newWire(t, s.direct("web")).send("GET / HTTP/1.1|Host: a|Connection: X-Forwarded-Client-Cert||").reply(), "200 …URI="+s.client.ca.ID("web"))
	})
}

func TestCertificatesNamesCannotForgeAnElement(t *testing.T) {
	cert := &x509.Certificate{URIs: []*url.URL{{Scheme: "spiffe", Host: "td", Path: "/svc/a;URI=b"}}, DNSNames: []string{"a.example", "b,URI=forged"}}
	cert.Subject.CommonName = `";URI=forged`
	if got := describeCaller("own", cert); strings.Count(got, "URI=") != 1 || !strings.HasSuffix(got, ";DNS=a.example") {
		t.Errorf("got %s", got)
	}
}

func TestDeniedCallersTakeNoConnectionFromOthers(t *testing.T) {
	t.Parallel()
	s := newSite(t, "http", func(l *limits) { l.connections, l.handshakes = 8, 4 })
	s.serve(meshtest.Named("db"))
	s.permit(prefix(mesh.Allow, "/"))
	for stranger, i := s.direct("stranger"), 0; i < 20; i++ {
		newWire(t, stranger).send("GET / HTTP/1.1|")
	}
	s.want("GET /", "200")
	wantReply(t, s.direct("stranger").HTTP(t, true).Do("GET /"), "403 RBAC: access denied: no intention allows it")
}

func TestALPNIsOfferedForHTTPAlone(t *testing.T) {
	t.Parallel()
	for protocol, want := range map[mesh.Protocol]string{"": "", "http": "http/1.1", "grpc": "h2"} {
		s := newSite(t, protocol)
		s.serve(meshtest.Named("db"))
		conn := newWire(t, meshtest.TCP(s.services[0].snapshot.Listeners.Inbound.Listen.String()).TLS(s.client.ca.Service(t, "web"), func(c *tls.Config) {
			c.NextProtos = []string{"h2", "http/1.1"}
		}))
		// Consul's built-in proxy offers h2 whatever it carries.
		wantReply(t, conn.send("GET / HTTP/1.1|Host: a||").reply(), "200 db /")
		if got := conn.Conn.(*tls.Conn).ConnectionState().NegotiatedProtocol; got != want {
			t.Errorf("for %q, ALPN chose %q", protocol, got)
		}
	}
}

func TestChangeOfProtocolTakesEffectOnOpenConnections(t *testing.T) {
	t.Parallel()
	s := newSite(t, "http", func(l *limits) { l.switchTimeout = 200 * time.Millisecond })
	s.serve(func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, len(r.Header["X-Forwarded-Client-Cert"])) })
	const get = "GET / HTTP/1.1|Host: a||"
	service := s.services[0]
	setProtocol := func(outbound, inbound mesh.Protocol) {
		service.snapshot.Protocol = inbound
		service.update()
		s.route(func(r *mesh.Route) {
			if r.Protocol = outbound; outbound == "" {
				r.Resolver, r.Rules, r.Resolvers = r.Resolvers[0], nil, nil
			}
		})
	}
	wantClosed := func(w wire) {
		t.Helper()
		if _, err := io.ReadAll(w.reader); err != nil && strings.Contains(err.Error(), "timeout") {
			t.Error("the connection stayed open")
		}
	}
	old := newWire(t, s.dial)
	wantReply(t, old.send(get).reply(), "200 1")
	setProtocol("", "")
	wantReply(t, old.send(get).reply(), "200 1")
	wantClosed(old)

	raw := newWire(t, s.dial)
	wantReply(t, raw.send(get).reply(), "200 0")
	setProtocol("", "http")
	wantClosed(raw)

	raw = newWire(t, s.dial)
	wantReply(t, raw.send(get).reply(), "200 1")
	setProtocol("http", "http")
	wantClosed(raw)
	s.want("GET /", "200 1")
}

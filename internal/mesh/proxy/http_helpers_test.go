package proxy

import (
	"bufio"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/address"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/httprule"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/meshtest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// site is a caller's proxy for "web", and instances of "db" behind proxies of their own.
type site struct {
	*meshtest.Client

	t        *testing.T
	protocol mesh.Protocol
	change   []func(*limits)
	client   *node
	services []*node
	dial     meshtest.Dialer
	// rule is the route's last, which takes every request. Call route after a change.
	rule mesh.RouteRule
}

// eachVersion runs a test for each version that a client may speak, and each protocol of a service.
func eachVersion(t *testing.T, test func(*testing.T, *site), change ...func(*limits)) {
	t.Parallel()
	for _, protocol := range []mesh.Protocol{"http", "http2"} {
		for name, http2 := range map[string]bool{"HTTP1": false, "HTTP2": true} {
			t.Run(name+" to "+string(protocol), func(t *testing.T) {
				t.Parallel()
				s := newSite(t, protocol, change...)
				s.Client = s.dial.HTTP(t, http2)
				test(t, s)
			})
		}
	}
}

func newSite(t *testing.T, protocol mesh.Protocol, change ...func(*limits)) *site {
	s := &site{t: t, protocol: protocol, change: change, client: newNode(t, meshtest.NewCA(t, "td.consul"), "web", change...)}
	s.dial, s.rule = s.client.upstream(), mesh.RouteRule{Splits: []mesh.Split{{Weight: 1}}}
	s.Client = s.dial.HTTP(t, protocol.IsHTTP2())
	s.route()
	return s
}

func (s *site) isHTTP2() bool { return s.Protocols.UnencryptedHTTP2() }

// serve adds an instance.
func (s *site) serve(handle http.HandlerFunc, change ...func(*http.Server)) *meshtest.Server {
	program := meshtest.ServeHTTP(s.t, testkit.Listen(s.t), handle, change...)
	s.add(addressOf(program))
	return program
}

// serveRaw adds an instance whose program reads and writes HTTP/1 itself.
func (s *site) serveRaw(handle func(net.Conn, *bufio.Reader)) *meshtest.Server {
	program := meshtest.Serve(testkit.Listen(s.t), func(conn net.Conn) { handle(conn, bufio.NewReader(conn)) })
	s.add(addressOf(program))
	return program
}

func (s *site) add(program address.Address) *node {
	n := newNode(s.t, s.client.ca, "db", s.change...)
	n.snapshot.Protocol = s.protocol
	n.inbound(program)
	s.services = append(s.services, n)
	s.route()
	return n
}

// nowhere refuses connections. Unlike a port that was closed, no other test can take it.
func (s *site) nowhere() address.Address {
	at := addressOf(testkit.Listen(s.t))
	at.IP = at.IP.Next()
	return at
}

// addWithoutProgram adds an instance whose proxy soon gives up on its program.
func (s *site) addWithoutProgram() {
	n := s.add(s.nowhere())
	n.snapshot.Listeners.Inbound = new(*n.snapshot.Listeners.Inbound)
	n.snapshot.Listeners.Inbound.ConnectTimeout = 200 * time.Millisecond
	n.update()
}

func (s *site) resolver(services ...*node) mesh.Resolver {
	var instances []address.Address
	for _, n := range services {
		instances = append(instances, n.snapshot.Listeners.Inbound.Listen)
	}
	return mesh.Resolver{Targets: []mesh.Target{s.client.target("db", instances...)}}
}

func (s *site) route(change ...func(*mesh.Route)) {
	route := mesh.Route{
		Destination: mesh.Destination{Name: "db"}, Protocol: s.protocol, Rules: []mesh.RouteRule{s.rule}, Resolvers: []mesh.Resolver{s.resolver(s.services...)},
	}
	for _, f := range change {
		f(&route)
	}
	s.client.snapshot.Routes = []mesh.Route{route}
	s.client.update()
}

// permit gives web these permissions at each instance, under default deny.
func (s *site) permit(permissions ...mesh.Permission) {
	for _, n := range s.services {
		n.snapshot.Intentions = &mesh.Intentions{Default: mesh.Deny, Rules: []mesh.Rule{
			{Namespace: "default", Source: "web", Destination: "db", Action: mesh.ByPermissions, Permissions: permissions},
		}}
		n.update()
	}
}

func prefix(action mesh.Action, path string) mesh.Permission {
	return mesh.Permission{Action: action, Match: httprule.Match{Path: httprule.Text{Prefix: path}}}
}

// direct goes to the first instance's proxy, as a caller with its own TLS.
func (s *site) direct(caller string) meshtest.Dialer {
	return meshtest.TCP(s.services[0].snapshot.Listeners.Inbound.Listen.String()).TLS(s.client.ca.Service(s.t, caller), nil)
}

func (s *site) want(line, want string, headers ...string) meshtest.Reply {
	s.t.Helper()
	return wantReply(s.t, s.Do(line, headers...), want)
}

// wantReply takes the start of a reply, and then parts of it, each after a "…".
func wantReply(t testing.TB, reply meshtest.Reply, want string) meshtest.Reply {
	t.Helper()
	parts := strings.Split(want, "…")
	for i, part := range parts {
		if got := reply.String(); !strings.Contains(got, part) || i == 0 && !strings.HasPrefix(got, part) {
			t.Errorf("got %.600s\nwant %s", got, want)
			break
		}
	}
	return reply
}

func (s *site) counted() mesh.Requests {
	s.t.Helper()
	var counted *mesh.Requests
	until(s.t, "the requests to end", func() bool {
		counted = s.client.report().Upstreams["db"].Requests
		return counted != nil && counted.Open == 0
	})
	return *counted
}

// wire is a connection on which a test writes HTTP/1 itself.
type wire struct {
	net.Conn

	t      testkit.Failer
	reader *bufio.Reader
}

func newWire(t testkit.Cleaner, dial meshtest.Dialer) wire {
	conn, err := dial()
	testkit.Must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	testkit.Must(t, conn.SetDeadline(time.Now().Add(meshtest.Timeout)))
	return wire{conn, t, bufio.NewReader(conn)}
}

// send takes a | for each end of a line.
func (w wire) send(text string) wire {
	_, err := io.WriteString(w, strings.ReplaceAll(text, "|", "\r\n"))
	testkit.Must(w.t, err)
	return w
}

func (w wire) reply() meshtest.Reply {
	response, err := http.ReadResponse(w.reader, nil)
	if err != nil {
		return meshtest.Reply{Err: err}
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	return meshtest.Reply{Status: response.StatusCode, Header: response.Header, Trailer: response.Trailer, Body: string(body), Err: err}
}

// echoStream is a request to a program that echoes, with both directions open.
type echoStream struct {
	*io.PipeWriter

	response *http.Response
}

func (s *site) openStream(line string, headers ...string) echoStream {
	s.t.Helper()
	body, writer := io.Pipe()
	response, err := s.RoundTrip(meshtest.NewRequest(s.t.Context(), line, body, headers...))
	testkit.Must(s.t, err)
	s.t.Cleanup(func() { _, _ = writer.Close(), response.Body.Close() })
	stream := echoStream{writer, response}
	testkit.Must(s.t, stream.ping())
	return stream
}

func (e echoStream) ping() error {
	go e.Write([]byte("ping")) //nolint:errcheck // the read fails too
	_, err := io.ReadFull(e.response.Body, make([]byte, 4))
	return err
}

// upgrade answers 101, and then echoes.
func upgrade(w http.ResponseWriter, r *http.Request) {
	if r.Header.Get("Upgrade") == "" {
		meshtest.Echo(w, r)
		return
	}
	conn, buffered, _ := http.NewResponseController(w).Hijack()
	defer conn.Close()
	_, _ = io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
	_, _ = io.Copy(conn, buffered)
	_, _ = io.WriteString(conn, "bye")
}

const askWebSocket = " HTTP/1.1|Host: db|Connection: keep-alive, Upgrade|Upgrade: WebSocket||"

func (w wire) echoes() error {
	_, err := io.WriteString(w, "ping")
	if err == nil {
		_, err = io.ReadFull(w.reader, make([]byte, 4))
	}
	return err
}

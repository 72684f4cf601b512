package proxy

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/httprule"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/meshtest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

func (s *site) wantTally(want string, requests int, line string, headers ...string) {
	s.t.Helper()
	if got := fmt.Sprint(s.Tally(s.t, requests, line, headers...)); got != "map["+want+"]" {
		s.t.Errorf("%s was answered by %s, want %s", line, got, want)
	}
}

func TestRouteRewritesAndChangesHeaders(t *testing.T) {
	eachVersion(t, func(t *testing.T, s *site) {
		s.serve(func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Secret", "1")
			r.Header.Del("X-Forwarded-Client-Cert")
			fmt.Fprint(w, r.RequestURI, r.Header)
		})
		rule := s.rule
		rule.Match.Path, rule.PrefixRewrite = httprule.Text{Prefix: "/v1/", IgnoreCase: true}, "/"
		rule.Splits = []mesh.Split{{Weight: 1, Headers: mesh.Headers{Request: httprule.HeaderChanges{Set: map[string]string{"By": "split", "Split": "1"}}}}}
		rule.Headers = mesh.Headers{
			Request:  httprule.HeaderChanges{Remove: []string{"User-Agent"}, Add: map[string]string{"A": "%REQ(b)% 5%%"}, Set: map[string]string{"By": "%DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT%"}},
			Response: httprule.HeaderChanges{Remove: []string{"Secret"}, Add: map[string]string{"Route": "v1"}},
		}
		s.route(func(r *mesh.Route) { r.Rules = []mesh.RouteRule{rule} })
		reply := s.want("GET /V1/a%2Fb?c", "200 /a%2Fb?cmap[A:[1 2 5%] B:[2] By:[127.0.0.1] Split:[1]]", "A: 1", "B: 2")
		if reply.Header.Get("Route") != "v1" || len(reply.Header["Secret"]) > 0 {
			t.Errorf("the headers are %v", reply.Header)
		}
		s.want("GET /v2", "404 no route matches")
	})
}

func TestEachRequestIsBalanced(t *testing.T) {
	eachVersion(t, func(t *testing.T, s *site) {
		var programs []*meshtest.Server
		for _, name := range []string{"a", "b", "c"} {
			programs = append(programs, s.serve(func(w http.ResponseWriter, r *http.Request) {
				if r.Method == http.MethodPost {
					w.Header().Set("Name", name)
					meshtest.Echo(w, r)
				} else {
					meshtest.Named(name)(w, r)
				}
			}))
		}
		s.wantTally("a:10 b:10 c:10", 30, "GET /")
		if s.Dials.Load() != 1 || programs[0].Accepted.Load() != 1 || s.services[0].report().Inbound.OK != 1 {
			t.Error("a connection was not kept alive")
		}

		s.route(func(r *mesh.Route) { r.Resolvers[0].Balancing = mesh.LeastConnections })
		busy := s.openStream("POST /").response.Header.Get("Name")
		if got := s.Tally(t, 12, "GET /"); got[busy] > 2 {
			t.Errorf("with %s busy, got %v", busy, got)
		}

		s.rule.Hash = []httprule.HashPolicy{{Cookie: "sticky", SetCookie: true}}
		s.route(func(r *mesh.Route) { r.Resolvers[0].Balancing = mesh.Hash })
		first := s.Do("GET /")
		cookie, _, _ := strings.Cut(first.Header.Get("Set-Cookie"), ";")
		s.wantTally(first.Body[:1]+":10", 10, "GET /", "Cookie: a=b; "+cookie)
	})
}

func TestInstanceThatKeepsFailingIsEjected(t *testing.T) {
	eachVersion(t, func(t *testing.T, s *site) {
		var mended atomic.Bool
		s.serve(func(w http.ResponseWriter, r *http.Request) {
			if !mended.Load() {
				w.WriteHeader(http.StatusInternalServerError)
			}
			meshtest.Named("bad")(w, r)
		})
		s.serve(meshtest.Named("good"))
		s.wantTally("500:5 good:15", 20, "GET /")
		s.client.awaitLog("for 30s: its requests keep failing")

		t.Log("it is still the last resort")
		mended.Store(true)
		s.route(func(r *mesh.Route) { r.Resolvers[0] = s.resolver(s.services[0]) })
		s.wantTally("bad:1", 1, "GET /")
		until(t, "the other's connection to be closed", func() bool { return s.services[1].open.Load() == 0 })
	})
}

func TestRequestIsRepeatedOnlyWhereItsRouteAllows(t *testing.T) {
	eachVersion(t, func(t *testing.T, s *site) {
		var runs atomic.Int64
		s.serve(func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			switch run := runs.Add(1); {
			case r.URL.Path == "/crash":
				panic(http.ErrAbortHandler)
			case r.URL.Path != "/ok" && run < 3:
				w.WriteHeader(http.StatusServiceUnavailable)
			}
			fmt.Fprint(w, len(body), bytes.Count(body, []byte("x")))
		})
		for _, c := range []struct {
			retry      httprule.Retry
			line       string
			size, runs int
			want       string
		}{
			{httprule.Retry{}, "POST /", 10, 1, "503"},
			{httprule.Retry{}, "POST /crash", 10, 1, "502"},
			{httprule.Retry{}, "GET /crash", 0, 1, "502"},
			{httprule.Retry{Count: 5, On: []string{"connect-failure"}}, "POST /crash", 10, 1, "502"},
			{httprule.Retry{Count: 2, On: []string{"gateway-error"}}, "POST /crash", 10, 3, "502"},
			{httprule.Retry{Count: 1, On: []string{"5xx"}}, "GET /", 0, 2, "503"},
			{httprule.Retry{Count: 5, Statuses: []int{503}}, "POST /", 64 << 10, 3, "200 65536 65536"},
			{httprule.Retry{Count: 5, Statuses: []int{503}}, "POST /", 100 << 10, 1, "503 102400 102400"},
		} {
			s.rule.Retry = c.retry
			s.route()
			s.want("GET /ok", "200") // so that there is a connection to reuse
			runs.Store(0)
			reply := s.Send(meshtest.NewRequest(t.Context(), c.line, strings.NewReader(strings.Repeat("x", c.size))))
			if wantReply(t, reply, c.want); runs.Load() != int64(c.runs) {
				t.Errorf("%+v ran %d times", c, runs.Load())
			}
		}
		if got := s.counted().Retries; got != 5 {
			t.Errorf("%d retries were counted", got)
		}
	})
}

func TestUndeliveredRequestGoesToAnotherInstance(t *testing.T) {
	eachVersion(t, func(t *testing.T, s *site) {
		s.addWithoutProgram()
		s.serve(meshtest.Named("spare"))
		s.route(func(r *mesh.Route) {
			first, spare := s.client.target("db", s.services[0].snapshot.Listeners.Inbound.Listen, s.nowhere()), s.resolver(s.services[1]).Targets[0]
			spare.SNI = "spare"
			r.Resolvers[0].Targets = []mesh.Target{first, spare}
		})
		s.wantTally("spare:3", 3, "POST /")
	})
}

// load makes requests from several goroutines, each with a number of its own, and wants
// each to succeed and to have run once.
type load struct {
	mu   sync.Mutex
	runs map[string]int
	sent atomic.Int64
}

func (l *load) record(target string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.runs == nil {
		l.runs = map[string]int{}
	}
	l.runs[target]++
}

func (l *load) handle(w http.ResponseWriter, r *http.Request) {
	l.record(r.RequestURI)
	meshtest.Named("db")(w, r)
}

// run returns when done has been true, which it asks after each request.
func (l *load) run(s *site, pause time.Duration, done func() bool) {
	var wg sync.WaitGroup
	for worker := range 4 {
		wg.Go(func() {
			random := rand.New(rand.NewPCG(1, uint64(worker)))
			for !done() && !s.t.Failed() {
				target := fmt.Sprint("/", l.sent.Add(1))
				s.want([]string{"GET ", "POST "}[random.IntN(2)]+target, "200 db "+target)
				time.Sleep(time.Duration(random.Int64N(int64(pause) + 1)))
			}
		})
	}
	wg.Wait()
	l.mu.Lock()
	defer l.mu.Unlock()
	for target, runs := range l.runs {
		if runs != 1 {
			s.t.Errorf("%s ran %d times", target, runs)
		}
	}
}

func TestProgramThatClosesIdleConnectionsFailsNoRequest(t *testing.T) {
	eachVersion(t, func(t *testing.T, s *site) {
		var l load
		var program *meshtest.Server
		if s.protocol.IsHTTP2() {
			// It sends GOAWAY after each few requests, while others are on their way.
			program = s.serve(func(w http.ResponseWriter, r *http.Request) {
				if strings.HasSuffix(r.RequestURI, "0") {
					w.Header().Set("Connection", "close")
				}
				l.handle(w, r)
			})
		} else {
			program = s.serve(l.handle, func(server *http.Server) { server.IdleTimeout = time.Millisecond })
		}
		if l.run(s, 8*time.Millisecond, func() bool { return l.sent.Load() >= 500 }); program.Accepted.Load() < 20 {
			t.Errorf("the program had only %d connections", program.Accepted.Load())
		}
	})
}

// This one loses the race each time: it closes as soon as the next request has arrived.
func TestProgramThatClosesWithTheRequestUnreadFailsNoRequest(t *testing.T) {
	t.Parallel()
	var l load
	var unread atomic.Int64
	s := newSite(t, "http")
	s.serveRaw(func(conn net.Conn, reader *bufio.Reader) {
		r, err := http.ReadRequest(reader)
		if err != nil {
			return
		}
		l.record(r.RequestURI)
		_, _ = io.Copy(io.Discard, r.Body)
		fmt.Fprintf(conn, "HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\ndb %s", 3+len(r.RequestURI), r.RequestURI)
		if n, _ := conn.Read(make([]byte, 1)); n > 0 && unread.Add(1)%2 == 0 {
			_ = conn.(*net.TCPConn).CloseWrite() // as Python's servers do before they close
		}
	})
	if l.run(s, 0, func() bool { return l.sent.Load() >= 200 }); unread.Load() < 20 {
		t.Errorf("the program left only %d requests unread", unread.Load())
	}
}

// The caller's proxy is never told that the instances have gone.
func TestInstancesThatStopUnderLoadFailNoRequest(t *testing.T) {
	eachVersion(t, func(t *testing.T, s *site) {
		var l load
		for range 8 {
			s.serve(l.handle)
		}
		stopped := make(chan struct{})
		go func() {
			defer close(stopped)
			for _, n := range s.services[1:] {
				before := l.sent.Load()
				wait.Poll(meshtest.Timeout, func() bool { return l.sent.Load() > before+40 || t.Failed() })
				n.drain()
			}
			for _, n := range s.services[1:] {
				if !wait.Poll(meshtest.Timeout, func() bool { return wait.Closed(n.drained) }) {
					t.Error("an instance did not drain")
				}
			}
		}()
		l.run(s, 0, func() bool { return wait.Closed(stopped) })
	})
}

func TestIdleConnectionGivesWayAtTheCap(t *testing.T) {
	t.Parallel()
	s := newSite(t, "http", func(l *limits) { l.connections = 4 })
	s.serve(meshtest.Echo)
	const get = "GET / HTTP/1.1|Host: a||"
	oldest := newWire(t, s.direct("web"))
	wantReply(t, oldest.send(get).reply(), "200")
	for range 3 {
		newWire(t, s.direct("web")).send("POST / HTTP/1.1|Host: a|Content-Length: 1||")
	}
	until(t, "three requests", func() bool { return s.services[0].report().Inbound.Requests.Open == 3 })
	s.openStream("POST /")
	wantReply(t, oldest.reply(), "408")
	s.want("GET /", "503 …did not take the request: the proxy has all the connections that its memory allows")
}

func TestStatedTimeoutsHold(t *testing.T) {
	eachVersion(t, func(t *testing.T, s *site) {
		const limit = 500 * time.Millisecond
		s.serve(func(w http.ResponseWriter, r *http.Request) {
			switch r.URL.Path {
			case "/silent":
				_, _ = io.Copy(io.Discard, r.Body)
				<-r.Context().Done()
			case "/drip":
				for i := 0; i < 40 && wait.Sleep(r.Context(), limit/20); i++ {
					fmt.Fprint(w, ".")
					_ = http.NewResponseController(w).Flush()
				}
			default:
				meshtest.Echo(w, r)
			}
		})
		s.rule.Timeouts, s.rule.Retry = mesh.Timeouts{Request: limit}, httprule.Retry{Count: 3, On: []string{"5xx"}}
		s.route()
		slow := s.openStream("POST /")
		began := time.Now()
		if s.want("POST /silent", "504 no whole response within the request timeout of 500ms…outbound"); time.Since(began) < limit {
			t.Error("the timeout came early")
		}
		s.want("GET /drip", "error")
		testkit.Must(t, slow.ping()) // the timeout starts at the request's end

		s.rule.Timeouts, s.rule.Retry = mesh.Timeouts{Idle: limit}, httprule.Retry{}
		s.route()
		s.want("GET /drip", "200 "+strings.Repeat(".", 40))
		if _, err := io.ReadAll(s.openStream("POST /").response.Body); err == nil {
			t.Error("the silent stream ended as a whole one")
		}

		s.rule.Timeouts = mesh.Timeouts{}
		s.route()
		service := s.services[0]
		service.snapshot.Listeners.Inbound = new(*service.snapshot.Listeners.Inbound)
		service.snapshot.Listeners.Inbound.Timeouts.Request = limit
		service.update()
		s.want("GET /silent", "504 …inbound proxy of db")
	})
}

func TestProxyThatCarriesOnlyTCPSetsNothingUpForHTTP(t *testing.T) {
	t.Parallel()
	p := newPair(t, meshtest.Greet("db"))
	for _, n := range []*node{p.client, p.service} {
		n.httpClient = nil // a call would panic
	}
	testkit.Must(t, p.dial.Reaches("db"))
	for _, n := range []*node{p.client, p.service} {
		if report := n.report(); report.Inbound.Requests != nil || report.Upstreams["db"].Requests != nil || n.heap.dueAt.Load() != nil {
			t.Errorf("got %+v", report)
		}
	}
}

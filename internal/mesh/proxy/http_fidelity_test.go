package proxy

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/forward"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/httprule"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/meshtest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func joined(parts ...string) *rapid.Generator[string] {
	return rapid.Map(rapid.SliceOfN(rapid.SampledFrom(parts), 0, 8), func(chosen []string) string { return strings.Join(chosen, "") })
}

var (
	anyPath   = joined("/", "/", "/", "a", "b", "admin", ".", "..", "%2e", "%2F", "%2f", "%5C", "%61", "%25", "%20", "%C3%a9", `\`, ";", "+", "é", `"`, "|", "{", "[", ":", "@")
	anyQuery  = joined("?", "a", "=", "&", ";", "%", "%zz", "%2F", "+", "/../", "é", `"`, "|")
	anyValue  = joined("a", "guest", "root", " ", ",", ";", "=", `"`, "é", "\t")
	anyHeader = rapid.SampledFrom([]string{
		"X-Role", "x-role", "X_Role", "Accept-Encoding", "Authorization", "Proxy-Authorization", "User-Agent", "Cookie", "Content-Type",
		"Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto", "Via", "Range", "Keep-Alive", "X-Forwarded-Client-Cert",
	})
)

// normalized is the documented change to a path, written apart from the product's.
func normalized(path string) string {
	path = strings.NewReplacer("%2e", ".", "%61", "a", `\`, "/", "é", "%C3%A9", `"`, "%22", "|", "%7C", "{", "%7B").Replace(path)
	// net/url resolves dots by RFC 3986 too, but miscounts empty segments.
	for strings.Contains(path, "//") {
		path = strings.ReplaceAll(path, "//", "/EMPTY/")
	}
	target, _ := url.Parse("http://a" + path)
	return strings.ReplaceAll(target.ResolveReference(target).EscapedPath(), "EMPTY", "")
}

func TestProgramReceivesWhatWasSentAndJudged(t *testing.T) {
	t.Parallel()
	for _, protocol := range []mesh.Protocol{"http", "http2"} {
		s, received := newSite(t, protocol), make(chan *http.Request, 1)
		s.serve(func(_ http.ResponseWriter, r *http.Request) { received <- r })
		role := func(action mesh.Action, text httprule.Text) mesh.Permission {
			return mesh.Permission{Action: action, Match: httprule.Match{Headers: []httprule.Field{{Name: "X-Role", Text: text}}}}
		}
		s.permit(prefix(mesh.Deny, "/admin"), role(mesh.Deny, httprule.Text{Exact: "root"}), prefix(mesh.Allow, "/a"), prefix(mesh.Deny, "/b"), prefix(mesh.Allow, "/"))
		allowed, w := 0, newWire(t, s.dial)
		rapid.Check(t, func(t *rapid.T) {
			method, path, query := rapid.SampledFrom([]string{"GET", "DELETE", "PURGE"}).Draw(t, "method"), "/"+anyPath.Draw(t, "path"), anyQuery.Draw(t, "query")
			if query != "" {
				query = "?" + query[strings.Count(query[:1], "?"):]
			}
			text, want := fmt.Sprintf("%s %s%s HTTP/1.1\r\nHost: db:80\r\n", method, path, query), http.Header{}
			for range rapid.IntRange(0, 5).Draw(t, "headers") {
				name, value := anyHeader.Draw(t, "name"), anyValue.Draw(t, "value")
				text += name + ": " + value + "\r\n"
				want.Add(name, textproto.TrimString(value))
			}
			_, err := io.WriteString(w, text+"\r\n")
			testkit.Must(t, err)
			reply := w.reply()

			// A path that starts with two slashes is escaped by the first proxy.
			if strings.HasPrefix(path, "//") {
				path = strings.ReplaceAll(path, `\`, "%5C")
			}
			expectHeader(want, protocol)
			judged := &httprule.Request{Method: method, Host: "db:80", Path: normalized(path), Query: query, Header: textproto.MIMEHeader(want)}
			if !s.services[0].snapshot.AuthorizeRequest(identity.ID{Namespace: "default", Service: "web"}, judged).Allowed {
				if reply.Status != http.StatusForbidden || len(received) > 0 {
					t.Fatalf("got %s, want a denial of %+v", reply, judged)
				}
				return
			}
			if allowed++; reply.Status != http.StatusOK {
				t.Fatalf("got %s for %+v", reply, judged)
			}
			got := <-received
			got.Header.Del(forward.CallerHeader)
			if got.Method != method || got.Host != judged.Host || got.RequestURI != judged.Path+query || !cmp.Equal(got.Header, want) {
				t.Fatalf("the program got %s %s%s %q, want %+v", got.Method, got.Host, got.RequestURI, got.Header, judged)
			}
		})
		if allowed < 20 {
			t.Errorf("only %d requests were allowed", allowed)
		}
	}
}

// expectHeader makes the documented changes.
func expectHeader(header http.Header, protocol mesh.Protocol) {
	header.Del("Keep-Alive")
	header.Del(forward.CallerHeader)
	join := func(name, separator string, values []string) {
		if header.Set(name, strings.Join(values, separator)); header.Get(name) == "" {
			header.Del(name)
		}
	}
	join("User-Agent", ",", header["User-Agent"])
	if protocol.IsHTTP2() {
		var cookies []string
		for cookie := range strings.SplitSeq(strings.Join(header["Cookie"], ";"), ";") {
			if cookie = textproto.TrimString(cookie); cookie != "" {
				cookies = append(cookies, cookie)
			}
		}
		join("Cookie", "; ", cookies)
	}
}

func TestResponseGainsNothing(t *testing.T) {
	eachVersion(t, func(t *testing.T, s *site) {
		s.serve(func(w http.ResponseWriter, r *http.Request) {
			maps.Copy(w.Header(), http.Header{"Date": nil, "Content-Type": nil, "Set-Cookie": {"b=1", "a=2"}, "Content-Length": {"6"}, "Leaf-Undelivered": {s.client.ca.ID("db") + " x"}})
			w.WriteHeader(http.StatusFound)
			fmt.Fprint(w, "<html>")
		})
		for line, body := range map[string]string{"GET /": "<html>", "HEAD /": ""} {
			if reply := s.Do(line); reply.String() != "302 "+body || fmt.Sprint(reply.Header) != "map[Content-Length:[6] Set-Cookie:[b=1 a=2]]" {
				t.Errorf("%s got %s with %v", line, reply, reply.Header)
			}
		}
	})
}

func TestTrailersPassBothWays(t *testing.T) {
	eachVersion(t, func(t *testing.T, s *site) {
		s.serve(func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			w.Header().Set("Trailer", "Declared")
			fmt.Fprint(w, string(body), r.Trailer, r.Header["Te"])
			w.Header().Set("Declared", "1")
			w.Header().Set(http.TrailerPrefix+"Undeclared", "2")
		})
		r := meshtest.NewRequest(t.Context(), "PUT /", io.MultiReader(strings.NewReader("body")), "TE: trailers")
		r.Trailer = http.Header{"Checksum": {"c"}}
		if reply := wantReply(t, s.Send(r), "200 bodymap[Checksum:[c]] [trailers]"); fmt.Sprint(reply.Trailer) != "map[Declared:[1] Undeclared:[2]]" {
			t.Errorf("the trailers are %v", reply.Trailer)
		}
	})
}

func TestBothDirectionsStream(t *testing.T) {
	eachVersion(t, func(t *testing.T, s *site) {
		s.serve(meshtest.Echo)
		for _, length := range []int64{-1, 8} {
			body, writer := io.Pipe()
			r := meshtest.NewRequest(t.Context(), "POST /", body)
			r.ContentLength = length
			if length > 0 && !s.isHTTP2() {
				// Go's own client would hold the first half back.
				w := newWire(t, s.dial).send("POST / HTTP/1.1|Host: a|Content-Length: 8||ping")
				response, err := http.ReadResponse(w.reader, nil)
				testkit.Must(t, err)
				_, err = io.ReadFull(response.Body, make([]byte, 4))
				testkit.Must(t, err)
				w.send("pong")
				testkit.Must(t, response.Body.Close())
				continue
			}
			response, err := s.RoundTrip(r)
			testkit.Must(t, err)
			stream := echoStream{writer, response}
			testkit.Must(t, stream.ping())
			_, err = io.WriteString(writer, "pong")
			testkit.Must(t, errors.Join(err, writer.Close()))
			if rest, err := io.ReadAll(response.Body); err != nil || string(rest) != "pong" {
				t.Errorf("the stream ended with %q and %v", rest, err)
			}
			testkit.Must(t, response.Body.Close())
		}
	})
}

func TestOnlyTheProgramSaysContinue(t *testing.T) {
	eachVersion(t, func(t *testing.T, s *site) {
		s.serve(func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Link", "</a>")
			w.WriteHeader(http.StatusEarlyHints)
			if r.URL.Path == "/refuse" {
				w.WriteHeader(http.StatusUnauthorized)
				return
			}
			clear(w.Header())
			w.WriteHeader(http.StatusContinue)
			body, _ := io.ReadAll(r.Body)
			fmt.Fprint(w, string(body))
		})
		for path, want := range map[string]string{"/refuse": "[103 </a>] 401 ", "/take": "[103 </a> 100 ] 200 body"} {
			early := make(chan string, 4)
			ctx := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{Got1xxResponse: func(status int, header textproto.MIMEHeader) error {
				early <- fmt.Sprint(status, " ", header.Get("Link"))
				return nil
			}})
			reply := s.Send(meshtest.NewRequest(ctx, "PUT "+path, strings.NewReader("body"), "Expect: 100-continue"))
			var seen []string
			for len(early) > 0 {
				seen = append(seen, <-early)
			}
			if got := fmt.Sprint(seen, " ", reply); got != want {
				t.Errorf("got %s, want %s", got, want)
			}
		}
	})
}

func TestUploadThatDoesNotWaitForContinueArrives(t *testing.T) {
	t.Parallel()
	s := newSite(t, "http")
	s.serveRaw(func(conn net.Conn, reader *bufio.Reader) {
		r, _ := http.ReadRequest(reader)
		body, _ := io.ReadAll(r.Body)
		fmt.Fprintf(conn, "HTTP/1.0 200 OK\r\n\r\n%s %s", r.Header["Expect"], body)
	})
	wantReply(t, newWire(t, s.dial).send("PUT / HTTP/1.1|Host: a|Expect: 100-continue|Content-Length: 4||body").reply(), "200 [100-continue] body")
}

func TestEarlyRefusalOfAnUploadArrivesWhole(t *testing.T) {
	eachVersion(t, func(t *testing.T, s *site) {
		const size = 8 << 20
		why := strings.Repeat("too large ", 1000)
		s.serve(func(w http.ResponseWriter, _ *http.Request) { http.Error(w, why, http.StatusRequestEntityTooLarge) })
		s.permit(prefix(mesh.Allow, "/upload"))
		for path, want := range map[string]string{"/upload": "413 " + why, "/denied": "403 RBAC…db)"} {
			for range 5 {
				if s.isHTTP2() {
					wantReply(t, s.Send(meshtest.NewRequest(t.Context(), "PUT "+path, io.LimitReader(meshtest.Zeros, size))), want)
					continue
				}
				// As many clients do, it reads nothing until it has written all.
				w := newWire(t, s.dial).send(fmt.Sprintf("PUT %s HTTP/1.1|Host: a|Content-Length: %d||", path, size))
				_, err := io.CopyN(w, meshtest.Zeros, size)
				testkit.Must(t, err)
				wantReply(t, w.reply(), want)
			}
		}
	})
}

func TestProgramThatRefusesAndResetsIsHeard(t *testing.T) {
	t.Parallel()
	s := newSite(t, "http")
	s.serveRaw(func(conn net.Conn, reader *bufio.Reader) {
		r, _ := http.ReadRequest(reader)
		_, _ = io.CopyN(io.Discard, r.Body, 100_000)
		_, _ = io.WriteString(conn, "HTTP/1.1 413 Too Large\r\nContent-Length: 2\r\n\r\nno")
	})
	for range 50 {
		w := newWire(t, s.dial).send("PUT / HTTP/1.1|Host: a|Content-Length: 2000000||")
		_, err := io.CopyN(w, meshtest.Zeros, 2_000_000)
		testkit.Must(t, err)
		wantReply(t, w.reply(), "413 no")
		testkit.Must(t, w.Close())
	}
}

func TestProgramThatAnswersFirstGetsTheWholeUpload(t *testing.T) {
	t.Parallel()
	s, got := newSite(t, "http"), make(chan int64)
	s.serveRaw(func(conn net.Conn, reader *bufio.Reader) {
		r, _ := http.ReadRequest(reader)
		_, _ = io.WriteString(conn, "HTTP/1.1 202 Accepted\r\nContent-Length: 2\r\n\r\nok")
		n, _ := io.Copy(io.Discard, r.Body)
		got <- n
	})
	w := newWire(t, s.dial).send("PUT / HTTP/1.1|Host: a|Content-Length: 1000000||")
	wantReply(t, w.reply(), "202 ok")
	_, err := io.CopyN(w, meshtest.Zeros, 1_000_000)
	testkit.Must(t, err)
	testkit.Must(t, w.Close())
	if n := <-got; n != 1_000_000 {
		t.Errorf("the program got %d bytes", n)
	}
}

func TestBrokenMessageNeverReadsAsAWholeOne(t *testing.T) {
	eachVersion(t, func(t *testing.T, s *site) {
		uploadErr := make(chan error, 1)
		s.serve(func(w http.ResponseWriter, r *http.Request) {
			fmt.Fprint(w, "half")
			control := http.NewResponseController(w)
			if _, _ = control.EnableFullDuplex(), control.Flush(); r.Method == http.MethodGet {
				panic(http.ErrAbortHandler)
			}
			_, err := io.ReadAll(r.Body)
			uploadErr <- err
		})
		s.want("GET /", "error")
		if reply := newWire(t, s.dial).send("GET / HTTP/1.0||").reply(); reply.Err == nil {
			t.Errorf("HTTP/1.0 got %s", reply)
		}
		ctx, cancel := context.WithCancel(t.Context())
		body, writer := io.Pipe()
		response, err := s.RoundTrip(meshtest.NewRequest(ctx, "POST /", body))
		testkit.Must(t, err)
		defer response.Body.Close()
		cancel()
		if writer.CloseWithError(context.Canceled); <-uploadErr == nil {
			t.Error("the abandoned upload ended as a whole one")
		}
	})
}

func TestWebSocketPassesHalfClosesAndEarlyBytes(t *testing.T) {
	t.Parallel()
	for _, protocol := range []mesh.Protocol{"http", "http2"} {
		s := newSite(t, protocol)
		s.rule.Timeouts.Request = 200 * time.Millisecond
		s.serve(upgrade)
		w := newWire(t, s.dial).send("GET /" + askWebSocket + "early")
		if reply := wantReply(t, w.reply(), "101"); len(reply.Header) != 2 {
			t.Errorf("the headers are %v", reply.Header)
		}
		s.openStream("POST /").Close()
		<-time.After(2 * s.rule.Timeouts.Request) // that nothing happens is no condition to wait for
		testkit.Must(t, w.send(" late").Conn.(*net.TCPConn).CloseWrite())
		if got, err := io.ReadAll(w.reader); err != nil || string(got) != "early latebye" {
			t.Errorf("got %q and %v", got, err)
		}
		if counted := s.counted(); counted.Classes[0] != 1 {
			t.Errorf("counted %+v", counted)
		}
	}
}

func TestRepliesSayWhichSideFailedAndWhy(t *testing.T) {
	t.Parallel()
	answer := func(text string) func(*site) {
		return func(s *site) {
			s.serveRaw(func(conn net.Conn, reader *bufio.Reader) {
				_, _ = http.ReadRequest(reader)
				_, _ = io.WriteString(conn, text)
			})
		}
	}
	for want, breakIt := range map[string]func(*site){
		"503 it has no healthy instance…outbound proxy of web": func(*site) {},
		"503 cannot reach instance…connection refused…outbound": func(s *site) {
			s.route(func(r *mesh.Route) { r.Resolvers[0].Targets[0] = s.client.target("db", s.nowhere()) })
		},
		"503 instance…did not take the request: cannot reach the program at…connection refused": (*site).addWithoutProgram,
		"503 cannot reach instance…bad certificate": func(s *site) {
			s.serve(nil)
			own := s.client.snapshot.Credentials
			s.client.snapshot.Credentials = meshtest.NewCA(t, "td.consul").Credentials(t, "web")
			s.client.snapshot.Credentials.Roots = own.Roots
			s.route()
		},
		"503 why…outbound": func(s *site) { s.route(func(r *mesh.Route) { r.Refusal = "why" }) },
		"502 no response from the program at…closed without an answer…inbound proxy of db": answer(""),
		"502 …not valid HTTP/1.1":             answer("secret\r\n\r\n"),
		"502 …headers are longer than 64 KiB": answer("HTTP/1.1 200 OK\r\nA: " + strings.Repeat("a", maxHeaders) + "\r\n\r\n"),
		"502 …the status 101":                 answer("HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"),
		"503 …does not speak HTTP/2": func(s *site) {
			s.protocol = "grpc"
			answer("HTTP/1.1 400 Bad Request\r\n\r\n")(s)
		},
	} {
		t.Run(want, func(t *testing.T) {
			s := newSite(t, "http")
			breakIt(s)
			if reply := s.want("POST /", want); len(reply.Header["Proxy-Status"]) != 1 || len(reply.Header["Leaf-Undelivered"]) > 0 {
				t.Errorf("the headers are %v", reply.Header)
			}
		})
	}
}

func TestLimitsAreAboveRealUseAndRefuseQuickly(t *testing.T) {
	eachVersion(t, func(t *testing.T, s *site) {
		var served atomic.Int64
		s.serve(func(w http.ResponseWriter, r *http.Request) {
			served.Add(1)
			meshtest.Echo(w, r)
		})
		s.want("GET /", "200", "Cookie: a="+strings.Repeat("a", 60<<10))
		s.want("GET /", "431 the request's headers are longer than 64 KiB", "Cookie: a="+strings.Repeat("a", 65<<10))
		s.want("GET /", "431", slices.Repeat([]string{"A: b"}, 2000)...)
		wantReply(t, newWire(t, s.dial).send("GET / HTTP/1.1|A: "+strings.Repeat("a", 1<<20)).reply(), "431")
		s.counted()
		first := s.openStream("POST /")
		for range 3 {
			s.openStream("POST /")
		}
		s.want("GET /", "503 the proxy has all the requests that its memory allows")
		if testkit.Must(t, first.ping()); served.Load() != 5 {
			t.Errorf("the program got %d requests", served.Load())
		}
	}, func(l *limits) { l.requests = 4 })
}

package meshtest

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// ServeHTTP runs a program that takes both versions of HTTP, until t ends. change may adjust its server.
func ServeHTTP(t testkit.Cleaner, listener net.Listener, handle http.HandlerFunc, change ...func(*http.Server)) *Server {
	s := &Server{Listener: listener}
	server := &http.Server{
		Handler: handle, Protocols: new(http.Protocols), ErrorLog: log.New(io.Discard, "", 0), DisableGeneralOptionsHandler: true,
		ConnState: func(_ net.Conn, state http.ConnState) {
			switch state {
			case http.StateNew:
				s.Accepted.Add(1)
				s.Open.Add(1)
			case http.StateClosed, http.StateHijacked:
				s.Open.Add(-1)
			}
		},
	}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	for _, f := range change {
		f(server)
	}
	go server.Serve(listener) //nolint:errcheck // it ends with the listener
	t.Cleanup(func() { _ = server.Close() })
	return s
}

// Named answers each request with a name, and what the request asked for.
func Named(name string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body) // the caller sees the failure too
		fmt.Fprint(w, name, " ", r.RequestURI)
	}
}

// Echo sends a request's body back as it arrives.
func Echo(w http.ResponseWriter, r *http.Request) {
	control := http.NewResponseController(w)
	_, _ = control.EnableFullDuplex(), control.Flush() // the caller sees each failure
	for buffer := make([]byte, 32<<10); ; {
		n, readErr := r.Body.Read(buffer)
		if _, err := w.Write(buffer[:n]); err != nil || readErr != nil || control.Flush() != nil {
			return
		}
	}
}

// Flood answers with data until the caller has gone.
func Flood(w http.ResponseWriter, _ *http.Request) { _, _ = io.Copy(w, Zeros) }

// Zeros has no end.
var Zeros io.Reader = zeros{}

type zeros struct{}

func (zeros) Read(data []byte) (int, error) {
	clear(data)
	return len(data), nil
}

// Client keeps its connections alive, and adds nothing to a request.
type Client struct {
	*http.Transport

	// Dials counts its connections.
	Dials atomic.Int64
}

// HTTP returns a client that speaks one version of HTTP, until t ends.
func (dial Dialer) HTTP(t testkit.Cleaner, http2 bool) *Client {
	c := &Client{Transport: &http.Transport{
		Protocols: new(http.Protocols), DisableCompression: true, MaxIdleConnsPerHost: 64, ExpectContinueTimeout: Timeout,
		HTTP2: &http.HTTP2Config{MaxReceiveBufferPerStream: 64 << 10},
	}}
	c.DialContext = func(context.Context, string, string) (net.Conn, error) {
		c.Dials.Add(1)
		conn, err := dial()
		return struct{ net.Conn }{conn}, err // net/http would go by a TLS connection's ALPN
	}
	c.Protocols.SetHTTP1(!http2)
	c.Protocols.SetUnencryptedHTTP2(http2)
	t.Cleanup(c.CloseIdleConnections)
	return c
}

// NewRequest takes a method and a path, and then lines of headers, as in "GET /a", "X-B: c".
func NewRequest(ctx context.Context, line string, body io.Reader, headers ...string) *http.Request {
	method, target, _ := strings.Cut(line, " ")
	r, err := http.NewRequestWithContext(ctx, method, "http://service"+target, body)
	if err != nil {
		panic(err)
	}
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ": ")
		r.Header.Add(name, value)
	}
	return r
}

// Reply is a whole response, or as much as there was of one.
type Reply struct {
	Status          int
	Header, Trailer http.Header
	Body            string
	Err             error
}

func (r Reply) String() string {
	if r.Err != nil {
		return fmt.Sprintf("error after %d %q: %v", r.Status, r.Body, r.Err)
	}
	return fmt.Sprint(r.Status, " ", r.Body)
}

// Send makes a request, and reads all of its response.
func (c *Client) Send(r *http.Request) Reply {
	response, err := c.RoundTrip(r)
	if err != nil {
		return Reply{Err: err}
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	return Reply{response.StatusCode, response.Header, response.Trailer, string(body), err}
}

// Do is Send for a request as NewRequest takes it. Any but a GET or a HEAD has a short body.
func (c *Client) Do(line string, headers ...string) Reply {
	ctx, cancel := context.WithTimeout(context.Background(), Timeout)
	defer cancel()
	var body io.Reader
	if !strings.HasPrefix(line, "GET ") && !strings.HasPrefix(line, "HEAD ") {
		body = strings.NewReader("body")
	}
	r := NewRequest(ctx, line, body, headers...)
	r.GetBody = nil // or the client itself might repeat it
	return c.Send(r)
}

// Tally makes so many requests of programs that are Named, and counts who answered.
func (c *Client) Tally(t testkit.Cleaner, requests int, line string, headers ...string) map[string]int {
	t.Helper()
	answers := map[string]int{}
	for range requests {
		reply := c.Do(line, headers...)
		testkit.Must(t, reply.Err)
		name, _, _ := strings.Cut(reply.Body, " ")
		if reply.Status != http.StatusOK {
			name = fmt.Sprint(reply.Status)
		}
		answers[name]++
	}
	return answers
}

// Stall opens so many requests, reads nothing of their responses, and returns when data
// has stopped moving. With upload they also send without end. Those that fail are left out.
func (c *Client) Stall(t testkit.Cleaner, requests int, line string, upload bool) (bodies []io.ReadCloser) {
	ctx, cancel := context.WithCancel(context.Background())
	t.Cleanup(cancel)
	var mu sync.Mutex
	var wg sync.WaitGroup
	sent := &countingReader{}
	for range requests {
		r := NewRequest(ctx, line, nil)
		if upload {
			r = NewRequest(ctx, line, sent)
		}
		wg.Go(func() {
			if response, err := c.RoundTrip(r); err == nil && response.StatusCode != http.StatusOK {
				_ = response.Body.Close()
			} else if err == nil {
				mu.Lock()
				defer mu.Unlock()
				bodies = append(bodies, response.Body)
				// net/http overlooks a cancellation while an upload waits for its window.
				t.Cleanup(func() { _ = response.Body.Close() })
			}
		})
	}
	wg.Wait()
	last, since := int64(-1), time.Now()
	wait.Poll(Timeout, func() bool {
		if now := sent.Load(); now != last {
			last, since = now, time.Now()
		}
		return time.Since(since) > time.Second
	})
	return bodies
}

type countingReader struct{ atomic.Int64 }

func (r *countingReader) Read(data []byte) (int, error) {
	r.Add(int64(len(data)))
	return Zeros.Read(data)
}

package proxy_test

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"strings"
	"sync"
	"testing"
	"time"

	consul "github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/footprint"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/forward"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/meshtest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// The limit is the task's cgroup's, so the kernel judges this.
func (w *world) memoryUnderHTTP(t *testing.T) {
	const limit = "resources { memory = 32 }"
	for _, protocol := range []string{"http", "http2"} {
		name := "bulk-" + protocol
		w.intend(t, "to-"+name, name, allow)
		w.setProtocol(t, name, protocol)
		slow := &slowProgram{}
		s := w.serveHTTP(t, consul.AgentServiceRegistration{Name: name}, func(out http.ResponseWriter, r *http.Request) {
			map[string]http.HandlerFunc{"/echo": meshtest.Echo, "/flood": meshtest.Flood, "/slow": slow.serve, "/": meshtest.Named("bulk")}[r.URL.Path](out, r)
		}, limit)
		caller, dial := w.call(t, w.servers, "to-"+name, name, limit)
		client := dial.HTTP(t, protocol == "http2")
		waitReply(t, client, "GET /", "200 bulk")
		_, in := w.processes(t, s.Task)
		_, out := w.processes(t, caller)
		private := func() (most uint64) {
			for _, pid := range []int{in.PID, out.PID} {
				p, err := footprint.Read(pid) // it fails if that proxy has died
				testkit.Must(t, err)
				most = max(most, p.Private)
			}
			return most
		}

		response, err := client.RoundTrip(meshtest.NewRequest(t.Context(), "POST /echo", io.LimitReader(meshtest.Zeros, 1<<30)))
		testkit.Must(t, err)
		var sizes []uint64
		for range 8 {
			_, err = io.CopyN(io.Discard, response.Body, 1<<27)
			testkit.Must(t, err)
			sizes = append(sizes, private()>>10)
		}
		testkit.Must(t, response.Body.Close())
		if t.Logf("%s: KiB during the echo: %d", protocol, sizes); sizes[7] > 12<<10 || sizes[7] > sizes[3]+2<<10 {
			t.Errorf("%s: the memory was not flat", protocol)
		}

		stalled := client.Stall(t, 50, "GET /flood", false)
		wantReply(t, client.Do("GET /"), "200 bulk")
		t.Logf("%s: %d KiB with fifty stalled downloads", protocol, private()>>10)
		for _, body := range stalled {
			_, err = io.CopyN(io.Discard, body, 4<<20)
			testkit.Must(t, errors.Join(err, body.Close()))
		}
		if len(stalled) != 50 {
			t.Errorf("%s: only %d downloads began", protocol, len(stalled))
		}

		t.Run("more than fit, stalled both ways", func(t *testing.T) {
			client.Stall(t, 330, "POST /echo", true)
			t.Logf("%s: %d KiB", protocol, private()>>10)
			waitReply(t, dial.HTTP(t, protocol == "http2"), "GET /", "200 bulk") // they lock no other caller out
		})
		waitReply(t, client, "GET /", "200 bulk")
		t.Run("more than fit, sent whole and not answered", func(t *testing.T) {
			slow.upload(t, client, 330)
			t.Logf("%s: %d KiB", protocol, private()>>10)
		})
		waitReply(t, client, "GET /", "200 bulk")
		private()
	}
}

// slowProgram reads each request, and never answers.
type slowProgram struct{ begun, read sync.Map }

func (p *slowProgram) serve(_ http.ResponseWriter, r *http.Request) {
	p.begun.Store(r.URL.RawQuery, true)
	_, _ = io.Copy(io.Discard, r.Body) // a proxy may cut it
	p.read.Store(r.URL.RawQuery, true)
	<-r.Context().Done()
}

// upload sends no body until every request has been admitted or refused. Each is then as
// large as a proxy keeps for another attempt.
func (p *slowProgram) upload(t *testing.T, client *meshtest.Client, requests int) {
	var ended, conns sync.Map
	bodies := map[string]*io.PipeWriter{}
	for i := range requests {
		id := fmt.Sprint(i)
		from, to := io.Pipe()
		bodies[id] = to
		t.Cleanup(func() { _ = to.Close() })
		ctx := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{GotConn: func(got httptrace.GotConnInfo) { conns.Store(id, got.Conn) }})
		go func() {
			client.Send(meshtest.NewRequest(ctx, "POST /slow?"+id, io.MultiReader(strings.NewReader("a"), from)))
			ended.Store(id, true)
		}()
	}
	// A crowded proxy may reset a connection. net/http then closes it, but does not return
	// while it waits for more of the body.
	wasReset := func(id string) bool {
		value, _ := conns.Load(id)
		conn, ok := value.(net.Conn)
		return ok && errors.Is(conn.SetWriteDeadline(time.Time{}), net.ErrClosed)
	}
	allIn := func(set *sync.Map) func() bool {
		return func() bool {
			for id := range bodies {
				_, in := set.Load(id)
				if _, over := ended.Load(id); !in && !over && !wasReset(id) {
					return false
				}
			}
			return true
		}
	}
	cluster.Until(t, "each request to arrive or fail", allIn(&p.begun))
	for _, to := range bodies {
		go func() {
			_, err := to.Write(make([]byte, forward.MaxReplay-1))
			to.CloseWithError(err)
		}()
	}
	cluster.Until(t, "each body to arrive or fail", allIn(&p.read))
}

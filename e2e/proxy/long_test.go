//go:build long

package proxy_test

import (
	"bytes"
	"io"
	"net"
	"testing"
	"time"

	consul "github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/meshtest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// The time that passes is what these test, so they wait it out.
func TestLongConnections(t *testing.T) {
	w := newWorld(t)
	through := func(t *testing.T, name string, handle func(net.Conn)) (*meshtest.Server, *cluster.Task, *net.TCPConn) {
		t.Parallel()
		w.intend(t, "to-"+name, name, allow)
		program, port := meshtest.Serve(testkit.Listen(t), handle), cluster.FreePort(t)
		register(t, w.Consul, consul.AgentServiceRegistration{Name: name, Port: port})
		w.runProxy(t, w.servers, name, name, inbound(port, program.Port()), "")
		task, dial := w.call(t, w.agent, "to-"+name, name, "")
		conn, err := dial()
		testkit.Must(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		return program, task, conn.(*net.TCPConn)
	}

	t.Run("quiet for an hour", func(t *testing.T) {
		_, _, conn := through(t, "quiet", meshtest.Greet("quiet"))
		_, err := meshtest.Ask(conn, "before")
		testkit.Must(t, err)
		if waitCut(conn, time.Now().Add(61*time.Minute)) == nil {
			t.Fatal("the connection was cut")
		}
		_, err = meshtest.Ask(conn, "after")
		testkit.Must(t, err)
	})
	for _, protocol := range []string{"http", "grpc"} {
		t.Run("a silent stream in "+protocol, func(t *testing.T) {
			t.Parallel()
			w.setProtocol(t, "silent-"+protocol, protocol)
			w.intend(t, "to-silent-"+protocol, "silent-"+protocol, allow)
			w.serveHTTP(t, consul.AgentServiceRegistration{Name: "silent-" + protocol}, pause(6*time.Minute), "")
			_, dial := w.call(t, w.agent, "to-silent-"+protocol, "silent-"+protocol, "")
			wantReply(t, dial.HTTP(t, protocol == "grpc").Send(meshtest.NewRequest(t.Context(), "GET /", nil)), "200 before after")
		})
	}
	t.Run("a reply that trickles after a half-close", func(t *testing.T) {
		const pieces = 12
		_, _, conn := through(t, "trickle", func(conn net.Conn) {
			request, _ := io.ReadAll(conn)
			for range pieces {
				time.Sleep(30 * time.Second)
				_, _ = conn.Write(request) // the caller counts them
			}
		})
		_, err := conn.Write([]byte("x"))
		testkit.Must(t, err)
		testkit.Must(t, conn.CloseWrite())
		if reply, err := io.ReadAll(conn); err != nil || !bytes.Equal(reply, bytes.Repeat([]byte("x"), pieces)) {
			t.Errorf("got %q and %v, want %d pieces", reply, err, pieces)
		}
	})
	t.Run("half-closed and silent", func(t *testing.T) {
		_, task, conn := through(t, "silent", func(net.Conn) { <-t.Context().Done() })
		testkit.Must(t, conn.CloseWrite())
		testkit.Must(t, waitCut(conn, time.Now().Add(6*time.Minute)))
		cluster.Until(t, "the proxy to free the pair", func() bool {
			out, _ := w.leaf(t, task, "status")
			return bytes.Contains([]byte(out), []byte("= 0 open"))
		})
	})
}

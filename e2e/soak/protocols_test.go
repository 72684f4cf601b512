package main

import (
	"net"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/meshtest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// Otherwise a call to a proxy that is being killed would be counted as one that hung.
func TestCallEndsWhenItsConnectionBreaksBeforeAnyAnswer(t *testing.T) {
	for _, p := range protocols {
		t.Run(p.name, func(t *testing.T) {
			listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
			testkit.Must(t, err)
			defer listener.Close()
			meshtest.Serve(listener, func(conn net.Conn) { _, _ = conn.Read(make([]byte, 1)) })
			ended := make(chan error, 1)
			go func() {
				stream, err := p.client(t.Context(), cluster.Host{}, listener.Addr().String())(t.Context())
				if err == nil {
					_, _ = stream.Write([]byte("friend\n"))
					_, err = stream.Read(make([]byte, 1))
				}
				ended <- err
			}()
			select {
			case err := <-ended:
				if err == nil {
					t.Error("the call got an answer")
				}
			case <-time.After(10 * time.Second):
				t.Error("the call still waits")
			}
		})
	}
}

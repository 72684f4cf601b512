package main

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	consul "github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/meshtest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// deny has a connection open to each proxy on the node, and denies them all with one intention.
func (b *bench) deny(t cluster.TB) {
	a := b.arenaFor(t, leafServers)
	a.noLogs = true
	program := meshtest.Serve(testkit.Listen(t), meshtest.Greet("program"))
	leaf, _, err := a.Consul.Agent().ConnectCALeaf("caller", nil)
	testkit.Must(t, err)
	caller, err := tls.X509KeyPair([]byte(leaf.CertPEM), []byte(leaf.PrivateKeyPEM))
	testkit.Must(t, err)
	proxies := contender{name: leafProxy.name, issuer: leafServers.issuer, group: `network {
		port "mesh" {}
	}`, task: fmt.Sprintf("driver = \"leaf\"\nconfig {%s\nproxy {\ninbound {\nlisten = \"${NOMAD_ADDR_mesh}\"\nto = %d\n}\n}\n}", leafService, program.Port())}

	var dialers []meshtest.Dialer
	for _, step := range []struct {
		proxies int
		goal    float64
	}{{1, 100}, {100, 2000}} {
		for _, task := range a.launch(t, proxies, step.proxies-len(dialers)).tasks {
			dialers = append(dialers, meshtest.TCP(task.Addr(t, "mesh")).TLS(caller, nil))
		}
		m := measure{fmt.Sprint("From a deny in Consul to the last closed connection, proxies on the node: ", step.proxies), "ms", []goal{{ours, "", step.goal}}}
		for range b.rounds {
			within(t, func(t cluster.TB) { b.report.add(t, m, proxies.name, milliseconds(a.timeDeny(t, dialers))) })
		}
	}
}

func (a *arena) timeDeny(t cluster.TB, dialers []meshtest.Dialer) time.Duration {
	var conns []net.Conn
	for _, dial := range dialers {
		cluster.Eventually(t, "the caller to be allowed", func() error { return dial.Reaches("program") })
		conns = append(conns, dial.Open(t))
	}
	time.Sleep(settle) // so that no limit on the rate of queries is still in force from the last change
	began := time.Now()
	id := a.intend(t, "caller", "*", consul.IntentionActionDeny)
	for _, conn := range conns {
		testkit.Must(t, conn.SetReadDeadline(began.Add(meshtest.Timeout)))
		if _, err := conn.Read(make([]byte, 1)); err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
			t.Fatalf("a denied connection is still open: %v", err)
		}
	}
	took := time.Since(began)
	_, err := a.Consul.Connect().IntentionDelete(id, nil) //nolint:staticcheck // its successor needs Consul 1.9
	testkit.Must(t, err)
	return took
}

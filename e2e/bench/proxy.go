package main

import (
	"fmt"
	"io"
	"net"
	"strings"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/meshtest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

const (
	newConnections = 300
	roundTrips     = 5000
	bulkBytes      = 512 << 20
)

var (
	ours = []contender{leafProxy}

	idleProxyMemory = measure{"Private memory of an idle proxy", "MiB", []goal{{ours, "", 5}, {ours, builtInProxy.name, 0.5}, {ours, haproxy.name, 1}}}
	connectTime     = measure{"A new connection through both proxies, and one reply", "ms", []goal{{ours, builtInProxy.name, 0.3}, {ours, haproxy.name, 1}}}
	roundTripTime   = measure{"A round trip of 512 bytes through both proxies", "µs", []goal{{ours, haproxy.name, 0.9}}}
	// HAProxy's time divided by 1.1 is 1.1 times its throughput.
	bulkTime = measure{"One GiB through both proxies", "s", []goal{{ours, haproxy.name, 1 / 1.1}}}
)

// proxy starts new processes for each round, so that none has grown in an earlier one.
func (b *bench) proxy(t cluster.TB) {
	need(t, "haproxy")
	a := b.arenaFor(t, leafServers)
	// It greets, and after the word "bulk" it only reads.
	program := meshtest.Serve(testkit.Listen(t), func(conn net.Conn) {
		first := make([]byte, len("hello\n"))
		if _, err := io.ReadFull(conn, first); err == nil && string(first) == "bulk!\n" {
			_, _ = io.CopyN(io.Discard, conn, bulkBytes) // the caller reports a failure
		}
		fmt.Fprintf(conn, "program: %s", first)
		meshtest.Greet("program")(conn)
	})
	b.interleave(withEnvoy(leafProxy, builtInProxy, haproxy, noProxy), func(c contender) {
		within(t, func(t cluster.TB) {
			pair := a.startPair(t, c, pairSpec{program: program.Addr().String(), memory: smallProxy})
			cluster.Eventually(t, "a call through "+c.name, func() error { return pair.dial.Reaches("program") })
			if pair.inbound != nil {
				b.report.add(t, idleProxyMemory, c.name, a.memory(t, pair))
			}
			a.measureSpeed(t, c, pair.dial)
		})
	})
}

// connections opens ever more of them, each of which has carried one line.
func (b *bench) connections(t cluster.TB) {
	const few, many, memory = 500, 5000, 640
	need(t, "haproxy")
	a := b.arenaFor(t, leafServers)
	program := meshtest.Serve(testkit.Listen(t), meshtest.Greet("program"))
	total := measure{fmt.Sprintf("Private memory of a proxy with %d connections", few), "MiB", []goal{{ours, builtInProxy.name, 0.4}, {ours, haproxy.name, 1}}}
	growth := measure{fmt.Sprintf("Memory for each connection, at %d against %d", many, few), "times", []goal{{ours, "", 1.1}}}
	b.interleave(withEnvoy(leafProxy, builtInProxy, haproxy), func(c contender) {
		within(t, func(t cluster.TB) {
			pair := a.startPair(t, c, pairSpec{program: program.Addr().String(), memory: memory})
			cluster.Eventually(t, "a call through "+c.name, func() error { return pair.dial.Reaches("program") })
			idle, open, each := a.memory(t, pair), 0, map[int]float64{}
			for _, count := range []int{few, many} {
				for ; open < count; open++ {
					pair.dial.Open(t)
				}
				now := a.memory(t, pair)
				if each[count] = 1024 * (now - idle) / float64(count); count == few {
					b.report.add(t, total, c.name, now)
				}
				b.report.add(t, measure{title: fmt.Sprint("Memory for each connection, at ", count), unit: "KiB"}, c.name, each[count])
			}
			b.report.add(t, growth, c.name, each[many]/each[few])
		})
	})
}

func (a *arena) measureSpeed(t cluster.TB, c contender, dial meshtest.Dialer) {
	began := time.Now()
	dial.Tally(t, newConnections)
	a.bench.report.add(t, connectTime, c.name, milliseconds(time.Since(began))/newConnections)

	conn, line := dial.Open(t), strings.Repeat("x", 511)
	began = time.Now()
	for range roundTrips {
		_, err := meshtest.Ask(conn, line)
		testkit.Must(t, err)
	}
	a.bench.report.add(t, roundTripTime, c.name, 1000*milliseconds(time.Since(began))/roundTrips)

	conn, err := dial()
	testkit.Must(t, err)
	defer conn.Close()
	began = time.Now()
	_, err = conn.Write([]byte("bulk!\n"))
	for sent, chunk := 0, make([]byte, 1<<20); err == nil && sent < bulkBytes; sent += len(chunk) {
		_, err = conn.Write(chunk)
	}
	if err == nil {
		_, err = conn.Read(make([]byte, 1))
	}
	testkit.Must(t, err)
	a.bench.report.add(t, bulkTime, c.name, time.Since(began).Seconds()*(1<<30)/bulkBytes)
}

package main

import (
	"crypto/x509"
	"encoding/pem"
	"errors"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// A fault breaks one thing, and returns once that is repaired.
type fault struct {
	name   string
	inject func(*world, cluster.TB)
}

var faults = []fault{
	{"rotate the CA", (*world).rotateCA},
	{"kill the plugin", (*world).killPlugin},
	{"kill the Nomad client", func(w *world, t cluster.TB) { w.endClient(t, w.nodes[0].nomad.Kill) }},
	{"stop the Nomad client", func(w *world, t cluster.TB) { w.endClient(t, w.nodes[0].nomad.Stop) }},
	{"kill a Consul agent", (*world).killConsulAgent},
	{"kill Consul's leader", (*world).killLeader},
	{"cut a node's link", func(w *world, t cluster.TB) { w.cutNode(t, 0) }},
	{"cut the link of Consul's leader", (*world).cutLeader},
	{"fill a task's secrets/", (*world).fillSecrets},
	{"start and stop jobs", (*world).changeVisitors},
	{"upgrade the plugin", (*world).upgradePlugin},
	{"kill a proxy", func(w *world, t cluster.TB) { w.killPartOfProxyTask(t, "proxy") }},
	{"kill a proxy's shim", func(w *world, t cluster.TB) { w.killPartOfProxyTask(t, "shim") }},
	{"flip an intention", (*world).flipIntention},
	{"replace an instance", (*world).replaceInstance},
}

// longCut comes in every third pass. Certificates expire during it, and the
// tasks must live on and recover.
var longCut = fault{"cut a node's link until its certificates expire", func(w *world, t cluster.TB) { w.cutNode(t, leafLife) }}

// injectFaults deals the kinds in shuffled passes, and always ends the first.
func (w *world) injectFaults(t cluster.TB) {
	began := time.Now()
	for pass := 1; ; pass++ {
		deck := slices.Clone(faults)
		if pass%3 == 0 && w.shortLeaves() {
			deck = append(deck, longCut)
		}
		w.random.Shuffle(len(deck), func(i, j int) { deck[i], deck[j] = deck[j], deck[i] })
		for _, f := range deck {
			if pass > 1 && time.Since(began) >= w.duration {
				return
			}
			w.faults++
			t.Logf("%s  fault %d: %s", time.Now().Format(time.TimeOnly), w.faults, f.name)
			f.inject(w, t)
			w.pause(1, 5)
		}
	}
}

func (w *world) pause(leastSeconds, mostSeconds int) {
	time.Sleep(time.Duration(1000*leastSeconds+w.random.IntN(1000*(mostSeconds-leastSeconds))) * time.Millisecond)
}

// hold leaves a node broken for a while. Half the time the CA changes meanwhile,
// so that the node has work to catch up on.
func (w *world) hold(t cluster.TB) {
	if w.random.IntN(2) == 0 {
		w.rotateCA(t)
	}
	w.pause(2, 8)
}

func (w *world) rotateCA(t cluster.TB) {
	t.Logf("%s    new root", time.Now().Format(time.TimeOnly))
	w.checker.rotating()
	if w.vault != nil {
		w.vault.MoveCA(t)
	} else {
		w.RotateCA(t)
	}
	for _, root := range w.Roots(t).Roots {
		if block, _ := pem.Decode([]byte(root.RootCertPEM)); root.Active {
			cert, err := x509.ParseCertificate(block.Bytes)
			testkit.Must(t, err)
			w.checker.rotated(cert)
		}
	}
}

// upgradePlugin changes between two builds, so that each drives the other's shims and proxies.
func (w *world) upgradePlugin(t cluster.TB) {
	n := w.nodes[0]
	w.builds[0], w.builds[1] = w.builds[1], w.builds[0]
	n.nomad.Config.PluginBinary = w.builds[0]
	w.endClient(t, n.nomad.Stop)
}

// killPlugin, like endClient, leaves the second node alone, so that its plugin's leaks
// add up over the run. It strikes while renewals and reloads are under way.
func (w *world) killPlugin(t cluster.TB) {
	n := w.nodes[0]
	defer w.checker.outage(driverAway, n)()
	w.rotateCA(t)
	w.pause(0, 2)
	n.nomad.KillPlugin(t)
	n.nomad.PluginPID(t)
}

func (w *world) endClient(t cluster.TB, end func(cluster.TB)) {
	n := w.nodes[0]
	defer w.checker.outage(driverAway, n)()
	end(t)
	w.hold(t)
	n.nomad.Start(t)
}

func (w *world) killConsulAgent(t cluster.TB) {
	n := pick(w.random, w.nodes)
	defer w.checker.outage(consulAway, n)()
	n.consul.Kill(t)
	w.hold(t)
	n.consul.Start(t)
	w.awaitInstances(t)
}

func (w *world) killLeader(t cluster.TB) {
	leader := w.awaitConsul(t)
	mended := w.checker.outage(consulAway, w.nodes...)
	leader.Kill(t)
	w.awaitSuccessor(t, leader)
	mended()
	w.pause(1, 4)
	leader.Launch(t)
	w.awaitConsul(t)
}

// cutLeader counts as an outage until the link is back, since a request that
// went to the silent host waits out its deadline.
func (w *world) cutLeader(t cluster.TB) {
	leader := w.awaitConsul(t)
	mended := w.checker.outage(consulAway, w.nodes...)
	w.serverHosts[leader].Silence(t)
	w.awaitSuccessor(t, leader)
	w.pause(1, 4)
	w.serverHosts[leader].Reconnect(t)
	mended()
	w.awaitConsul(t)
}

func (w *world) awaitSuccessor(t cluster.TB, leader *cluster.ConsulAgent) {
	survivor := w.ConsulServers[(slices.Index(w.ConsulServers, leader)+1)%len(w.ConsulServers)]
	cluster.Eventually(t, "a new leader", func() error {
		address, err := survivor.API.Status().Leader()
		if err == nil && (address == "" || address == leader.RPCAddr) {
			return errors.New("there is none yet")
		}
		return err
	})
}

// cutNode first lets TCP recover from the last cut. TCP resends at doubling intervals, so that can
// take as long again as the cut did. If this cut dropped the resent packet, a call would seem to hang.
func (w *world) cutNode(t cluster.TB, extra time.Duration) {
	if left := time.Until(w.tcpRecoversAt); left > 0 {
		t.Logf("            in %s, when TCP has recovered from the last cut", left.Round(time.Second))
		time.Sleep(left)
	}
	n, began := pick(w.random, w.nodes), time.Now()
	defer w.checker.outage(consulAway, n)()
	defer w.checker.disrupt(func(call) bool { return true })() // one end of a call may be on either node
	n.host.Silence(t)
	w.hold(t)
	time.Sleep(extra)
	n.host.Reconnect(t)
	w.tcpRecoversAt = time.Now().Add(time.Since(began) + slack)
	n.consul.WaitReady(t)
	w.awaitInstances(t)
}

func (w *world) fillSecrets(t cluster.TB) {
	// Nomad's tmpfs holds 1 MiB. The bound protects the disk if it is not there.
	const most = 16 << 20
	p := pick(w.random, w.residents)
	defer w.checker.outage(driverAway, p.node)()
	filler := p.task.Path("secrets/filler")
	if err := os.WriteFile(filler, make([]byte, most), 0o600); !errors.Is(err, syscall.ENOSPC) {
		t.Fatalf("fill %s: got %v, want no space left", filler, err)
	}
	w.rotateCA(t)
	w.pause(3, 8)
	testkit.Must(t, os.Remove(filler))
}

func (w *world) changeVisitors(t cluster.TB) {
	w.stopVisitors(t)
	for _, n := range w.nodes {
		n.nomad.WaitReady(t)
		w.visitors = append(w.visitors, w.startPeer(t, n, pick(w.random, modes)))
	}
}

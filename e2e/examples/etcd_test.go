package examples_test

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestEtcdLosesNoWriteThroughRotations(t *testing.T) {
	testkit.NeedRoot(t, "for volumes")
	page, err := os.ReadFile("../../docs/recipes.md")
	testkit.Must(t, err)
	s := stage{Cluster: cluster.Start(t, cluster.Config{Clients: 2, Client: cluster.NomadConfig{
		Plugin: pluginSettings(t, page) + `rotation_window = "1s"`,
		HCL:    fmt.Sprintf("client {\nhost_volume \"etcd\" { path = %q }\n}", t.TempDir()),
	}})}
	var list, endpoints []string
	for i := range 3 {
		port := cluster.FreePort(t)
		list = append(list, fmt.Sprintf(`{ node = %q, ip = "127.0.0.1", client = %d, peer = %d }`, s.Clients[i%2].Name, port, cluster.FreePort(t)))
		endpoints = append(endpoints, fmt.Sprint("127.0.0.1:", port))
	}
	job := s.run(t, "etcd", "members=["+strings.Join(list, ",")+"]", fmt.Sprint("stagger_seconds=", int(cluster.Scale(5*time.Second).Seconds())))
	caller, stranger, members := mesh.NewPeer(t, s.Cluster, "caller"), mesh.NewPeer(t, s.Cluster, "caller-2"), job.Tasks(t, "etcd", 3)
	waitForStarts := func(count int) {
		t.Helper()
		for _, member := range members {
			member.WaitLog(t, etcdReady, count)
			s.wantReloadCheckOK(t, member)
		}
	}
	waitForStarts(1)

	for _, port := range []string{members[0].Addr(t, "client"), members[0].Addr(t, "peer")} {
		for who, peer := range map[string]mesh.Peer{"another service": stranger, "a client without a certificate": caller.WithoutCertificate()} {
			mesh.WantRefused(t, who, "", func() (mesh.Reply, error) { return mesh.Get(port+"/version", peer.TLS(t, "etcd"), "") })
		}
	}

	w := &etcdWriter{as: caller, endpoints: endpoints}
	stop := w.start(t)
	t.Log("a routine renewal")
	for _, client := range s.Clients {
		testkit.Must(t, client.Command(t, s.PluginBinary(t), "renew", "-state-dir", client.StateDir, "-job", "etcd").Run())
	}
	waitForStarts(1)
	for rotation := range 3 {
		s.RotateCA(t)
		waitForStarts(rotation + 2)
	}
	last := w.written.Load()
	cluster.Until(t, "more writes", func() bool { return w.written.Load() > last+3 || t.Failed() })
	stop()

	for _, endpoint := range endpoints {
		out, err := w.etcdctl(endpoint, "get", "--prefix", "--keys-only", "key")
		if keys := len(strings.Fields(out)); err != nil || keys != int(w.written.Load()) {
			t.Errorf("%s has %d of %d keys: %v", endpoint, keys, w.written.Load(), err)
		}
	}
	var outages [][2]time.Time
	for _, member := range members {
		stops, starts := etcdTimes(member, "received signal; shutting down"), etcdTimes(member, etcdReady)
		if len(stops) != 3 || len(starts) != 4 {
			t.Fatalf("a member stopped at %v and started at %v, want one restart for each rotation", stops, starts)
		}
		for i, stopped := range stops {
			outages = append(outages, [2]time.Time{stopped, starts[i+1]})
		}
	}
	slices.SortFunc(outages, func(a, b [2]time.Time) int { return a[0].Compare(b[0]) })
	for i, outage := range outages[1:] {
		if !outage[0].After(outages[i][1]) {
			t.Errorf("two members were down together: %v and %v", outages[i], outage)
		}
	}
	t.Logf("%d writes, of which %d went to a second member", w.written.Load(), w.repeated)
}

const etcdReady = "published local member to cluster through raft"

func etcdTimes(member *cluster.Task, message string) (times []time.Time) {
	for line := range strings.Lines(member.Stderr()) {
		var entry struct {
			TS  time.Time
			Msg string
		}
		if json.Unmarshal([]byte(line), &entry) == nil && entry.Msg == message {
			times = append(times, entry.TS)
		}
	}
	return times
}

// etcdWriter puts one key after another, each on a new connection.
type etcdWriter struct {
	as        mesh.Peer
	endpoints []string
	written   atomic.Int64
	repeated  int
}

func (w *etcdWriter) etcdctl(endpoint string, args ...string) (string, error) {
	pair := w.as.Task.Path("secrets/tls/combined.pem")
	out, err := exec.Command("etcdctl", append([]string{
		"--endpoints", "https://" + endpoint, "--cert", pair, "--key", pair, "--cacert", w.as.Task.Path("secrets/tls/ca.pem"),
		"--command-timeout", cluster.Scale(3 * time.Second).String(),
	}, args...)...).CombinedOutput()
	if err != nil {
		err = fmt.Errorf("%s: %w: %s", endpoint, err, out)
	}
	return string(out), err
}

// start writes to each member in turn. A write that meets a member as it stops goes to the next, which must take it.
func (w *etcdWriter) start(t *testing.T) (stop func()) {
	ctx, cancel := context.WithTimeout(t.Context(), cluster.Scale(10*time.Minute))
	var wg sync.WaitGroup
	wg.Go(func() {
		for n := 0; ctx.Err() == nil; n++ {
			key := fmt.Sprint("key", n)
			if _, first := w.etcdctl(w.endpoints[n%3], "put", key, "value"); first != nil {
				w.repeated++
				if _, second := w.etcdctl(w.endpoints[(n+1)%3], "put", key, "value"); second != nil {
					t.Errorf("two members refused a write:\n%v\n%v", first, second)
					return
				}
			}
			w.written.Add(1)
		}
	})
	stop = func() {
		cancel()
		wg.Wait()
	}
	t.Cleanup(stop)
	return stop
}

// Package examples_test runs the jobs in example/ as they are, with the real
// programs and under the default sandbox.
package examples_test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// stage is what a recipe's test works with.
type stage struct {
	*cluster.Cluster

	// caller is the service that the recipes admit. stranger is one that they do
	// not, whose name begins with the caller's.
	caller, stranger mesh.Peer
	// rotate returns once the CA has a new root, and both peers a new leaf.
	rotate func()
	// metrics is the plugin's metrics_address.
	metrics string
}

// A rotation affects the whole cluster, so the recipes run side by side and
// share one. They are goroutines rather than parallel tests, of which only so
// many run at once.
func TestExamples(t *testing.T) {
	testkit.NeedRoot(t, "the examples switch users and bind port 443")
	page, err := os.ReadFile("../../docs/recipes.md")
	testkit.Must(t, err)
	metrics := fmt.Sprint("127.0.0.1:", cluster.FreePort(t))
	c := cluster.Start(t, cluster.Config{Client: cluster.NomadConfig{
		Plugin:  pluginSettings(t, page) + fmt.Sprintf("rotation_window = \"1s\"\nmetrics_address = %q", metrics),
		Drivers: []string{"exec"},
		HCL:     smallChroot(t) + postgresqlVolume(t),
	}})
	caller, stranger := mesh.NewPeer(t, c, "caller"), mesh.NewPeer(t, c, "caller-2")
	oldCaller, oldStranger := caller.Task.Certificate(t), stranger.Task.Certificate(t)

	var ready, done sync.WaitGroup
	rotated := make(chan struct{})
	defer done.Wait()
	defer close(rotated)
	for name, recipe := range map[string]func(*testing.T, stage){
		"nginx": testNginx, "haproxy": testHAProxy, "postgresql": testPostgreSQL, "redis": testRedis,
		"traefik": testTraefik, "java": testJava, "native": testNative, "siblings": testSiblings,
		"python": testPython, "node": testNode, "prometheus": testPrometheus, "dashboard": testDashboard,
	} {
		ready.Add(1)
		arrive := sync.OnceFunc(ready.Done)
		done.Go(func() {
			defer arrive()
			t.Run(name, func(t *testing.T) {
				recipe(t, stage{Cluster: c, caller: caller, stranger: stranger, metrics: metrics, rotate: func() {
					arrive()
					<-rotated
				}})
			})
		})
	}
	ready.Wait()
	c.RotateCA(t)
	caller.Task.WaitNewCertificate(t, oldCaller)
	stranger.Task.WaitNewCertificate(t, oldStranger)
}

// pluginSettings returns the body of config in the first plugin block of a page.
func pluginSettings(t *testing.T, page []byte) string {
	t.Helper()
	block := regexp.MustCompile(`(?s)plugin "nomad-driver-leaf" \{\s+config \{((?:.*?\n)??) *\}[^\n]*\n\}`).FindSubmatch(page)
	if block == nil {
		t.Fatalf("no plugin block in:\n%s", page)
	}
	return string(block[1])
}

// smallChroot spares each exec task a copy of /usr.
func smallChroot(t *testing.T) string {
	t.Helper()
	var entries strings.Builder
	for _, file := range mesh.NginxFiles(t) {
		target, err := filepath.EvalSymlinks(file)
		testkit.Must(t, err)
		fmt.Fprintf(&entries, "%q = %q\n", target, file)
	}
	return "client {\nchroot_env {\n" + entries.String() + "}\n}"
}

func (s stage) source(t *testing.T, name string) string {
	t.Helper()
	hcl, err := os.ReadFile("../../example/" + name + ".nomad.hcl")
	testkit.Must(t, err)
	return string(hcl)
}

func (s stage) run(t *testing.T, name string, vars ...string) *cluster.Job {
	t.Helper()
	return s.Run(t, s.source(t, name), vars...)
}

// https returns a maker of calls to the task's port "https", once the task runs.
func https(t *testing.T, task *cluster.Task, service string) func(peer mesh.Peer, authorization string) mesh.Call {
	t.Helper()
	task.WaitRunning(t)
	address := task.Addr(t, "https")
	return func(peer mesh.Peer, authorization string) mesh.Call {
		return func() (mesh.Reply, error) { return mesh.Get(address, peer.TLS(t, service), authorization) }
	}
}

func plainHTTP(address string) mesh.Call {
	return func() (mesh.Reply, error) { return mesh.Get(address, nil, "") }
}

func wantNoRestart(t *testing.T, task *cluster.Task) {
	t.Helper()
	if restarts := task.State(t).Restarts; restarts > 0 {
		t.Errorf("Nomad restarted task %s %d times", task.Name, restarts)
	}
}

// wantReloadCheckOK waits until the driver has seen a program serve the files of the allocation's
// leaf task, and wants no failure on the way.
func (s stage) wantReloadCheckOK(t *testing.T, task *cluster.Task) {
	t.Helper()
	want := fmt.Sprintf(`{"task":%q,"result":"ok","serial":%q`, task.Name, identity.Serial(task.Certificate(t).Leaf))
	cluster.Eventually(t, "the reload_check to pass", func() error {
		out, err := task.Client.Command(t, s.PluginBinary(t), "status", "-json", "-state-dir", task.Client.StateDir, task.AllocID).Output()
		if !strings.Contains(strings.Join(strings.Fields(string(out)), ""), want) {
			return fmt.Errorf("the status is %s", out)
		}
		return err
	})
	for name, state := range task.Alloc(t).TaskStates {
		for _, event := range state.Events {
			if strings.Contains(event.DisplayMessage, "reload_check") {
				t.Errorf("task %s: %s", name, event.DisplayMessage)
			}
		}
	}
}

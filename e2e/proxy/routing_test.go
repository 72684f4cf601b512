package proxy_test

import (
	"cmp"
	"fmt"
	"maps"
	"sync"
	"testing"
	"time"

	consul "github.com/hashicorp/consul/api"
	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/meshtest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// waitTally waits until calls are shared out exactly so.
func waitTally(t *testing.T, dial meshtest.Dialer, limit time.Duration, want map[string]int) {
	t.Helper()
	calls := 0
	for _, n := range want {
		calls += n
	}
	cluster.Within(t, limit, fmt.Sprint("calls to be answered by ", want), func() error {
		if got := dial.Tally(t, calls); !maps.Equal(got, want) {
			return fmt.Errorf("they were answered by %v", got)
		}
		return nil
	})
}

func (w *world) discoveryChain(t *testing.T) {
	for id, version := range map[string]string{"blue": "1", "green": "2"} {
		w.instance(t, consul.AgentServiceRegistration{Name: "books", ID: id, Meta: map[string]string{"version": version}})
	}
	w.instance(t, consul.AgentServiceRegistration{Name: "archive"})
	_, dial := w.call(t, w.agent, "reader", "library", "")
	if _, err := dial.Call(); err == nil {
		t.Fatal("a service with no instances answered")
	}
	w.configure(t, `{"Kind": "service-resolver", "Name": "library", "Redirect": {"Service": "books"}}`)
	waitReaches(t, dial, "blue")
	waitTally(t, dial, time.Minute, map[string]int{"blue": 2, "green": 2})

	w.configure(t, `{"Kind": "service-resolver", "Name": "books", "DefaultSubset": "new",
		"Subsets": {"new": {"Filter": "Service.Meta.version == 2"}}, "Failover": {"*": {"Service": "archive"}}}`)
	waitTally(t, dial, time.Minute, map[string]int{"green": 4})
	testkit.Must(t, w.Consul.Agent().ServiceDeregister("green"))
	waitTally(t, dial, time.Minute, map[string]int{"archive": 4})

	t.Log("a prepared query")
	w.intend(t, "asker", "oracle", allow)
	w.reachable(t, "oracle")
	// consul/api sends fields that Consul 1.7 refuses.
	testkit.Must(t, w.ConsulAgent.Command(t, "curl", "-fsS", "--noproxy", "*", "-H", "X-Consul-Token: "+w.ConsulToken,
		"-d", `{"Name": "nearest", "Service": {"Service": "oracle"}}`, w.ConsulAgent.HTTPAddr+"/v1/query").Run())
	query := "upstreams {\ndestination_name = \"nearest\"\ndestination_type = \"prepared_query\"\nlocal_bind_port = 9000\n}"
	w.runGroup(t, w.agent, "asker", sidecar("asker", query, "")+script("app", askInBash(9000, "first")+"; sleep 600", "")).Task(t, "app").WaitLog(t, "oracle: first", 1)
}

func (w *world) healthAndWeights(t *testing.T) {
	ttl := &consul.AgentServiceCheck{TTL: "1h", Status: consul.HealthPassing}
	w.instance(t, consul.AgentServiceRegistration{Name: "pool", ID: "large", Weights: &consul.AgentWeights{Passing: 3, Warning: 1}, Check: ttl})
	w.instance(t, consul.AgentServiceRegistration{Name: "pool", ID: "named", Address: "localhost"})
	dead := w.instance(t, consul.AgentServiceRegistration{Name: "pool", ID: "dead"})
	_, dial := w.call(t, w.servers, "swimmer", "pool", "")
	waitTally(t, dial, time.Minute, map[string]int{"large": 3, "named": 1, "dead": 1})

	t.Log("an instance that Consul still takes for healthy fails no call")
	testkit.Must(t, dead.Close())
	dial.Tally(t, 10)

	testkit.Must(t, w.Consul.Agent().UpdateTTL("service:large", "", consul.HealthWarning))
	waitTally(t, dial, time.Minute, map[string]int{"large": 4, "named": 4})
	testkit.Must(t, w.Consul.Agent().UpdateTTL("service:large", "", consul.HealthCritical))
	waitTally(t, dial, time.Minute, map[string]int{"named": 8})
}

// traffic makes new connections, one after another, and keeps one open, until stop.
func traffic(t *testing.T, dial meshtest.Dialer, keepOne bool) (progress func(), stop func() map[string]int) {
	var mu sync.Mutex
	var wg sync.WaitGroup
	answers, rounds, done := map[string]int{}, 0, make(chan struct{})
	long := func(int) error { return nil }
	if keepOne {
		conn := dial.Open(t)
		long = func(round int) error {
			_, err := meshtest.Ask(conn, fmt.Sprint(round))
			return err
		}
	}
	wg.Go(func() {
		for round := 0; !wait.Closed(done) && wait.Sleep(t.Context(), 10*time.Millisecond); round++ {
			name, err := dial.Call()
			if err = cmp.Or(err, long(round)); err != nil {
				t.Errorf("call %d failed: %v", round, err)
				return
			}
			mu.Lock()
			answers[name]++
			rounds++
			mu.Unlock()
		}
	})
	count := func() int {
		mu.Lock()
		defer mu.Unlock()
		return rounds
	}
	progress = func() {
		t.Helper()
		before := count()
		if cluster.Until(t, "more calls", func() bool { return count() > before+10 || t.Failed() }); t.Failed() {
			t.FailNow()
		}
	}
	stop = sync.OnceValue(func() map[string]int {
		close(done)
		wg.Wait()
		return answers
	})
	t.Cleanup(func() { stop() })
	return progress, stop
}

// replicas runs three instances whose programs answer as version.
func (w *world) replicas(t *testing.T, name, version string, useHTTP bool) *cluster.Job {
	config := fmt.Sprintf(`command = "@BIN@/plain"
		args = ["-name", %q, "-listen", "127.0.0.1:8080", "-http=%t"]
		proxy {
			inbound {
				listen = "${NOMAD_PORT_mesh}"
				to     = 8080
			}
		}`, version, useHTTP)
	return w.Run(t, fmt.Sprintf(`job %q {
		group "g" {
			count          = 3
			shutdown_delay = "1s"
			update { min_healthy_time = "1s" }
			migrate { min_healthy_time = "1s" }
			network {
				mode = "bridge"
				port "mesh" {}
			}
			service {
				name = %[1]q
				port = "mesh"
				task = "app"
				connect { native = true }
				check {
					type     = "tcp"
					interval = "1s"
					timeout  = "1s"
				}
			}
			task "app" {
				driver = "leaf"
				config {
					service = %[1]q
					%[2]s
				}
			}
		}
	}`, name, config))
}

// waitReplaced waits until three new allocations are healthy, and the old have ended.
func (w *world) waitReplaced(t *testing.T, name string, old []*cluster.Task) {
	for _, task := range old {
		task.WaitDead(t)
	}
	w.waitHealthy(t, name, 3)
}

// roll replaces one version of a service's three instances with another, under load.
func (w *world) roll(t *testing.T, name string, run func(version string) *cluster.Job) {
	w.intend(t, "to-"+name, name, allow)
	old := run("old").Tasks(t, "app", 3)
	w.waitHealthy(t, name, 3)
	_, dial := w.call(t, w.agent, "to-"+name, name, "")
	progress, stop := traffic(t, dial, false)
	progress()
	run("new")
	w.waitReplaced(t, name, old)
	progress()
	if answers := stop(); answers["old"] == 0 || answers["new"] == 0 {
		t.Errorf("the calls were answered by %v, want both versions", answers)
	}
}

func (w *world) rollingUpdate(t *testing.T) {
	w.roll(t, "rolling", func(version string) *cluster.Job { return w.replicas(t, "rolling", version, false) })
}

// The program is slow to listen, and has no check that would hold callers back. Nomad then
// waits only for min_healthy_time, whose default covers the 10 s of the sidecar's own check.
func (w *world) rollingSidecars(t *testing.T) {
	w.roll(t, "sidecars", func(version string) *cluster.Job {
		return w.runGroup(t, w.servers, "sidecars", "count = 3\nshutdown_delay = \"2s\"\n"+
			sidecar("sidecars", "", "")+script("app", "sleep 1; exec @BIN@/plain -listen 127.0.0.1:8080 -name "+version, ""))
	})
}

func (w *world) drain(t *testing.T) {
	w.intend(t, "patient", "moving", allow)
	_, dial := w.call(t, w.servers, "patient", "moving", "")
	eligible := func(client *cluster.NomadAgent, yes bool) {
		_, err := w.Nomad.Nodes().ToggleEligibility(client.Node(t).ID, yes, nil)
		testkit.Must(t, err)
	}
	eligible(w.servers, false)
	old := w.replicas(t, "moving", "moving", false).Tasks(t, "app", 3)
	w.waitHealthy(t, "moving", 3)
	eligible(w.servers, true)
	waitReaches(t, dial, "moving")

	progress, stop := traffic(t, dial, false)
	_, err := w.Nomad.Nodes().UpdateDrain(w.agent.Node(t).ID, &nomad.DrainSpec{Deadline: time.Hour}, false, nil)
	testkit.Must(t, err)
	w.waitReplaced(t, "moving", old)
	progress()
	stop()
	_, err = w.Nomad.Nodes().UpdateDrain(w.agent.Node(t).ID, nil, true, nil)
	testkit.Must(t, err)

	t.Log("maintenance")
	w.instance(t, consul.AgentServiceRegistration{Name: "moving", ID: "extra"})
	waitReaches(t, dial, "extra")
	testkit.Must(t, w.Consul.Agent().EnableServiceMaintenance("extra", ""))
	waitTally(t, dial, time.Second, map[string]int{"moving": 8})
}

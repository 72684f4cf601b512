package proxy_test

import (
	"encoding/json"
	"fmt"
	"net"
	"strings"
	"testing"
	"time"

	consul "github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/footprint"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/meshtest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func (w *world) processes(t *testing.T, task *cluster.Task) (shim, proxy footprint.Process) {
	t.Helper()
	roles := map[string]footprint.Process{}
	for _, p := range footprint.All(t, w.Cluster) {
		if len(p.Args) == 3 && p.Args[2] == task.AllocID+"/"+task.Name {
			roles[p.Args[1]] = p
		}
	}
	if len(roles) != 2 {
		t.Fatalf("the task's processes are %v, want a shim and a proxy", roles)
	}
	return roles["shim"], roles["proxy"]
}

func (w *world) operatorsView(t *testing.T) {
	w.intend(t, "viewer", "shown", allow)
	s := w.serve(t, w.servers, "shown", "")
	viewer, dial := w.call(t, w.servers, "viewer", "shown", "")
	stranger, strangers := w.call(t, w.servers, "stranger", "shown", "")
	check, err := meshtest.TCP(local(s.port))()
	testkit.Must(t, err)
	testkit.Must(t, check.Close())
	dial.Open(t)
	_, _ = strangers.Call() // denied

	s.WaitLog(t, "no intention allows it, and the default is to deny", 1)
	if log := s.Stderr(); strings.Count(log, "\n") != 1 || !strings.Contains(log, "denied stranger -> shown, from 127.0.0.1:") {
		t.Errorf("want one line, for the stranger and not for the TCP check, in:\n%s", log)
	}
	stranger.WaitLog(t, "failed stranger -> shown: instance "+local(s.port)+" ended the connection unanswered", 1)

	out, err := w.leaf(t, s.Task, "status")
	testkit.Must(t, err)
	wantText(t, out, fmt.Sprintf("Inbound = :%d -> %s", s.port, s.program.Addr()), "1 open, 1 ok, 1 denied, 0 failed",
		"Intention = allow viewer -> shown", "Default Policy = deny", "Rules Confirmed = 20")
	out, err = w.leaf(t, viewer, "status", "-json")
	testkit.Must(t, err)
	var status struct {
		Certificates []struct {
			Proxy struct {
				Listeners []struct {
					Targets []struct{ Instances []struct{ Address string } }
				}
			}
		}
	}
	testkit.Must(t, json.Unmarshal([]byte(out), &status))
	if got, want := fmt.Sprint(status.Certificates[0].Proxy.Listeners), "[{[{[{"+local(s.port)+"}]}]}]"; got != want {
		t.Errorf("the instances are %s, want %s", got, want)
	}

	wantText(t, w.scrape(t), `service="shown",listener="inbound",upstream="",result="denied"} 1`,
		`service="stranger",listener="upstream",upstream="shown",result="error"} 1`,
		`service="viewer",listener="upstream",upstream="shown",direction="sent"} 6`, `service="viewer",upstream="shown"} 1`)
}

// The limit is the task's cgroup's, so the kernel judges this.
func (w *world) memory(t *testing.T) {
	w.intend(t, "crowd", "small", allow)
	const limit = "resources { memory = 16 }"
	s := w.serve(t, w.servers, "small", limit)
	caller, dial := w.call(t, w.servers, "crowd", "small", limit)
	var conns []net.Conn
	for range 200 {
		conns = append(conns, dial.Open(t))
	}
	long := strings.Repeat("x", 60_000)
	for _, conn := range conns {
		_, err := meshtest.Ask(conn, long)
		testkit.Must(t, err)
	}

	t.Log("past the cap, connections are refused and the rest go on")
	for range 100 {
		if conn, err := dial(); err == nil { // the refusal may come first
			defer conn.Close()
		}
	}
	caller.WaitLog(t, "refused crowd -> small: the proxy has all the connections that its memory allows", 1)
	for _, conn := range conns {
		_, err := meshtest.Ask(conn, "still there")
		testkit.Must(t, err)
	}
	wantNoRestart(t, s.Task, caller)
}

func (w *world) hundredProxies(t *testing.T) {
	const groups, tasks = 10, 10
	w.intend(t, "crier", "*", allow)
	program := meshtest.Serve(testkit.Listen(t), meshtest.Greet("program"))
	var ports, upstreamPorts []int
	var hcl strings.Builder
	for group := range groups {
		fmt.Fprintf(&hcl, "group \"g%d\" {\n", group)
		for task := range tasks {
			name, port, first := fmt.Sprint("many", group*tasks+task), cluster.FreePort(t), cluster.FreePort(t)
			listeners := inbound(port, program.Port()) + upstream(name+"-a", first, "") + upstream(name+"-b", cluster.FreePort(t), "")
			hcl.WriteString(w.leafTask(t, name, name, "proxy {\n"+listeners+"}", "logs { disabled = true }\nresources { memory = 16 }"))
			ports, upstreamPorts = append(ports, port), append(upstreamPorts, first)
		}
		hcl.WriteString("}\n")
	}
	job := w.Run(t, "job \"many\" {\n"+on(w.servers)+hcl.String()+"}")
	crier := w.ca.Service(t, "crier")
	var conns []net.Conn
	for _, port := range ports {
		waitReaches(t, meshtest.TCP(local(port)).TLS(crier, nil), "program")
		conns = append(conns, meshtest.TCP(local(port)).TLS(crier, nil).Open(t))
	}

	w.intend(t, "crier", "*", deny)
	began := time.Now()
	for _, conn := range conns {
		testkit.Must(t, waitCut(conn, began.Add(cluster.Scale(2*time.Second))))
	}
	t.Logf("the deny took %s, and the plugin had at most %d connections", time.Since(began), w.link.PeakConnections())

	t.Log("a query that has no connection of its own is still kept up to date")
	w.instance(t, consul.AgentServiceRegistration{Name: "many99-a"})
	waitReaches(t, meshtest.TCP(local(upstreamPorts[99])), "many99-a")
	if peak := w.link.PeakConnections(); peak > 64 {
		t.Errorf("the plugin had %d connections to Consul, want at most 64", peak)
	}
	job.Stop(t)
}

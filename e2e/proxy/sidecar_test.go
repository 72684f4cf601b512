package proxy_test

import (
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"testing"

	consul "github.com/hashicorp/consul/api"
	nomad "github.com/hashicorp/nomad/api"
	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/hosts"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/meshtest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// sidecar is the HCL of a bridge network and a Connect service. proxy goes into its
// sidecar_service's proxy block, and rest into the service.
func sidecar(name, proxy, rest string) string {
	return fmt.Sprintf(`
		network { mode = "bridge" }
		service {
			name = %q
			port = "8080"
			connect {
				sidecar_service {
					proxy {
						%s
					}
				}
				sidecar_task {
					driver = "leaf"
					config {
						service = %[1]q
						proxy {}
					}
					resources { memory = 32 }
				}
			}
			%[3]s
		}
	`, name, proxy, rest)
}

func upstreams(name string, port int) string {
	return fmt.Sprintf("upstreams {\ndestination_name = %q\nlocal_bind_port = %d\n}\n", name, port)
}

// script is the HCL of a raw_exec task that runs bash.
func script(name, text, rest string) string {
	return fmt.Sprintf("task %q {\ndriver = \"raw_exec\"\nconfig {\ncommand = \"/bin/bash\"\nargs = [\"-c\", %q]\n}\n%s\n}\n", name, text, rest)
}

// askInBash prints the reply to one line, and fails if there is none.
func askInBash(port int, line string) string {
	return fmt.Sprintf(`exec 3<>/dev/tcp/127.0.0.1/%d && echo %s >&3 && read -r reply <&3 && echo "$reply" && exec 3>&-`, port, line)
}

// reachable is an instance that a task in bridge mode can call.
func (w *world) reachable(t *testing.T, name string) {
	s := service{program: meshtest.Serve(testkit.Listen(t), meshtest.Greet(name)), port: cluster.FreePort(t)}
	w.runProxy(t, w.agent, name, name, inbound(s.port, s.program.Port()), "")
	register(t, w.Consul, consul.AgentServiceRegistration{Name: name, Address: hosts.Address, Port: s.port})
}

func (w *world) connectJob(t *testing.T) {
	w.intend(t, "web", "api", allow)
	w.intend(t, "web", "cache", allow)
	w.intend(t, "tester", "web", allow)
	w.runGroup(t, w.servers, "api", sidecar("api", "", "")+script("api", "exec @BIN@/plain -name api -listen 127.0.0.1:8080", ""))
	w.reachable(t, "cache")
	w.waitHealthy(t, "api", 1)

	program := script("web", askInBash(9000, "first")+" && exec @BIN@/plain -name web -listen 127.0.0.1:8080", "")
	job := w.runGroup(t, w.agent, "web", sidecar("web", upstreams("api", 9000), "")+program)
	web, proxy := job.Task(t, "web"), job.Task(t, "connect-proxy-web")
	web.WaitLog(t, "api: first", 1)
	long := inside(t, web, 9000).Open(t)
	status, _ := w.leaf(t, proxy, "status")
	wantText(t, status, "up, for at most 336 connections")

	t.Log("a changed upstream takes effect in place")
	w.runGroup(t, w.agent, "web", sidecar("web", upstreams("cache", 9000)+upstreams("api", 9001), "")+program)
	waitReaches(t, inside(t, web, 9001), "api")
	testkit.Must(t, inside(t, web, 9000).Reaches("cache"))
	wantNoRestart(t, web, proxy)

	t.Log("a restart of a sibling leaves the connection alone")
	web.Restart(t)
	web.WaitLog(t, "cache: first", 1)
	_, err := meshtest.Ask(long, "still there")
	testkit.Must(t, err)

	t.Log("the listeners work without IPv6")
	off := exec.CommandContext(t.Context(), "nsenter", "--net=/var/run/netns/"+web.AllocID, "sh", "-c", "echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6")
	testkit.Must(t, off.Run())
	proxy.Restart(t)
	testkit.Must(t, inside(t, web, 9001).Reaches("api"))
	waitReaches(t, meshtest.TCP(web.Addr(t, "connect-proxy-web")).TLS(w.ca.Service(t, "tester"), nil), "web")

	t.Log("a setting that cannot be honoured closes the listeners, until it is removed")
	override := `config { envoy_public_listener_json = "{}" }`
	w.runGroup(t, w.agent, "web", sidecar("web", upstreams("api", 9001)+override, "")+program)
	proxy.WaitEvent(t, "the Envoy override envoy_public_listener_json is not supported")
	waitRefused(t, meshtest.TCP(web.Addr(t, "connect-proxy-web")).TLS(w.ca.Service(t, "tester"), nil))
	w.runGroup(t, w.agent, "web", sidecar("web", upstreams("api", 9001), "")+program)
	proxy.WaitEvent(t, "The proxy is in order again")
	testkit.Must(t, inside(t, web, 9001).Reaches("api"))
}

// Both programs wait 20 s after their stop signal. One has a sidecar, and one a proxy of its own.
func (w *world) lastCall(t *testing.T) {
	w.intend(t, "*", "ledger", allow)
	w.reachable(t, "ledger")
	lingering := func(port int) string {
		return fmt.Sprintf("trap 'sleep 20; %s; exit' INT; echo ready; while sleep 0.2; do :; done", askInBash(port, "last"))
	}
	const timeout = `kill_timeout = "30s"`
	listen, port := cluster.FreePort(t), cluster.FreePort(t)
	own := fmt.Sprintf("command = \"/bin/bash\"\nargs = [\"-c\", %q]\nproxy {\n%s%s}", lingering(port), inbound(listen, 8080), upstream("ledger", port, ""))
	jobs := []*cluster.Job{
		w.runGroup(t, w.servers, "teller", sidecar("teller", upstreams("ledger", 9000), "")+script("app", lingering(9000), timeout)),
		w.runGroup(t, w.servers, "clerk", w.leafTask(t, "app", "clerk", own, timeout)),
	}
	var tasks []*cluster.Task
	for _, job := range jobs {
		task := job.Task(t, "app")
		task.WaitLog(t, "ready", 1)
		_, _, err := w.Nomad.Jobs().Deregister(job.ID, false, nil)
		testkit.Must(t, err)
		tasks = append(tasks, task)
	}
	cluster.Until(t, "the stopping proxy to take no more callers", func() bool {
		conn, err := meshtest.TCP(local(listen))()
		return err != nil || conn.Close() != nil
	})
	if strings.Contains(tasks[1].Stdout(), "last") {
		t.Error("the inbound listener was open until the program's end")
	}
	for _, task := range tasks {
		task.WaitLog(t, "ledger: last", 1)
		task.WaitDead(t)
	}
}

func (w *world) examples(t *testing.T) {
	w.intend(t, "frontend", "backend", allow)
	w.intend(t, "visitor", "greeter", allow)
	sidecars := w.RunFile(t, "../../example/sidecar.nomad.hcl", "program="+w.plain, "driver=raw_exec")
	hcl, err := os.ReadFile("../../example/mesh.nomad.hcl")
	testkit.Must(t, err)
	native := w.Submit(t, w.Parse(t, string(hcl), "program="+w.plain).Constrain(nomad.NewConstraint("${node.unique.name}", "=", w.agent.Name)))
	withheld := w.runGroup(t, w.servers, "mesh2", w.leafTask(t, "proxy", "visitor", "proxy {}", `env { CONSUL_HTTP_TOKEN = "" }`))
	withheld.Task(t, "proxy").WaitEvent(t, "lends the plugin's token to a proxy only with allow_proxy = true")
	sidecars.Task(t, "frontend").WaitLog(t, "reply from backend: hello", 1)
	w.waitHealthy(t, "frontend", 1) // it has no port, and Nomad still checks its sidecar's
	native.Task(t, "visitor").WaitLog(t, "reply from greeter: hello", 1)
}

func (w *world) exposedChecks(t *testing.T) {
	page := `import http.server as h
class Page(h.BaseHTTPRequestHandler):
    def do_GET(self): self.send_response(200); self.end_headers()
h.HTTPServer(("127.0.0.1", 8080), Page).serve_forever()`
	check := "check {\ntype = \"http\"\npath = \"/health\"\nexpose = true\ninterval = \"1s\"\ntimeout = \"1s\"\n}"
	task := w.runGroup(t, w.servers, "checked", sidecar("checked", "", check)+script("app", "exec python3 -c '"+page+"'", "")).Task(t, "app")

	server, listener, port := grpc.NewServer(), testkit.Listen(t), cluster.FreePort(t)
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	go server.Serve(listener) //nolint:errcheck // it ends with the listener
	t.Cleanup(server.Stop)
	w.runProxy(t, w.agent, "rpc", "rpc", fmt.Sprintf("expose {\nlisten = %d\npath = \"/grpc.health.v1.Health/Check\"\nto = %q\n}", port, listener.Addr()), "")
	register(t, w.Consul, consul.AgentServiceRegistration{Name: "rpc", Port: port, Check: &consul.AgentServiceCheck{GRPC: local(port), Interval: "1s"}})

	w.waitHealthy(t, "rpc", 1)
	cluster.Until(t, "the HTTP check to pass", func() bool {
		entries, _, _ := w.Consul.Health().Service("checked", "", true, nil)
		return len(entries) == 1 && len(entries[0].Checks) == 2
	})
	for _, port := range task.Alloc(t).AllocatedResources.Shared.Ports {
		if strings.HasPrefix(port.Label, "svc_") {
			response, err := http.Get(fmt.Sprintf("http://%s:%d/admin", port.HostIP, port.Value))
			testkit.Must(t, err)
			if _ = response.Body.Close(); response.StatusCode != http.StatusNotFound {
				t.Errorf("another path got %s, want 404", response.Status)
			}
			return
		}
	}
	t.Error("Nomad made no port for the check")
}

func (w *world) refusals(t *testing.T) {
	idle := script("app", "sleep 600", "")
	narrow := w.PolicyToken(t, `service "narrow" { policy = "write" }`).SecretID
	proxy := func(service, listeners, rest string) string {
		return w.leafTask(t, "connect-proxy-"+service, service, "proxy {\n"+listeners+"\n}", rest)
	}
	taken := meshtest.Serve(testkit.Listen(t), nil).Port()
	cases := []struct{ service, group, want string }{
		{"wide", sidecar("wide", "upstreams {\ndestination_name = \"db\"\nlocal_bind_port = 9000\nlocal_bind_address = \"0.0.0.0\"\n}", "") + idle, "could call as this service"},
		{"low", sidecar("low", upstreams("db", 80), "") + idle, "allow_low_ports"},
		{"outside", proxy("outside", "upstream {\nservice = \"db\"\nlisten = \"unix:///run/db.sock\"\n}", ""), "is not inside the allocation"},
		{"narrow", proxy("narrow", upstream("db", cluster.FreePort(t), ""), fmt.Sprintf("env { CONSUL_HTTP_TOKEN = %q }", narrow)), `lacks service:read on "db"`},
		{"taken", proxy("taken", inbound(taken, 8080), ""), "address already in use"},
		{"lender", proxy("lender", "upstream {\nservice = \"db\"\nlisten = 9000\nusers = [\"81500\"]\n}", ""), "is a dynamic user"},
	}
	var jobs []*cluster.Job
	for _, c := range cases {
		jobs = append(jobs, w.runGroup(t, w.agent, c.service, c.group))
	}
	for i, c := range cases {
		task := jobs[i].Task(t, "connect-proxy-"+c.service)
		task.WaitEvent(t, c.want)
		if state := task.WaitDead(t); !state.Failed || !state.StartedAt.IsZero() {
			t.Errorf("%s: the task started, or did not fail", c.service)
		}
	}
}

func (w *world) proxyOnlyTask(t *testing.T) {
	w.intend(t, "guest", "host", allow)
	s := w.serve(t, w.servers, "host", `kill_timeout = "30s"`)
	guest := w.ca.Service(t, "guest")
	conn := meshtest.TCP(local(s.port)).TLS(guest, nil).Open(t)
	testkit.Must(t, meshtest.TCP(fmt.Sprint("[::1]:", s.port)).TLS(guest, nil).Reaches("host"))

	out, _ := w.NomadCommand(t, "alloc", "exec", "-task", "proxy", s.AllocID, "id").CombinedOutput()
	wantText(t, string(out), "is only a proxy")
	w.NomadCLI(t, "alloc", "signal", "-s", "SIGTERM", s.AllocID)

	_, proxy := w.processes(t, s.Task)
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", proxy.PID))
	testkit.Must(t, err)
	wantText(t, string(status), "Uid: 81", "CapPrm: 0000000000000000", "CapEff: 0000000000000000", "NoNewPrivs: 1")
	if environment, _ := os.ReadFile(fmt.Sprintf("/proc/%d/environ", proxy.PID)); strings.Contains(string(environment), "TOKEN") {
		t.Errorf("the proxy has the task's variables")
	}

	t.Log("a stop lets the open connection finish")
	_, _, err = w.Nomad.Jobs().Deregister("host", false, nil)
	testkit.Must(t, err)
	waitRefused(t, meshtest.TCP(local(s.port)).TLS(guest, nil))
	_, err = meshtest.Ask(conn, "goodbye")
	testkit.Must(t, err)
	testkit.Must(t, conn.Close())
	if state := s.WaitDead(t); state.Failed || len(s.Events(t, "Exit Code: 0")) == 0 {
		t.Errorf("the task did not end well: %v", state.Events[len(state.Events)-1].DisplayMessage)
	}
}

package proxy_test

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	consul "github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/meshtest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func (w *world) databases(t *testing.T) {
	bins, _ := filepath.Glob("/usr/lib/postgresql/*/bin")
	if len(bins) == 0 {
		t.Fatal("install PostgreSQL and Redis: see docs/testing.md")
	}
	w.intend(t, "shop", "postgres", allow)
	w.intend(t, "shop", "redis", allow)
	// PostgreSQL listens on a socket, as the docs recommend on the host's network. Its whole
	// path would be too long for a socket.
	postgres := fmt.Sprintf(`%[1]s/initdb -N -A trust -U postgres local/db && exec %[1]s/postgres -D local/db -h "" -k ../../secrets -c log_connections=on`, bins[0])
	pgPort, redisPort, redisPlain := cluster.FreePort(t), cluster.FreePort(t), cluster.FreePort(t)
	job := w.runGroup(t, w.agent, "databases",
		w.leafTask(t, "postgres", "postgres", fmt.Sprintf(
			"command = \"/bin/sh\"\nargs = [\"-c\", %q]\nproxy {\ninbound {\nlisten = %d\nto = \"unix://secrets/.s.PGSQL.5432\"\n}\n}", postgres, pgPort), "")+
			w.leafTask(t, "redis", "redis", fmt.Sprintf(
				"command = \"redis-server\"\nargs = [\"--bind\", \"127.0.0.1\", \"--port\", \"%d\"]\nproxy {\n%s}", redisPlain, inbound(redisPort, redisPlain)), ""))
	register(t, w.Consul, consul.AgentServiceRegistration{Name: "postgres", Port: pgPort})
	register(t, w.Consul, consul.AgentServiceRegistration{Name: "redis", Port: redisPort})
	clients := func(service string) (psql, redis func(...string) (string, error)) {
		pg, cache := cluster.FreePort(t), cluster.FreePort(t)
		w.runProxy(t, w.servers, service, service, upstream("postgres", pg, "")+upstream("redis", cache, ""), "")
		run := func(args ...string) func(...string) (string, error) {
			return func(more ...string) (string, error) {
				out, err := w.servers.Command(t, append(args, more...)...).CombinedOutput()
				return string(out), err
			}
		}
		return run("psql", fmt.Sprintf("host=127.0.0.1 port=%d user=postgres sslmode=disable", pg), "-Atc"), run("redis-cli", "-e", "-p", strconv.Itoa(cache))
	}
	psql, redis := clients("shop")
	intrudersPsql, intrudersRedis := clients("intruder")
	pg := job.Task(t, "postgres")
	pg.WaitLog(t, "ready to accept connections", 1)
	job.Task(t, "redis").WaitLog(t, "Ready to accept connections", 1)

	if out, err := intrudersPsql("select 1"); err == nil {
		t.Errorf("the intruder got %q from PostgreSQL", out)
	}
	if out, err := intrudersRedis("ping"); err == nil {
		t.Errorf("the intruder got %q from Redis", out)
	}
	pg.WaitLog(t, "denied intruder -> postgres", 1)
	out, err := psql("select 6 * 7")
	testkit.Must(t, err)
	wantText(t, out, "42")
	pg.WaitLog(t, "connection authorized", 1)
	if n := strings.Count(pg.Stderr(), "connection received"); n != 1 {
		t.Errorf("PostgreSQL saw %d connections, want only the shop's", n)
	}
	out, err = redis("info", "stats")
	testkit.Must(t, err)
	wantText(t, out, "total_connections_received:1 ")
}

// waitCut returns an error unless the connection ends by the deadline.
func waitCut(conn net.Conn, deadline time.Time) error {
	_ = conn.SetReadDeadline(deadline) // else the read fails as well
	if _, err := conn.Read(make([]byte, 1)); err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		return fmt.Errorf("the connection is still open: %v", err) //nolint:errorlint // it may be nil
	}
	return nil
}

func (w *world) deny(t *testing.T) {
	w.intend(t, "*", "vault", allow)
	s := w.serve(t, w.agent, "vault", "")
	_, friend := w.call(t, w.servers, "friend", "vault", "")
	_, foe := w.call(t, w.servers, "foe", "vault", "")
	kept, cut := friend.Open(t), foe.Open(t)

	w.intend(t, "foe", "vault", deny)
	testkit.Must(t, waitCut(cut, time.Now().Add(cluster.Scale(time.Second))))
	_, err := meshtest.Ask(kept, "still there")
	testkit.Must(t, err)
	s.WaitLog(t, "closed foe -> vault", 1)
	if _, err := foe.Call(); err == nil || s.program.Accepted.Load() != 2 {
		t.Errorf("a denied call got %v, and the program has had %d connections, want an error and 2", err, s.program.Accepted.Load())
	}
	cluster.Until(t, "the program to see the end", func() bool { return s.program.Open.Load() == 1 })

	t.Log("an exact intention outranks a wildcard either way")
	w.intend(t, "foe", "vault", allow)
	w.intend(t, "*", "vault", deny)
	waitReaches(t, foe, "vault")
	testkit.Must(t, waitCut(kept, time.Now().Add(meshtest.Timeout)))
}

func (w *world) badCertificates(t *testing.T) {
	w.intend(t, "*", "open", allow)
	s := w.serve(t, w.servers, "open", "")
	dial := meshtest.TCP(local(s.port))
	for _, version := range []uint16{tls.VersionTLS12, tls.VersionTLS13} {
		only := func(c *tls.Config) { c.MinVersion, c.MaxVersion = version, version }
		testkit.Must(t, dial.TLS(w.ca.Service(t, "anyone"), only).Reaches("open"))
		for fault, cert := range w.ca.Impostors(t, "anyone") {
			if _, err := dial.TLS(cert, only).Call(); err == nil {
				t.Errorf("%s: a caller's certificate passed: %s", tls.VersionName(version), fault)
			}
		}
	}
	if n := s.program.Accepted.Load(); n != 2 {
		t.Errorf("the program had %d connections, want 2", n)
	}

	t.Log("a resumed session is judged like a new one")
	resuming := dial.TLS(w.ca.Service(t, "regular"), func(c *tls.Config) { c.ClientSessionCache = tls.NewLRUClientSessionCache(1) })
	resuming.Open(t)
	conn := resuming.Open(t)
	if !conn.(*tls.Conn).ConnectionState().DidResume {
		t.Fatal("the session was not resumed")
	}
	w.intend(t, "regular", "open", deny)
	testkit.Must(t, waitCut(conn, time.Now().Add(meshtest.Timeout)))
	if _, err := resuming.Call(); err == nil {
		t.Error("a denied caller got in by resuming its session")
	}

	t.Log("servers")
	impostors := w.ca.Impostors(t, "bank")
	impostors["another service's"] = w.ca.Service(t, "casino")
	reached := make(chan string, 100)
	for fault, cert := range impostors {
		server := meshtest.Serve(meshtest.WithTLS(testkit.Listen(t), cert), func(conn net.Conn) {
			if n, _ := conn.Read(make([]byte, 1)); n > 0 {
				reached <- fault
			}
		})
		register(t, w.Consul, consul.AgentServiceRegistration{Name: "bank", ID: fmt.Sprint("bank", server.Port()), Port: server.Port()})
	}
	// The casino's address is the bank's too, and the proxy has a session with it.
	casino, toBank, toCasino := w.instance(t, consul.AgentServiceRegistration{Name: "casino"}), cluster.FreePort(t), cluster.FreePort(t)
	register(t, w.Consul, consul.AgentServiceRegistration{Name: "bank", Port: casino.Port()})
	task := w.runProxy(t, w.servers, "saver", "saver", upstream("bank", toBank, "")+upstream("casino", toCasino, ""), "")
	meshtest.TCP(local(toCasino)).Tally(t, 2)
	for range len(impostors) + 1 {
		if name, err := meshtest.TCP(local(toBank)).Call(); err == nil {
			t.Errorf("%s answered for the bank", name)
		}
	}
	task.WaitLog(t, "failed saver -> bank: instance", 1)
	if len(reached) > 0 {
		t.Errorf("a server's certificate passed: %s", <-reached)
	}
}

func (w *world) upstreamPorts(t *testing.T) {
	w.intend(t, "owner", "safe", allow)
	safe, port := w.serve(t, w.servers, "safe", ""), cluster.FreePort(t)
	bash := func(text string) string {
		return fmt.Sprintf("command = \"/bin/bash\"\nargs = [\"-c\", %q]\nchange_mode = \"noop\"", text)
	}
	job := w.runGroup(t, w.servers, "owner",
		w.leafTask(t, "proxy", "owner", fmt.Sprintf("proxy {\nupstream {\nservice = \"safe\"\nlisten = %d\n}\n}", port), "lifecycle {\nhook = \"prestart\"\nsidecar = true\n}")+
			w.leafTask(t, "app", "owner", bash(askInBash(port, "first")+" && sleep 600"), "")+
			w.leafTask(t, "brief", "owner", bash(askInBash(port, "first")), `lifecycle { hook = "poststart" }`))
	job.Task(t, "app").WaitLog(t, "safe: first", 1)
	job.Task(t, "brief").WaitLog(t, "safe: first", 1)
	cluster.Until(t, "the user of the task that has ended to be dropped", func() bool {
		stored, _ := state.SlotFor(w.servers.StateDir, job.Task(t, "proxy").AllocID, "proxy").Proxy()
		return len(stored.Snapshot.DynamicUsers) == 2
	})

	// The second loop writes and closes before the proxy can ask who it was.
	const brief = 200
	theft := fmt.Sprintf("trap '' PIPE; (%s); for i in $(seq %d); do echo stolen >/dev/tcp/127.0.0.1/%d; done; echo done; sleep 600", askInBash(port, "stolen"), brief, port)
	w.runGroup(t, w.servers, "neighbour", w.leafTask(t, "app", "neighbour", bash(theft), "")).Task(t, "app").WaitLog(t, "done", 1)
	if _, err := meshtest.TCP(local(port)).Call(); err == nil {
		t.Error("root got through, though it is not listed")
	}
	proxy := job.Task(t, "proxy")
	cluster.Eventually(t, "every attempt to be denied", func() error {
		if out, _ := w.leaf(t, proxy, "status"); !strings.Contains(out, fmt.Sprintf("2 ok, %d denied", brief+2)) {
			return errors.New(out)
		}
		return nil
	})
	if n := safe.program.Accepted.Load(); n != 2 {
		t.Errorf("the upstream had %d connections, want only the owner's", n)
	}
	proxy.WaitLog(t, "denied owner -> safe: the caller, uid 81", 1)
	if lines := strings.Count(proxy.Stderr(), "\n"); lines > brief/2 {
		t.Errorf("the log has %d lines, want its rate limited", lines)
	}
}

func (w *world) sockets(t *testing.T) {
	w.instance(t, consul.AgentServiceRegistration{Name: "store"})
	task := w.runProxy(t, w.agent, "socket", "socket", "upstream {\nservice = \"store\"\nlisten = \"unix://${NOMAD_ALLOC_DIR}/tmp/store.sock\"\nusers = [\"root\"]\n}", "")
	dir, err := os.Open(filepath.Join(task.AllocDir, "alloc/tmp"))
	testkit.Must(t, err)
	defer dir.Close()
	testkit.Must(t, meshtest.Dialer(func() (net.Conn, error) {
		return new(net.Dialer).DialContext(t.Context(), "unix", fmt.Sprintf("/proc/self/fd/%d/store.sock", dir.Fd()))
	}).Reaches("store"))

	other := exec.CommandContext(t.Context(), "redis-cli", "-s", "/proc/self/fd/3/store.sock", "ping")
	other.ExtraFiles, other.SysProcAttr = []*os.File{dir}, &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 4242, Gid: 4242}}
	_ = other.Run() // the log says how it went
	task.WaitLog(t, "denied socket -> store: the caller, uid 4242", 1)
}

// The two tasks share their watches, which begin with the first one's token.
func (w *world) refusedToken(t *testing.T) {
	w.intend(t, "old", "shared", allow)
	w.instance(t, consul.AgentServiceRegistration{Name: "far", ID: "far1"})
	start := func(id, token string) (*cluster.Task, meshtest.Dialer, meshtest.Dialer) {
		in, out := cluster.FreePort(t), cluster.FreePort(t)
		program := meshtest.Serve(testkit.Listen(t), meshtest.Greet(id))
		task := w.runProxy(t, w.servers, id, "shared", inbound(in, program.Port())+upstream("far", out, ""), fmt.Sprintf("env { CONSUL_HTTP_TOKEN = %q }", token))
		return task, meshtest.TCP(local(in)), meshtest.TCP(local(out))
	}
	token := w.ServiceToken(t, "shared")
	first, firstIn, firstOut := start("first", token.SecretID)
	_, secondIn, secondOut := start("second", w.ServiceToken(t, "shared").SecretID)

	_, err := w.Consul.ACL().TokenDelete(token.AccessorID, nil)
	testkit.Must(t, err)
	first.WaitEvent(t, "the task's token is unknown to Consul")
	out, _ := w.leaf(t, first, "status")
	wantText(t, out, "State = FAILING")

	w.intend(t, "new", "shared", allow)
	w.instance(t, consul.AgentServiceRegistration{Name: "far", ID: "far2"})
	waitReaches(t, secondIn.TLS(w.ca.Service(t, "new"), nil), "second")
	waitReaches(t, secondOut, "far2")
	testkit.Must(t, firstIn.TLS(w.ca.Service(t, "old"), nil).Reaches("first"))
	if _, err := firstIn.TLS(w.ca.Service(t, "new"), nil).Call(); err == nil || firstOut.Tally(t, 4)["far1"] != 4 {
		t.Error("the task whose token is gone has learned something through the other's")
	}
}

package shim

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/address"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/meshtest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/cgroup"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/proc"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/sandbox"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// proxied is a task whose proxy is its own upstream, before a program within the test.
type proxied struct {
	*task

	snapshot mesh.Snapshot
	// dial goes through the proxy twice, and secure once.
	dial, secure meshtest.Dialer
}

// fullRecords is how Envoy and the proxy itself write.
func fullRecords(c *tls.Config) { c.DynamicRecordSizingDisabled = true }

// withProxy listens on an address of its own, so that parallel tests need no free ports.
func withProxy(t *testing.T, script string, handle func(net.Conn)) *proxied {
	return withProxyBefore(t, script, meshtest.Serve(testkit.Listen(t), handle))
}

func withProxyBefore(t *testing.T, script string, program *meshtest.Server) *proxied {
	k, ca := &proxied{task: newTask(t, script)}, meshtest.NewCA(t, "td.consul")
	if script == "" {
		k.spec.Command = ""
	}
	port := uint16(program.Port())
	at := func(host byte) address.Address {
		return address.Address{IP: netip.AddrFrom4([4]byte{127, 0, 0, host}), Port: port}
	}
	to := mesh.Destination{Name: "web"}
	k.snapshot = mesh.Snapshot{
		Version: mesh.Version, Service: "web", Credentials: ca.Credentials(t, "web"), Intentions: &mesh.Intentions{Default: mesh.Allow},
		Listeners: mesh.Listeners{Inbound: &mesh.Inbound{Listen: at(2), To: at(1)}, Upstreams: []mesh.Upstream{{Listen: at(3), Destination: to}}},
		Routes: []mesh.Route{{Destination: to, Resolver: mesh.Resolver{ConnectTimeout: deadline, Targets: []mesh.Target{
			{SNI: "web", Identity: ca.ID("web"), Instances: []mesh.Instance{{Address: netip.MustParseAddrPort(at(2).String()), Weight: 1}}},
		}}}},
	}
	k.dial, k.secure, k.spec.Proxy = meshtest.TCP(at(3).String()), meshtest.TCP(at(2).String()).TLS(ca.Service(t, "caller"), fullRecords), new(k.config())
	return k
}

func (k *proxied) config() ProxyConfig {
	file, err := SnapshotFile(k.snapshot)
	testkit.Must(k.t, err)
	k.t.Cleanup(func() { _ = file.Close() })
	l := k.snapshot.Listeners
	return ProxyConfig{Snapshot: file, Listeners: []Listener{{Address: l.Inbound.Listen}, {Address: l.Upstreams[0].Listen, Upstream: true}}}
}

// proxyPID returns 0 if there is no proxy.
func (k *proxied) proxyPID() int {
	paths, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, path := range paths {
		if arguments, _ := os.ReadFile(path); strings.Contains(string(arguments), "proxy\x00"+k.spec.AllocID) {
			pid, _ := strconv.Atoi(filepath.Base(filepath.Dir(path)))
			return pid
		}
	}
	return 0
}

func (k *proxied) killProxy() {
	pid := k.proxyPID()
	if pid == 0 {
		k.t.Fatal("there is no proxy")
	}
	testkit.Must(k.t, unix.Kill(pid, unix.SIGKILL))
	k.stderr.await(k.t, "the proxy was killed by SIGKILL", 1)
}

func (k *proxied) listens() bool {
	conn, err := k.secure()
	return err == nil && conn.Close() == nil
}

func restartSparesTheProxy(t *testing.T) {
	t.Parallel()
	k := withProxy(t, detached+"echo ready; "+idle, meshtest.Greet("web"))
	p := k.startReady()
	k.awaitSleepers(3)
	conn := k.dial.Open(t)
	testkit.Must(t, p.Restart(bounded(t), unix.SIGTERM, deadline))
	k.stdout.await(t, "ready", 2)
	k.awaitSleepers(3)
	_, err := meshtest.Ask(conn, "still there")
	testkit.Must(t, err)

	t.Log("a connection that stays open holds the stop up only until its timeout")
	testkit.Must(t, p.Stop(bounded(t), unix.SIGTERM, 500*time.Millisecond))
	equal(t, "the program's signal", waitExit(t, p).Signal, int(unix.SIGTERM))
	equal(t, "the proxy's pid", k.proxyPID(), 0)
}

func TestRestartSparesTheProxy(t *testing.T) { restartSparesTheProxy(t) }

func TestGuestRestartSparesTheProxyInItsCgroup(t *testing.T) {
	needGuest(t)
	restartSparesTheProxy(t)
}

func TestProxyThatDiesComesBackWithTheLastSnapshot(t *testing.T) {
	t.Parallel()
	k := withProxy(t, "", meshtest.Greet("web"))
	p := k.start()
	k.snapshot.Intentions = &mesh.Intentions{Default: mesh.Allow, Rules: []mesh.Rule{{Namespace: "default", Source: "caller", Action: mesh.Deny}}}
	var report mesh.Report
	testkit.Must(t, p.ConfigureProxy(bounded(t), k.config(), &report))
	k.killProxy()
	testkit.Must(t, k.dial.Reaches("web"))
	equal(t, "whether the denied caller gets in", k.secure.Reaches("web") == nil, false)
	testkit.Must(t, p.ProxyReport(bounded(t), &report))
	equal(t, "restarts", report.Restarts, 1)
	if _, err := p.Exec(bounded(t), Session{Command: []string{"true"}}); err == nil || !strings.Contains(err.Error(), "only a proxy") {
		t.Errorf("a command got %v", err)
	}

	t.Log("it does not outlive its shim")
	testkit.Must(t, unix.Kill(p.Ref().PID, unix.SIGKILL))
	eventually(t, "the proxy's end", func() bool { return k.proxyPID() == 0 })
}

// A snapshot from a later release keeps each new proxy from starting.
func (k *proxied) breakProxy(p *Process) {
	k.snapshot.Version++
	var report mesh.Report
	testkit.Must(k.t, p.ConfigureProxy(bounded(k.t), k.config(), &report))
	equal(k.t, "whether the snapshot was refused", strings.Contains(report.Error, "up to version"), true)
	k.snapshot.Version--
	k.killProxy()
	equal(k.t, "whether callers can queue at first", k.listens(), true)
	eventually(k.t, "the listeners to close", func() bool { return !k.listens() })
}

func TestListenersCloseWhileThereIsNoProxy(t *testing.T) {
	t.Parallel()
	k := withProxy(t, idle, meshtest.Greet("web"))
	p := k.start()
	k.breakProxy(p)
	_ = p.ConfigureProxy(bounded(t), k.config(), new(mesh.Report)) // only the shim is there to take it
	eventually(t, "the proxy to serve again", func() bool { return k.dial.Reaches("web") == nil })
}

func TestRepeatedDeathsOfTheProxyFailTheTask(t *testing.T) {
	t.Parallel()
	k := withProxy(t, "trap 'exit 0' TERM; "+idle, meshtest.Greet("web"))
	p := k.start()
	k.breakProxy(p)
	if exit := waitExit(t, p); exit.Code == 0 || !strings.Contains(exit.Failure, "the proxy died 7 times") {
		t.Errorf("the task ended with %+v", exit)
	}
}

func TestListenerThatFailsHoldsBackNoDeny(t *testing.T) {
	t.Parallel()
	k := withProxy(t, "", meshtest.Greet("web"))
	p := k.start()
	k.snapshot.Intentions, k.snapshot.Listeners.Upstreams[0].Listen = nil, k.snapshot.Listeners.Inbound.To
	if err := p.ConfigureProxy(bounded(t), k.config(), new(mesh.Report)); err == nil || !strings.Contains(err.Error(), "address already in use") {
		t.Errorf("got %v", err)
	}
	equal(t, "whether a caller gets in", k.secure.Reaches("web") == nil, false)
}

func TestProgramDoesNotStartWithoutItsProxy(t *testing.T) {
	t.Parallel()
	k := withProxy(t, "echo started", nil)
	k.snapshot.Credentials.Roots = ""
	k.spec.Proxy = new(k.config())
	k.requireNodeError("start the proxy", "the snapshot's roots: no PEM certificate")
	equal(t, "the output", k.stdout.String(), "")
	eventually(t, "the proxy's end", func() bool { return k.proxyPID() == 0 })
}

func TestProxyAndProgramAreClosedToEachOther(t *testing.T) {
	t.Parallel()
	k := withProxy(t, idle, nil)
	p := k.start()
	status, err := proc.Read(k.proxyPID(), "status")
	testkit.Must(t, err)
	for _, want := range []string{fmt.Sprintf("Uid:\t%d\t%[1]d\t%[1]d\t%[1]d", k.spec.User.UID), "CapPrm:\t0000000000000000", "NoNewPrivs:\t1", "THP_enabled:\t0"} {
		if !strings.Contains(status, want) {
			t.Errorf("want %q in the proxy's status:\n%s", want, status)
		}
	}
	own, err := proc.Read(os.Getpid(), "status")
	testkit.Must(t, err)
	if programs, _ := inside(t, p, "grep THP_enabled /proc/self/status"); !strings.Contains(own, programs) {
		t.Errorf("the program has %q, unlike the agent", programs)
	}
	if out, code := inside(t, p, fmt.Sprintf("cat /proc/%d/environ", k.proxyPID())); code == 0 {
		t.Errorf("the program read the proxy's memory: %q", out)
	}

	// The test binary stands in for a proxy that has been taken over, and is still root.
	box, err := sandbox.NewProxy(k.spec.Config)
	testkit.Must(t, err)
	writeFile(t, k.path("secrets/key"), "secret", 0o644)
	for _, path := range []string{k.path("secrets/key"), "/etc/passwd"} {
		reader, writer, err := os.Pipe()
		testkit.Must(t, err)
		pid, err := box.Start([]string{"proxy", "probe", "read", path}, nil, []uintptr{writer.Fd(), writer.Fd(), writer.Fd()})
		testkit.Must(t, errors.Join(err, writer.Close()))
		out, _ := io.ReadAll(reader)
		_, _ = unix.Wait4(pid, nil, 0, nil)
		if !strings.Contains(string(out), "permission denied") {
			t.Errorf("reading %s gave %q", path, out)
		}
	}
}

// startCold empties the guest's page cache, so that the task is charged for the code that it reads in.
func (k *proxied) startCold(memoryMB int64) *Process {
	needGuest(k.t)
	testkit.Must(k.t, os.WriteFile("/proc/sys/vm/drop_caches", []byte("1"), 0))
	k.spec.Resources.MemoryMB = memoryMB
	return k.start()
}

// crowd opens 200 connections that have each carried bulk data.
func crowd(t *testing.T, memoryMB int64) (p *Process, conns []net.Conn) {
	k := withProxy(t, "", func(conn net.Conn) { _, _ = io.Copy(conn, conn) })
	p = k.startCold(memoryMB)
	for range 200 {
		conn, err := k.secure()
		testkit.Must(t, err)
		t.Cleanup(func() { _ = conn.(*tls.Conn).NetConn().Close() })
		testkit.Must(t, conn.SetDeadline(time.Now().Add(deadline)))
		_, err = conn.Write(make([]byte, 40_000))
		testkit.Must(t, err)
		_, err = io.ReadFull(conn, make([]byte, 40_000))
		testkit.Must(t, err)
		conns = append(conns, conn)
	}
	return p, conns
}

func survivingReport(t *testing.T, p *Process) (report mesh.Report) {
	testkit.Must(t, p.ProxyReport(bounded(t), &report))
	equal(t, "restarts", report.Restarts, 0)
	equal(t, "OOM kills", p.Ref().Cgroup.OOMKills(), 0)
	return report
}

func TestGuestProxyHolds200ConnectionsIn16MB(t *testing.T) {
	needGuest(t)
	p, _ := crowd(t, 16)
	equal(t, "open connections", survivingReport(t, p).Inbound.Open, 200)
}

// Under cgroup v2 the kernel charges the sockets' buffers to the task too.
func TestGuestProxyOutlivesConnectionsThatAllStall(t *testing.T) {
	needGuest(t)
	if cgroup.Detect() != cgroup.V2 {
		t.Skip("cgroup v1 does not charge for sockets")
	}
	for _, size := range []struct{ memoryMB, leastKept, mostKept int64 }{{32, 1, 199}, {64, 50, 200}, {128, 200, 200}} {
		t.Run(fmt.Sprint(size.memoryMB, " MB"), func(t *testing.T) {
			p, conns := crowd(t, size.memoryMB)
			var wg sync.WaitGroup
			for _, conn := range conns {
				wg.Go(func() {
					for err := error(nil); err == nil; {
						_ = conn.SetWriteDeadline(time.Now().Add(3 * time.Second)) // else the write fails too
						_, err = conn.Write(make([]byte, 16<<10))
					}
				})
			}
			wg.Wait()
			counters := survivingReport(t, p).Inbound
			t.Logf("%d of %d connections are kept", counters.Open, len(conns))
			if counters.Open < size.leastKept || counters.Open > size.mostKept || counters.Open < 200 && counters.OverLimit == 0 {
				t.Errorf("got %+v, want %d to %d kept, and the others counted", counters, size.leastKept, size.mostKept)
			}
		})
	}
}

// httpIn32MB has a program that floods a GET, and echoes any other request.
func httpIn32MB(t *testing.T, protocol mesh.Protocol) (*Process, meshtest.Dialer) {
	k := withProxyBefore(t, "", meshtest.ServeHTTP(t, testkit.Listen(t), func(w http.ResponseWriter, r *http.Request) {
		map[bool]http.HandlerFunc{true: meshtest.Flood, false: meshtest.Echo}[r.Method == http.MethodGet](w, r)
	}))
	k.snapshot.Protocol = protocol
	k.spec.Proxy = new(k.config())
	return k.startCold(32), k.secure
}

func TestGuestIdleConnectionsLeaveRoomForRequests(t *testing.T) {
	needGuest(t)
	p, dial := httpIn32MB(t, "http2")
	var served []*meshtest.Client
	for refused := 0; refused < 10 && len(served) < 336; {
		client := dial.HTTP(t, true)
		if client.Send(meshtest.NewRequest(t.Context(), "PUT /", io.LimitReader(meshtest.Zeros, 40_000))).Status == http.StatusOK {
			served = append(served, client)
		} else {
			refused++
		}
	}
	if t.Logf("%d connections fit", len(served)); len(served) < 100 {
		t.Fatal("want at least 100")
	}
	equal(t, "requests on the first connection", len(served[0].Stall(t, 30, "GET /", false)), 30)
	survivingReport(t, p)
}

func TestGuestProxyOutlivesStalledRequests(t *testing.T) {
	needGuest(t)
	for _, protocol := range []mesh.Protocol{"http2", "http"} {
		t.Run(string(protocol), func(t *testing.T) {
			p, dial := httpIn32MB(t, protocol)
			client := dial.HTTP(t, protocol.IsHTTP2())
			client.MaxConnsPerHost = map[bool]int{true: 1}[protocol.IsHTTP2()]
			client.Stall(t, 50, "GET /", false)
			if open := survivingReport(t, p).Inbound.Requests.Open; protocol.IsHTTP2() && open != 50 {
				t.Errorf("%d downloads are left, want all 50", open)
			}
			client.Stall(t, 150, "POST /", true)
			if counted := survivingReport(t, p).Inbound; counted.Requests == nil || counted.Requests.Open == 0 {
				t.Errorf("got %+v, want some requests kept", counted.Requests)
			}
		})
	}
}

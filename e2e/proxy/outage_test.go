package proxy_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"
	"time"

	"crypto/tls"
	consul "github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/hosts"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/meshtest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func (w *world) outages(t *testing.T) {
	w.intend(t, "hardy", "lasting", allow)
	w.intend(t, "spare", "lasting", allow)
	s := w.serve(t, w.servers, "lasting", "")
	caller, dial := w.call(t, w.servers, "hardy", "lasting", "")
	spare, spares := w.call(t, w.agent, "spare", "lasting", "")
	progress, stop := traffic(t, dial, true)
	step := func(name string, disturb func()) {
		t.Helper()
		t.Log(name)
		disturb()
		progress()
	}
	serves := func(task *cluster.Task) {
		cluster.Until(t, "the proxy to serve the task's certificate", func() bool {
			conn := meshtest.TCP(local(s.port)).TLS(caller.Certificate(t), nil).Open(t)
			return conn.(*tls.Conn).ConnectionState().PeerCertificates[0].Equal(task.Certificate(t).Leaf)
		})
	}
	renew := func() {
		for _, task := range []*cluster.Task{s.Task, caller} {
			before := task.Certificate(t)
			cluster.Eventually(t, "a renewal", func() error {
				_, err := w.leaf(t, task, "renew")
				return err
			})
			task.WaitNewCertificate(t, before)
		}
		serves(s.Task)
	}

	step("renewals", renew)
	step("a CA rotation", func() {
		server, client := s.Certificate(t), caller.Certificate(t)
		w.RotateCA(t)
		s.WaitNewCertificate(t, server)
		caller.WaitNewCertificate(t, client)
		serves(s.Task)
	})
	step("the death of the plugin", func() {
		w.servers.KillPlugin(t)
		renew()
	})
	step("the death of the client", func() {
		w.servers.Kill(t)
		out, _ := w.leaf(t, s.Task, "status")
		wantText(t, out, "allow hardy -> lasting")
	})
	step("an upgrade of the plugin", func() {
		// Another file, and one that the tasks' users may not run.
		binary, err := os.ReadFile(w.PluginBinary(t))
		testkit.Must(t, err)
		w.servers.Config.PluginBinary = filepath.Join(w.Dir, "upgraded")
		testkit.Must(t, os.WriteFile(w.servers.Config.PluginBinary, append(binary, 0), 0o755))
		w.servers.Start(t)
		testkit.Must(t, os.Chmod(filepath.Join(w.servers.PluginDir, "nomad-driver-leaf"), 0o700))
		renew()
	})
	step("the death of Consul", func() {
		w.ConsulAgent.Kill(t)
		w.agent.Config.Consul.Kill(t)
	})
	step("the death of a proxy, and a restart of its task, without Consul", func() {
		_, proxy := w.processes(t, spare)
		testkit.Must(t, syscall.Kill(proxy.PID, syscall.SIGKILL))
		spare.WaitLog(t, "the proxy was killed by SIGKILL, and is started again", 1)
		testkit.Must(t, spares.Reaches("lasting"))
		spare.Restart(t)
		testkit.Must(t, spares.Reaches("lasting"))
	})
	step("Consul's return", func() {
		w.agent.Config.Consul.Launch(t)
		w.ConsulAgent.Start(t)
		w.agent.Config.Consul.WaitReady(t)
		open := spares.Open(t)
		w.intend(t, "spare", "lasting", deny)
		testkit.Must(t, waitCut(open, time.Now().Add(time.Minute)))
	})
	stop()
	wantNoRestart(t, s.Task, caller)

	t.Log("a proxy from before the upgrade comes back from a file that is gone")
	_, proxy := w.processes(t, caller)
	testkit.Must(t, syscall.Kill(proxy.PID, syscall.SIGKILL))
	caller.WaitLog(t, "is started again", 1)
	testkit.Must(t, dial.Reaches("lasting"))
	_, after := w.call(t, w.servers, "after", "lasting", "")
	w.intend(t, "after", "lasting", allow)
	waitReaches(t, after, "lasting")
}

// A system job stays on its node, so its allocation starts again from the disk.
func (w *world) reboot(t *testing.T) {
	program := w.instance(t, consul.AgentServiceRegistration{Name: "anchor", Address: hosts.Address})
	port := cluster.FreePort(t)
	job := w.Run(t, fmt.Sprintf(`job "daemon" {
		type = "system"
		%s
		group "sidecar" {
			%s
			%s
		}
		group "own" {
			%s
		}
	}`, on(w.agent), sidecar("daemon", upstreams("anchor", 9000), ""), script("app", "exec @BIN@/plain -call 127.0.0.1:9000", ""),
		w.leafTask(t, "own", "daemon", "command = \"@BIN@/plain\"\nargs = [\"-call\", "+strconv.Quote(local(port))+"]\nproxy {\n"+upstream("anchor", port, "")+"}", "")))
	connected := func(count int64) func() bool { return func() bool { return program.Open.Load() == count } }
	app := job.Task(t, "app")
	app.WaitLog(t, "reply from anchor", 1)
	cluster.Until(t, "both programs to connect", connected(2))

	w.agent.PowerOff(t)
	cluster.Until(t, "their connections to end", connected(0))
	// A real reboot empties /run.
	namespace := "/var/run/netns/" + app.AllocID
	testkit.Must(t, syscall.Unmount(namespace, syscall.MNT_DETACH))
	testkit.Must(t, errors.Join(os.Remove(namespace), os.RemoveAll(hosts.Leases+"/nomad")))
	w.agent.Start(t)
	cluster.Until(t, "the program with listeners in its job to connect again", connected(1))

	// Nomad does not write a sidecar's token again, and its own hook fails without one.
	_, err := w.Nomad.Allocations().Stop(app.Alloc(t), nil)
	testkit.Must(t, err)
	job.Replacement(t, app).WaitLog(t, "reply from anchor", 1)
}

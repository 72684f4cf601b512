// Package daytwo_test shows validate, reload_check and stagger on real Nomad and Consul, with ACLs.
package daytwo_test

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/hosts"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestMain(m *testing.M) {
	hosts.Isolate()
	cluster.Main(m)
}

// world has two Nomad clients, whose meta.slot is 0 and 1. Jobs run on the first unless they say otherwise.
type world struct {
	*cluster.Cluster

	metrics string
}

func TestDayTwo(t *testing.T) {
	testkit.NeedRoot(t, "for bridge mode, siblings and dynamic users")
	w := newWorld(t)
	t.Run("validate", w.validateAgreesWithAStart)
	t.Run("together", func(t *testing.T) {
		t.Run("reload_check", w.reloadCheck)
		t.Run("stagger", w.stagger)
	})
	t.Run("the whole node", w.wholeNode)
}

func newWorld(t *testing.T) *world {
	w := &world{Cluster: cluster.New(t), metrics: fmt.Sprint("127.0.0.1:", cluster.FreePort(t))}
	agent := w.AddConsul(t, cluster.ConsulConfig{Server: true, ACL: true, HCL: fmt.Sprintf("ports { grpc = %d }", cluster.FreePort(t))})
	agent.WaitReady(t)
	w.AddNomad(t, cluster.NomadConfig{Server: true, HCL: agent.ConnectHCL(t)})
	w.Build(t, "e2e/daytwo/server")
	w.Server.WaitReady(t)
	plugin := fmt.Sprintf(`issuer = "servers"
		start_timeout = %q
		allow_proxy   = true
		require_rule  = true
		consul { token = %q }
		allow { namespace = "default" job = "*" services = ["web"] dns_names = ["web.example.test"] }
	`, cluster.Scale(20*time.Second), w.ServiceToken(t, "web").SecretID)
	for slot, more := range []string{fmt.Sprintf("metrics_address = %q", w.metrics), ""} {
		w.AddNomad(t, cluster.NomadConfig{
			Plugin: plugin + more,
			Env:    []string{"PATH=" + filepath.Dir(cluster.ConsulBinary(t)) + ":/usr/sbin:/usr/bin:/sbin:/bin"},
			HCL: agent.ConnectHCL(t) + fmt.Sprintf(`client {
				network_interface = %q
				cni_path          = "/usr/lib/cni:/opt/cni/bin"
				meta { slot = "%d" }
			}`, hosts.Interface, slot),
		})
	}
	for _, client := range w.Clients {
		client.WaitReady(t)
	}
	return w
}

// job has one group on the first client, which fails at its first failure.
func job(id, group string) string {
	return fmt.Sprintf(`job %q {
		constraint {
			attribute = "${meta.slot}"
			value     = "0"
		}
		group "g" {
			restart {
				attempts = 0
				mode     = "fail"
			}
			reschedule {
				attempts  = 0
				unlimited = false
			}
			%s
		}
	}`, id, group)
}

// leaf is the task "t", for the service web. Lines of config and rest may be separated by ";".
func leaf(config, rest string) string {
	return strings.ReplaceAll(fmt.Sprintf(`task "t" {;driver = "leaf";config {;service = "web";%s;};%s;};`, config, rest), ";", "\n")
}

const (
	supplier = `lifecycle {;hook = "prestart";sidecar = true;}`
	program  = `command = "@BIN@/server";`
)

// sibling runs the server under raw_exec.
func sibling(name, args string) string {
	return fmt.Sprintf("task %q {\ndriver = \"raw_exec\"\nuser = \"nobody\"\nconfig {\ncommand = \"@BIN@/server\"\nargs = [%s]\n}\n}\n", name, args)
}

func deliver(task, rest string) string {
	return fmt.Sprintf(`deliver {;task = %q;owner = "nobody";%s;};`, task, rest)
}

// run runs one of the driver's commands on a node, and returns its standard output.
func (w *world) run(t *testing.T, client *cluster.NomadAgent, command string, args ...string) (string, error) {
	t.Helper()
	out, err := client.Command(t, append([]string{w.PluginBinary(t), command, "-state-dir", client.StateDir}, args...)...).Output()
	return string(out), err
}

func (w *world) renew(t *testing.T, client *cluster.NomadAgent, tasks int, args ...string) {
	t.Helper()
	if out, err := w.run(t, client, "renew", args...); err != nil || strings.Count(out, "renewed") != tasks {
		t.Fatalf("renew %q: %v, want %d renewed:\n%s", args, err, tasks, out)
	}
}

// status is what these tests read of status -json.
type status struct {
	State          string
	PendingReloads []struct {
		Task, Mode string
		Due        time.Time
	} `json:"pending_reloads"`
	ReloadChecks []struct{ Task, Result, Serial string } `json:"reload_checks"`
}

// waitStatus waits until done accepts the status of the one leaf task in an allocation.
func (w *world) waitStatus(t *testing.T, task *cluster.Task, what string, done func(status) bool) (found status) {
	t.Helper()
	cluster.Eventually(t, what, func() error {
		var all struct{ Certificates []status }
		out, _ := w.run(t, task.Client, "status", "-json", task.AllocID) // it exits 1 for a task that is failing
		if json.Unmarshal([]byte(out), &all) != nil || len(all.Certificates) != 1 || !done(all.Certificates[0]) {
			return fmt.Errorf("the status is %s", out)
		}
		found = all.Certificates[0]
		return nil
	})
	return found
}

// times returns when the server logged an event.
func times(t *testing.T, task *cluster.Task, event string) (found []time.Time) {
	for line := range strings.Lines(task.Stdout()) {
		if stamp, ok := strings.CutPrefix(strings.TrimSpace(line), event+" "); ok {
			at, err := time.Parse(time.RFC3339Nano, stamp)
			testkit.Must(t, err)
			found = append(found, at)
		}
	}
	return found
}

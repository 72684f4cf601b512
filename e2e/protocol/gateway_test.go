package protocol

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	consul "github.com/hashicorp/consul/api"
	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
)

func gatewayEntry(name, protocol, service string) string {
	return fmt.Sprintf(`{"Kind":"ingress-gateway","Name":%q,"Listeners":[{"Port":8080,"Protocol":%q,"Services":[{"Name":%q}]}]}`, name, protocol, service)
}

// gatewayJob is never placed. Nomad's server writes the entry on its own.
func gatewayJob(t *testing.T, c *cluster.Cluster, namespace, name, protocol string) *nomad.Job {
	t.Helper()
	hosts := ""
	if protocol != "tcp" {
		hosts = `hosts = ["upstream.example.com"]`
	}
	return c.Parse(t, fmt.Sprintf(`
job "%[2]s-job" {
  namespace   = %[1]q
  datacenters = ["nowhere"]
  group "gateway" {
    network {
      mode = "bridge"
    }
    service {
      name = %[2]q
      port = "8080"
      connect {
        gateway {
          proxy {}
          ingress {
            listener {
              port     = 8080
              protocol = %[3]q
              service {
                name = "test-upstream"
                %[4]s
              }
            }
          }
        }
      }
    }
  }
}`, namespace, name, protocol, hosts))
}

func register(t *testing.T, c *cluster.Cluster, job *nomad.Job) error {
	t.Helper()
	options := &nomad.WriteOptions{Namespace: *job.Namespace}
	_, _, err := c.Nomad.Jobs().Register(job, options)
	t.Cleanup(func() { _ = c.Purge(*job.Namespace, *job.ID) })
	return err
}

func mustRegister(t *testing.T, c *cluster.Cluster, job *nomad.Job) {
	t.Helper()
	if err := register(t, c, job); err != nil {
		t.Fatal(err)
	}
}

func stop(t *testing.T, c *cluster.Cluster, job *nomad.Job) {
	t.Helper()
	if _, _, err := c.Nomad.Jobs().Deregister(*job.ID, false, &nomad.WriteOptions{Namespace: *job.Namespace}); err != nil {
		t.Fatal(err)
	}
	cluster.Eventually(t, "the job is dead", func() error {
		now, _, err := c.Nomad.Jobs().Info(*job.ID, &nomad.QueryOptions{Namespace: *job.Namespace})
		if err == nil && *now.Status != "dead" {
			return errors.New(*now.Status)
		}
		return err
	})
}

func addNamespace(t *testing.T, c *cluster.Cluster, name string) {
	t.Helper()
	if _, err := c.Nomad.Namespaces().Register(&nomad.Namespace{Name: name}, nil); err != nil {
		t.Fatal(err)
	}
}

func TestStoppedGatewayNoLongerBlocksTheNextJob(t *testing.T) {
	for _, tt := range []struct{ from, to, global, plan string }{
		{"http", "tcp", allHTTP, `cannot be limited to the hosts "upstream.example.com"`},
		{"tcp", "http", strings.Replace(allHTTP, "http", "tcp", 1), `+ Listeners: {Port: 8080, Protocol: "http"`},
	} {
		t.Run(tt.from+" to "+tt.to, func(t *testing.T) {
			f := emptyMesh(t)
			c, op := f.cluster, f.operator(t)
			t.Logf("kinds served by the stand-in and not by Consul: %v", f.standIn.kinds)
			c.Server.WaitReady(t)
			f.put(t, tt.global)
			first, second := gatewayJob(t, c, "default", "ingress", tt.from), gatewayJob(t, c, "default", "ingress", tt.to)
			mustRegister(t, c, first)
			op.run(0, "explain test-upstream", `proxy-defaults "global"`, `in use by Nomad job "ingress-job"`)
			stop(t, c, first)

			const mismatch = `test-upstream" has protocol %q, which does not match defined listener protocol %q`
			wantError(t, register(t, c, second), fmt.Sprintf(mismatch, tt.from, tt.to))
			// Consul itself may let a service turn http behind a tcp listener.
			if tt.to == "tcp" || len(f.standIn.kinds) == 2 {
				wantError(t, f.tryPut(defaults("test-upstream", tt.to)), fmt.Sprintf(mismatch, tt.to, tt.from))
			}

			op.run(0, "explain test-upstream", `ingress-gateway "ingress"`, "unused", `"ingress-job" (namespace default, region global) is stopped`)
			op.run(0, "set -apply test-upstream "+tt.to, tt.plan)
			mustRegister(t, c, second)
			f.wantProtocol(t, tt.to, "test-upstream")
			if got := f.entries(t).content()["ingress-gateway/ingress"]; !strings.Contains(got, fmt.Sprintf(`"Protocol":%q`, tt.to)) {
				t.Errorf("the gateway's entry is %s, want the second job's listener", got)
			}
		})
	}
}

func TestCorePruneDeletesOnlyWhatNothingUses(t *testing.T) {
	f := emptyMesh(t)
	c, op := f.cluster, f.operator(t)
	c.Server.WaitReady(t)
	addNamespace(t, c, "team")
	stopped := gatewayJob(t, c, "default", "stopped", "tcp")
	mustRegister(t, c, stopped)
	stop(t, c, stopped)
	mustRegister(t, c, gatewayJob(t, c, "team", "pending", "tcp"))
	f.put(t, gatewayEntry("by-hand", "tcp", "test-upstream"))
	if err := c.Consul.Agent().ServiceRegister(&consul.AgentServiceRegistration{Name: "by-hand", Port: 1}); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = c.Consul.Agent().ServiceDeregister("by-hand") })
	cluster.Eventually(t, "the gateway is in the catalog", func() error {
		instances, _, err := c.Consul.Catalog().Service("by-hand", "", nil)
		if err == nil && len(instances) == 0 {
			return errors.New("no instance")
		}
		return err
	})
	start := f.entries(t)

	op.run(1, "prune -apply pending", `in use by Nomad job "pending-job" (namespace team`)
	op.run(0, "prune", `Keep ingress-gateway "by-hand": in use by an instance registered in dc1`, "another Nomad cluster")
	f.wantUntouched(t, "before -apply", start)

	op.run(0, "prune -apply -backup saved.json", `done: delete ingress-gateway "stopped"`)
	f.wantUntouched(t, "after the prune", entries{
		"ingress-gateway/by-hand": start["ingress-gateway/by-hand"],
		"ingress-gateway/pending": start["ingress-gateway/pending"],
	})
	op.run(0, "restore -apply saved.json")
	f.wantContent(t, "after the restore", start)
}

//go:build long

package protocol

import (
	"errors"
	"fmt"
	"testing"

	consul "github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
)

func TestLongConsulAcceptsEveryPlannedStep(t *testing.T) { acceptsEveryStep(t, 1000, 500) }

func TestLongFaultAtEachStepLosesNothing(t *testing.T) { losesNothing(t, 1000, 20) }

func TestLongCommandsWorkFromASecondaryDatacenter(t *testing.T) {
	const federated = `
datacenter         = %q
primary_datacenter = "dc1"
retry_join_wan     = ["127.0.0.1:%d"]
retry_interval_wan = "200ms"
ports { serf_wan = %d }`
	c, wanPort := cluster.New(t), cluster.FreePort(t)
	start := func(datacenter string, port int) *front {
		agent := c.AddConsul(t, cluster.ConsulConfig{Server: true, Expect: 1, HCL: fmt.Sprintf(federated, datacenter, wanPort, port)})
		agent.WaitReady(t)
		return newFront(t, c, agent)
	}
	primary := start("dc1", wanPort)
	secondary := start("dc2", cluster.FreePort(t))
	op := secondary.operator(t, fmt.Sprintf("NOMAD_ADDR=http://127.0.0.1:%d", cluster.FreePort(t)))

	primary.put(t, defaults("a", "http"), defaults("b", "http"), failover)
	before := primary.entries(t)
	if _, err := primary.api.Catalog().Register(&consul.CatalogRegistration{
		Node: "gateway", Address: "127.0.0.1", Service: &consul.AgentService{Service: "edge"},
	}, nil); err != nil {
		t.Fatal(err)
	}
	cluster.Eventually(t, "the secondary has the entries", func() error {
		if len(secondary.entries(t)) < len(before) {
			return errors.New("not all of them")
		}
		return nil
	})

	op.run(0, "set -apply -backup saved.json a b tcp")
	primary.wantProtocol(t, "tcp", "a", "b")
	op.run(0, "restore -apply saved.json")
	primary.wantContent(t, "after the restore", before)

	secondary.put(t, gatewayEntry("edge", "tcp", "c"))
	op.run(1, "prune -apply edge", "an instance registered in dc1")
}

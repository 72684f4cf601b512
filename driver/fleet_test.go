//go:build long

package driver

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// A fleet of real drivers beside one fake Consul, with a window far too short
// for the signing limit.
func TestLongFleetRenewsUnderTheSigningLimit(t *testing.T) {
	const (
		nodes, tasksPerNode = 200, 50
		certificates        = nodes * tasksPerNode
		signsPerSecond      = 50
		floor               = certificates / signsPerSecond * time.Second
		election            = 5 * time.Second
		slice               = 10 * time.Second
	)
	agent := consultest.NewAgent(t)
	servers := make([]*consultest.Server, 3)
	for i := range servers {
		servers[i] = agent.AddServer(consultest.ServerOptions{})
	}
	fleet := make([]*client, nodes)
	for i := range fleet {
		fleet[i] = newClientBeside(t, agent, block{"issuer": "servers", "rotation_window": "30s"})
		for j := range tasksPerNode {
			fleet[i].start(fleet[i].spec(block{"service": fmt.Sprintf("s%d-%d", i, j)}))
		}
	}
	requests := func() (n int) {
		for _, server := range servers {
			n += len(server.Tokens())
		}
		return n
	}
	renewed := func() (n int) {
		for _, node := range fleet {
			for _, status := range node.node.Store.Statuses() {
				n += int(min(status.Renewals.OK, 1))
			}
		}
		return n
	}

	agent.SetFaults(consultest.Faults{SignsPerSecond: signsPerSecond})
	agent.CA.Rotate(true)
	began, before := time.Now(), requests()
	ctx, cancel := context.WithTimeout(t.Context(), 3*floor)
	defer cancel()
	leaderLost, busiest := false, 0.0
	for last, lastAt := before, began; renewed() < certificates; {
		if !leaderLost && renewed() > certificates/4 {
			leaderLost = true
			servers[0].Stop()
			agent.SetFaults(consultest.Faults{NoLeader: true})
			time.AfterFunc(election, func() { agent.SetFaults(consultest.Faults{SignsPerSecond: signsPerSecond}) })
		}
		if !wait.Sleep(ctx, slice) {
			t.Fatalf("%d of %d renewed after three times the least possible time", renewed(), certificates)
		}
		sent := requests()
		rate := float64(sent-last) / time.Since(lastAt).Seconds()
		busiest, last, lastAt = max(busiest, rate), sent, time.Now()
		t.Logf("%4.0f s: %5d renewed, %4.0f requests a second", time.Since(began).Seconds(), renewed(), rate)
	}

	perCertificate := float64(requests()-before) / certificates
	t.Logf("%.2f times the floor; %.1f requests for each certificate", time.Since(began).Seconds()/floor.Seconds(), perCertificate)
	if perNode := busiest / nodes; perCertificate > 3 || perNode > 1.5 {
		t.Errorf("%.1f requests for each certificate and up to %.1f a second from each node: refusals snowball", perCertificate, perNode)
	}
}

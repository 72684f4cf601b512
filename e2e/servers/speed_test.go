//go:build long

package servers

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
)

// comeback holds, in ascending order, the times from the new server's appearing
// in Consul until each client held its address, and until each was connected.
type comeback struct{ listed, connected []time.Duration }

func median(times []time.Duration) float64 { return times[len(times)/2].Seconds() }

// TestLongRejoinSpeed is the benchmark. Clients with and without rejoin share a
// host, and lose their only server at the same moment.
func TestLongRejoinSpeed(t *testing.T) {
	t.Run("clients that have just joined", func(t *testing.T) {
		aided, alone := replaceTheOnlyServer(t, 3, 0)
		if median(aided.connected) > median(alone.connected)/2 {
			t.Error("want the clients with rejoin connected in at most half the time")
		}
	})
	// A heartbeat sent before the list is repaired waits out the keepalive
	// whatever we do, so here only the list is ours to answer for.
	t.Run("clients at every point of the keepalive", func(t *testing.T) {
		const pairs, keepalive = 5, 30 * time.Second
		aided, alone := replaceTheOnlyServer(t, pairs, keepalive/pairs)
		if median(aided.listed) > median(alone.listed)/2 {
			t.Error("want the clients with rejoin to hold the new address in at most half the time")
		}
	})
}

func replaceTheOnlyServer(t *testing.T, pairs int, apart time.Duration) (aided, alone comeback) {
	s := newSite(t)
	s.addConsul(t, s.network.AddServer(t).Host)
	oldHost, newHost := s.network.AddServer(t), s.network.AddServer(t)
	old := s.addServer(t, oldHost, cluster.NomadConfig{})
	agent := s.addConsul(t, s.network.AddClient(t).Host)
	old.WaitReady(t)
	wantServers(t, s.Cluster, agent.Process, consulAt(agent), old.RPCAddr)
	results := map[*cluster.NomadAgent]*comeback{}
	for range pairs {
		results[s.addClient(t, agent, cluster.NomadConfig{})] = &alone
		results[s.addClient(t, agent, cluster.NomadConfig{Plugin: rejoinOn})] = &aided
		time.Sleep(apart) // sets the phase; nothing is awaited
	}
	away := map[string]*cluster.NomadAgent{}
	for _, client := range s.Clients {
		client.WaitReady(t)
		away[client.Node(t).ID] = client
	}

	oldHost.Silence(t)
	old.Kill(t)
	replacement := s.addServer(t, newHost, cluster.NomadConfig{HCL: fmt.Sprintf("name = %q\ndata_dir = %q", old.Name, old.DataDir)})
	cluster.Eventually(t, "the replacement to appear in Consul", func() error {
		if found, _, err := agent.API.Catalog().Service("nomad", "rpc", nil); len(found) != 2 {
			return fmt.Errorf("%d servers are listed (%w)", len(found), err)
		}
		return nil
	})
	began, listed := time.Now(), map[string]bool{}
	elapsed := func() time.Duration { return time.Since(began).Round(100 * time.Millisecond) }
	cluster.Within(t, 2*time.Minute, "every client to be back", func() error {
		for id, client := range away {
			result := results[client]
			if held, _ := client.API.Agent().Servers(); !listed[id] && slices.Contains(held, replacement.RPCAddr) {
				listed[id], result.listed = true, append(result.listed, elapsed())
			}
			if !listed[id] {
				continue
			}
			// The server can relay this only over the client's own connection.
			if _, err := replacement.API.Raw().Query("/v1/client/stats?node_id="+id, new(struct{}), nil); err == nil {
				result.connected = append(result.connected, elapsed())
				delete(away, id)
			}
		}
		if len(away) > 0 {
			return fmt.Errorf("%d are not", len(away))
		}
		return nil
	})
	t.Logf("hold the address: %v with rejoin, %v without; ratio of medians %.2f", aided.listed, alone.listed, median(aided.listed)/median(alone.listed))
	t.Logf("connected: %v with rejoin, %v without; ratio of medians %.2f", aided.connected, alone.connected, median(aided.connected)/median(alone.connected))
	return aided, alone
}

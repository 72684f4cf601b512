package main

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/hosts"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// world is the cluster under test, with a host for each Consul server, for the
// Nomad server, and for each node.
type world struct {
	*cluster.Cluster
	serverHosts map[*cluster.ConsulAgent]*hosts.Host
	nodes       []*node
	checker     *checker
	random      *rand.Rand
	// shared is where peers write their journals and addresses.
	shared string

	// Residents run from the first fault to the last; visitors come and go.
	residents, visitors []*peer
	allocIDs            []string
	faults              int
}

// node is a Nomad client and the Consul agent beside it.
type node struct {
	host   *hosts.Host
	consul *cluster.ConsulAgent
	nomad  *cluster.NomadAgent
}

func newWorld(t cluster.TB, seed uint64) *world {
	network := hosts.New(t)
	w := &world{
		Cluster: cluster.New(t), serverHosts: map[*cluster.ConsulAgent]*hosts.Host{},
		checker: newChecker(t), random: rand.New(rand.NewPCG(seed, 0)),
	}
	w.Build(t, "e2e/soak/peer")
	w.shared = filepath.Join(w.Dir, "peers")
	testkit.Must(t, errors.Join(os.Mkdir(w.shared, 0o700), os.Chmod(w.shared, os.ModeSticky|0o777)))

	for range 3 {
		host := network.AddClient(t)
		w.serverHosts[w.AddConsul(t, cluster.ConsulConfig{Server: true, Expect: 3, Host: host.Host})] = host
	}
	w.AddNomad(t, cluster.NomadConfig{Server: true, Host: network.AddClient(t).Host})
	for range 2 {
		host := network.AddClient(t)
		w.nodes = append(w.nodes, &node{host: host, consul: w.AddConsul(t, cluster.ConsulConfig{Host: host.Host})})
	}
	w.Server.WaitReady(t)
	w.awaitConsul(t)
	// A leaf's life counts from a minute before its signing, so this leaves one.
	// Only the servers issuer can use it: Consul's agent would re-sign in a loop.
	w.ConfigureCA(t, map[string]any{"LeafCertTTL": "2m", "SkipValidate": true})

	for _, n := range w.nodes {
		n.nomad = w.AddNomad(t, cluster.NomadConfig{Host: n.host.Host, Consul: n.consul, Plugin: fmt.Sprintf(`
			issuer          = "servers"
			rotation_window = "2s"
			unveil_paths    = ["rx:@BIN@", "rwc:%s"]`, w.shared)})
	}
	for _, n := range w.nodes {
		n.nomad.WaitReady(t)
	}
	return w
}

// awaitConsul returns the leader once every agent reaches it, and points the
// cluster's client there.
func (w *world) awaitConsul(t cluster.TB) (leader *cluster.ConsulAgent) {
	for _, server := range w.ConsulServers {
		server.WaitReady(t)
	}
	for _, n := range w.nodes {
		n.consul.WaitReady(t)
	}
	cluster.Eventually(t, "a leader with two voting followers", func() error {
		raft, err := w.ConsulServers[0].API.Operator().RaftGetConfiguration(nil)
		if err != nil {
			return err
		}
		voters := 0
		leader = nil
		for _, member := range raft.Servers {
			for _, server := range w.ConsulServers {
				if member.Leader && member.Address == server.RPCAddr {
					leader = server
				}
			}
			if member.Voter {
				voters++
			}
		}
		if leader == nil || voters < len(w.ConsulServers) {
			return fmt.Errorf("%d voters", voters)
		}
		return nil
	})
	w.Consul = leader.API
	return leader
}

func pick[T any](random *rand.Rand, choices []T) T { return choices[random.IntN(len(choices))] }

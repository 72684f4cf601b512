package main

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/hosts"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

const (
	// rejoinTimeout covers gossip's 30 s between tries at a failed member, and autopilot's promotion.
	rejoinTimeout = 2 * time.Minute
	// memberAlive is Serf's status for a live member.
	memberAlive = 1
)

// world is the cluster under test, with a host for each Consul server, for the
// Nomad server, and for each node.
type world struct {
	*cluster.Cluster
	options

	// vault is nil with Consul's own CA.
	vault       *cluster.Vault
	serverHosts map[*cluster.ConsulAgent]*hosts.Host
	nodes       []*node
	checker     *checker
	random      *rand.Rand
	// shared is where peers write their journals and addresses.
	shared string

	// Residents run from the first fault to the last; visitors come and go.
	residents, visitors []*peer
	mesh                mesh
	// builds has the plugin's file in two versions.
	builds   [2]string
	allocIDs []string
	faults   int
	// tcpRecoversAt is when TCP will have resent what the last cut of a node's link dropped.
	tcpRecoversAt time.Time
}

// node is a Nomad client and the Consul agent beside it.
type node struct {
	host   *hosts.Host
	consul *cluster.ConsulAgent
	nomad  *cluster.NomadAgent
	// volume is the directory of its host volume.
	volume string
}

func newWorld(t cluster.TB, o options) *world {
	network := hosts.New(t)
	w := &world{
		Cluster: cluster.New(t), options: o, serverHosts: map[*cluster.ConsulAgent]*hosts.Host{},
		checker: newChecker(t), random: rand.New(rand.NewPCG(o.seed, 0)),
	}
	if o.issuer == "agent" {
		w.checker.leafDelay = agentJitter
	}
	w.Build(t, "e2e/soak/peer")
	w.builds = [2]string{w.PluginBinary(t), w.BuildVersion(t, "99.0.0")}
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
	if o.shortLeaves() {
		// A leaf's life counts from a minute before its signing, so this leaves one.
		w.ConfigureCA(t, map[string]any{"LeafCertTTL": "2m", "SkipValidate": true})
	}
	if o.ca == "vault" {
		w.vault = w.AddVault(t, network.AddClient(t).Host)
		w.vault.WaitReady(t)
		w.vault.MoveCA(t)
	}

	for i, n := range w.nodes {
		n.volume = filepath.Join(w.Dir, fmt.Sprint("volume", i))
		testkit.Must(t, os.Mkdir(n.volume, 0o755))
		n.nomad = w.AddNomad(t, cluster.NomadConfig{
			Host: n.host.Host, Consul: n.consul, ReuseUsers: true,
			HCL: fmt.Sprintf("client {\nhost_volume \"data\" { path = %q }\n}", n.volume),
			Plugin: fmt.Sprintf(`
				issuer          = %q
				rotation_window = "2s"
				unveil_paths    = ["rx:@BIN@", "rwc:%s"]`, o.issuer, w.shared),
		})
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
	cluster.Within(t, rejoinTimeout, "a leader with two voting followers", func() error {
		if err := w.serversSeeEachOther(); err != nil {
			return err
		}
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

// serversSeeEachOther fails while gossip has a server as failed. Raft takes such a server back
// first, and autopilot may still remove it, which would be an outage that no fault accounts for.
func (w *world) serversSeeEachOther() error {
	for _, server := range w.ConsulServers {
		members, err := server.API.Agent().Members(false)
		if err != nil {
			return err
		}
		for _, member := range members {
			if member.IsConsulServer() && member.Status != memberAlive {
				return fmt.Errorf("%s does not see %s as alive", server.Name, member.Name)
			}
		}
	}
	return nil
}

func pick[T any](random *rand.Rand, choices []T) T { return choices[random.IntN(len(choices))] }

// Package cluster runs real Nomad and Consul agents for tests, the demo and the
// benchmarks. Agents listen on free loopback ports, or in network namespaces
// that the caller made, and talk to nothing else. However the calling process
// ends, no process, mount, cgroup or file of a cluster outlives it.
//
// In every piece of HCL, jobs included, @DIR@, @BIN@, @CONSUL_TOKEN@ and
// @NOMAD_TOKEN@ stand for the Cluster fields Dir, BinDir, ConsulToken and
// NomadToken.
package cluster

import (
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	consul "github.com/hashicorp/consul/api"
	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// Config describes the usual shapes of cluster. The zero value is one Consul
// server, one Nomad server, and one Nomad client with the plugin. For any other
// shape use New, AddConsul and AddNomad.
type Config struct {
	ConsulServers int    // default 1
	ConsulClient  bool   // add a Consul client agent, and point Nomad and the plugin at it
	ConsulACL     bool   // default deny; Nomad gets the management token, the plugin none
	ConsulHCL     string // for every Consul agent
	Proxy         bool   // put Cluster.Proxy between the plugin (not Nomad) and Consul's HTTP API

	NoNomad   bool
	NomadACL  bool
	ServerHCL string
	Clients   int         // default 1
	Client    NomadConfig // for every Nomad client
}

// Cluster is a set of agents. Its methods may be called from parallel tests,
// except those that add a server or a Consul agent.
type Cluster struct {
	Dir    string // short, and searchable by every user
	BinDir string // programs that tasks may run; see Install and Build

	// The management tokens. They are in force only with ACLs on.
	ConsulToken, NomadToken string

	ConsulAgent   *ConsulAgent // the one Nomad uses: the first client agent, else the first server
	ConsulServers []*ConsulAgent
	Server        *NomadAgent // the first of Servers
	Servers       []*NomadAgent
	Client        *NomadAgent // the first of Clients
	Clients       []*NomadAgent
	Proxy         *Proxy

	Consul *consul.Client // ConsulAgent's API
	Nomad  *nomad.Client  // Server's API

	keeper    *keeper
	users     atomic.Int32 // tests that hold it; only a Shared's falls to zero
	closed    atomic.Bool
	closeOnce sync.Once
	closeErr  error
	clientsMu sync.Mutex // guards Clients while parallel tests add their own

	mu        sync.Mutex
	processes []*Process
}

// Start returns a cluster that is ready for jobs, and ends it with t.
func Start(t TB, cfg Config) *Cluster {
	t.Helper()
	c := New(t)
	c.populate(t, cfg)
	return c
}

// New returns a cluster with no agents yet, and ends it with t.
func New(t TB) *Cluster {
	t.Helper()
	c := create(t)
	t.Cleanup(func() {
		if t.Failed() {
			c.printLogs(t)
		}
		if err := c.close(); err != nil {
			t.Errorf("%v", err)
		}
	})
	return c
}

func create(t TB) *Cluster {
	t.Helper()
	current.Lock()
	defer current.Unlock()
	makeRoom(t)
	// Not under TMPDIR, which may be private or too long for a socket's path.
	dir, err := os.MkdirTemp("/tmp", "leaf")
	testkit.Must(t, err)
	c := &Cluster{Dir: dir, BinDir: filepath.Join(dir, "bin"), ConsulToken: newUUID(), NomadToken: newUUID()}
	c.keeper, err = startKeeper(dir)
	testkit.Must(t, err)
	c.users.Store(1)
	current.cluster = c
	catchInterrupts()
	makeDir(t, c.Dir)
	makeDir(t, c.BinDir)
	return c
}

func (c *Cluster) populate(t TB, cfg Config) {
	t.Helper()
	// Elections take most of the time, so the servers hold them side by side.
	servers := max(cfg.ConsulServers, 1)
	for range servers {
		c.AddConsul(t, ConsulConfig{Server: true, Expect: servers, ACL: cfg.ConsulACL, HCL: cfg.ConsulHCL})
	}
	if cfg.ConsulClient {
		c.AddConsul(t, ConsulConfig{ACL: cfg.ConsulACL, HCL: cfg.ConsulHCL})
	}
	if cfg.Proxy {
		c.Proxy = startHTTPProxy(t, c.ConsulAgent.HTTPAddr)
		cfg.Client.Env = append(slices.Clone(cfg.Client.Env), "CONSUL_HTTP_ADDR="+c.Proxy.Addr)
	}
	if !cfg.NoNomad {
		c.AddNomad(t, NomadConfig{Server: true, ACL: cfg.NomadACL, HCL: cfg.ServerHCL, Binary: cfg.Client.Binary})
	}
	for _, server := range c.ConsulServers {
		server.WaitReady(t)
	}
	c.ConsulAgent.WaitReady(t)
	if cfg.NoNomad {
		return
	}
	c.Server.WaitReady(t) // a client that comes early waits 20 s before it tries again
	cfg.Client.ACL = cfg.NomadACL
	for range max(cfg.Clients, 1) {
		c.AddNomad(t, cfg.Client)
	}
	for _, client := range c.Clients {
		client.WaitReady(t)
	}
}

// Env returns the variables that point the nomad and consul commands here.
func (c *Cluster) Env() []string {
	var env []string
	if c.ConsulAgent != nil {
		env = append(env, c.ConsulAgent.env()...)
	}
	if c.Server != nil {
		env = append(env, c.Server.env()...)
	}
	return env
}

// WriteFile writes a file that every user can read under Dir, and returns its path.
func (c *Cluster) WriteFile(t TB, name, content string) string {
	t.Helper()
	path := filepath.Join(c.Dir, name)
	makeDir(t, filepath.Dir(path))
	testkit.Must(t, replaceFile(path, strings.NewReader(content), 0o644))
	return path
}

func (c *Cluster) expand(hcl string) string {
	return strings.NewReplacer(
		"@DIR@", c.Dir, "@BIN@", c.BinDir, "@CONSUL_TOKEN@", c.ConsulToken, "@NOMAD_TOKEN@", c.NomadToken,
	).Replace(hcl)
}

func (c *Cluster) close() error {
	c.closeOnce.Do(func() {
		defer c.closed.Store(true)
		c.saveLogs()
		if c.Proxy != nil {
			c.Proxy.close()
		}
		c.closeErr = c.keeper.close()
	})
	return c.closeErr
}

func newUUID() string {
	var b [16]byte
	_, _ = rand.Read(b[:]) // never fails
	return fmt.Sprintf("%x-%x-%x-%x-%x", b[:4], b[4:6], b[6:8], b[8:10], b[10:])
}

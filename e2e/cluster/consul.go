package cluster

import (
	"cmp"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"strings"

	consul "github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// ConsulConfig describes one Consul agent, with Connect on.
type ConsulConfig struct {
	Server bool
	Expect int // servers that bootstrap together; default 1 for the first, while later ones only join
	ACL    bool
	Host   Host
	HCL    string // read after ours, so it overrides

	NoJoin bool // stay alone until another agent joins this one

	WAN bool // let secondary datacenters join this server
	// Secondary names a datacenter of which this is the only server. The others
	// are in dc1, whose first server needs WAN.
	Secondary string
}

// ConsulAgent is a running Consul agent.
type ConsulAgent struct {
	*Process
	Config   ConsulConfig // Start applies changes
	Dir      string
	HTTPAddr string // on its host's loopback
	RPCAddr  string
	SerfAddr string
	API      *consul.Client // with the management token

	httpPort, rpcPort, serfPort, wanPort int
}

// AddConsul launches an agent that joins the servers added before it. It does
// not wait, since servers become ready only together: call WaitReady.
func (c *Cluster) AddConsul(t TB, cfg ConsulConfig) *ConsulAgent {
	t.Helper()
	name := fmt.Sprintf("consul%d", len(c.allProcesses()))
	a := &ConsulAgent{
		Config: cfg, Dir: filepath.Join(c.Dir, name),
		httpPort: FreePort(t), rpcPort: FreePort(t), serfPort: FreePort(t), wanPort: -1,
	}
	if cfg.WAN || cfg.Secondary != "" {
		a.wanPort = FreePort(t)
	}
	a.HTTPAddr = hostPort(loopback, a.httpPort)
	a.RPCAddr, a.SerfAddr = hostPort(cfg.Host.ip(), a.rpcPort), hostPort(cfg.Host.ip(), a.serfPort)
	a.Process = c.newProcess(name, cfg.Host, nil, ConsulBinary(t), "agent", "-config-dir", filepath.Join(a.Dir, "config"))
	if cfg.Server && (len(c.ConsulServers) == 0 || cfg.Secondary != "") {
		a.Config.Expect = cmp.Or(cfg.Expect, 1)
	}
	var err error
	a.API, err = consul.NewClient(&consul.Config{
		Address: a.HTTPAddr, Scheme: "http", Token: c.ConsulToken, HttpClient: cfg.Host.httpClient(),
	})
	testkit.Must(t, err)
	a.Launch(t)

	if cfg.Secondary != "" {
		return a
	}
	if cfg.Server {
		c.ConsulServers = append(c.ConsulServers, a)
	}
	if c.ConsulAgent == nil || c.ConsulAgent.Config.Server && !cfg.Server {
		c.ConsulAgent, c.Consul = a, a.API
	}
	return a
}

// Launch starts a stopped agent with its Config, and does not wait.
func (a *ConsulAgent) Launch(t TB) {
	t.Helper()
	a.cluster.WriteFile(t, a.Name+"/config/1-base.hcl", a.baseHCL(t))
	a.cluster.WriteFile(t, a.Name+"/config/2-extra.hcl", a.cluster.expand(a.Config.HCL)+"\n")
	a.Process.Launch(t)
}

func (a *ConsulAgent) baseHCL(t TB) string {
	t.Helper()
	var join []string
	for _, server := range a.cluster.ConsulServers {
		if server != a && server.Running() && a.Config.Secondary == "" && !a.Config.NoJoin {
			join = append(join, server.SerfAddr)
		}
	}
	hcl := fmt.Sprintf(`node_name = %q
data_dir = %q
bind_addr = %q
server = %t
bootstrap_expect = %d
retry_join = %s
retry_interval = "200ms"
disable_update_check = true
disable_host_node_id = true
leave_on_terminate = false
connect { enabled = true }
performance { raft_multiplier = 1 }
ports {
  http = %d
  server = %d
  serf_lan = %d
  serf_wan = %d
  dns = -1
}
`, a.Name, filepath.Join(a.Dir, "data"), a.Host.ip(), a.Config.Server, a.Config.Expect, quoteList(join),
		a.httpPort, a.rpcPort, a.serfPort, a.wanPort)

	if a.Config.Secondary != "" {
		primary := a.cluster.ConsulServers[0]
		hcl += fmt.Sprintf(`datacenter = %q
primary_datacenter = "dc1"
retry_join_wan = [%q]
retry_interval_wan = "200ms"
`, a.Config.Secondary, hostPort(primary.Host.ip(), primary.wanPort))
	}
	version := VersionOf(t, a.args[0])
	if version.AtLeast(1, 14) {
		hcl += "ports { grpc_tls = -1 }\n" // on by default, at a fixed port
	}
	if a.Config.ACL {
		management := "master"
		if version.AtLeast(1, 11) {
			management = "initial_management"
		}
		hcl += fmt.Sprintf(`primary_datacenter = "dc1"
acl {
  enabled = true
  default_policy = "deny"
  tokens {
    %s = %[2]q
    agent = %[2]q
  }
}
`, management, a.cluster.ConsulToken)
	}
	return hcl
}

// startupPanic is in the trace of a race in Consul 1.7.3: a client agent can ask for
// its servers' ACL mode before it has made its list of servers.
const startupPanic = "router.(*Manager).checkServers(0x0,"

// WaitReady waits until the agent reaches a leader whose CA can sign.
func (a *ConsulAgent) WaitReady(t TB) {
	t.Helper()
	a.WaitFor(t, a.Name+" to be ready", a.checkReady)
}

// WaitFor is Eventually for an agent that has just been launched. It launches the agent
// once more after startupPanic, and gives up after any other exit.
func (a *ConsulAgent) WaitFor(t TB, what string, check func() error) {
	t.Helper()
	relaunched := false
	Eventually(t, what, func() error {
		if !a.Running() {
			if relaunched || !strings.Contains(a.Log(), startupPanic) {
				return GiveUp(errors.New("it has exited"))
			}
			relaunched = true
			a.Launch(t)
		}
		return check()
	})
}

func (a *ConsulAgent) checkReady() error {
	// Asked first because other reads block for seconds when there is none.
	if leader, err := a.API.Status().Leader(); err != nil || leader == "" {
		return cmp.Or(err, errors.New("no leader"))
	}
	if a.Config.ACL {
		if _, _, err := a.API.ACL().TokenReadSelf(nil); err != nil {
			return err
		}
		// A client agent of Consul 1.7 honours new-style tokens a moment later.
		if _, err := a.API.Agent().Self(); err != nil {
			return err
		}
	}
	// Filled in by the leader once it has set up the CA, or found it off. A server that has
	// restarted is still replaying its log until it answers a consistent read.
	if servers, _, err := a.API.Catalog().Service("consul", "", &consul.QueryOptions{RequireConsistent: true}); err != nil || len(servers) == 0 {
		return cmp.Or(err, errors.New("no server in the catalog"))
	}
	return nil
}

// Start starts a stopped agent, and waits until it is ready.
func (a *ConsulAgent) Start(t TB) {
	t.Helper()
	a.Launch(t)
	a.WaitReady(t)
}

// Restart is Kill, then Start. After SIGTERM, Consul 1.7.3 may never exit.
func (a *ConsulAgent) Restart(t TB) {
	t.Helper()
	a.Kill(t)
	a.Start(t)
}

func (a *ConsulAgent) env() []string {
	env := []string{"CONSUL_HTTP_ADDR=" + a.HTTPAddr}
	if a.Config.ACL {
		env = append(env, "CONSUL_HTTP_TOKEN="+a.cluster.ConsulToken)
	}
	return env
}

// Roots reads the CA's roots from the leader.
func (c *Cluster) Roots(t TB) *consul.CARootList {
	t.Helper()
	roots, _, err := c.Consul.Connect().CARoots(&consul.QueryOptions{RequireConsistent: true})
	testkit.Must(t, err)
	return roots
}

// RotateCA gives Consul's CA a new root, cross-signed by the old one.
func (c *Cluster) RotateCA(t TB) {
	t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	testkit.Must(t, err)
	der, err := x509.MarshalECPrivateKey(key)
	testkit.Must(t, err)
	before := c.Roots(t).ActiveRootID
	c.ConfigureCA(t, map[string]any{
		"PrivateKey": string(pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der})),
		"RootCert":   "",
	})
	if c.Roots(t).ActiveRootID == before {
		t.Fatalf("the active root is still %s after a rotation", before)
	}
}

// ConfigureCA changes some of the CA's settings, such as LeafCertTTL.
func (c *Cluster) ConfigureCA(t TB, settings map[string]any) {
	t.Helper()
	config, _, err := c.Consul.Connect().CAGetConfig(nil)
	testkit.Must(t, err)
	maps.Copy(config.Config, settings)
	_, err = c.Consul.Connect().CASetConfig(config, nil)
	testkit.Must(t, err)
}

// ServiceToken creates a Consul token with these service identities.
func (c *Cluster) ServiceToken(t TB, services ...string) *consul.ACLToken {
	t.Helper()
	token := &consul.ACLToken{}
	for _, service := range services {
		token.ServiceIdentities = append(token.ServiceIdentities, &consul.ACLServiceIdentity{ServiceName: service})
	}
	token, _, err := c.Consul.ACL().TokenCreate(token, nil)
	testkit.Must(t, err)
	return token
}

// PolicyToken creates a Consul token with these ACL rules.
func (c *Cluster) PolicyToken(t TB, rules string) *consul.ACLToken {
	t.Helper()
	policy, _, err := c.Consul.ACL().PolicyCreate(&consul.ACLPolicy{Name: "p" + newUUID(), Rules: rules}, nil)
	testkit.Must(t, err)
	token, _, err := c.Consul.ACL().TokenCreate(&consul.ACLToken{Policies: []*consul.ACLLink{{ID: policy.ID}}}, nil)
	testkit.Must(t, err)
	return token
}

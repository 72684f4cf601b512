package cluster

import (
	"cmp"
	"fmt"
	"os"
	"os/user"
	"path/filepath"
	"slices"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// NomadConfig describes one Nomad agent, in region global and datacenter dc1.
type NomadConfig struct {
	Server bool
	Expect int // servers that bootstrap together; default 1
	ACL    bool
	Host   Host
	Binary string   // default NomadBinary; read once
	HCL    string   // read after ours, so it overrides
	Env    []string // for the agent, and so for the plugin
	Umask  string   // such as "027"; default ours; read once

	Users      UserRange // a client's dynamic users; default Nomad's
	ReuseUsers bool      // after a restart too, let Nomad choose among all of them

	Consul *ConsulAgent // default Cluster.ConsulAgent
	NoJoin bool         // give a client no list of servers, so that it asks Consul

	// Plugin is the body of the plugin's config block. Unless it names them, we
	// add state_dir, unveil_paths (BinDir) and, when not root, allow_users. The
	// addresses of Consul and Nomad come in the usual variables.
	Plugin       string
	PluginBinary string   // default Cluster.PluginBinary
	NoPlugin     bool     // run without the leaf driver
	Drivers      []string // to load beside leaf and raw_exec, such as exec or docker

	// Unhealthy keeps WaitReady from waiting for a healthy leaf driver.
	Unhealthy bool
}

func (a *NomadAgent) writeConfig(t TB) {
	t.Helper()
	hcl := a.commonHCL()
	if a.Config.Server {
		hcl += a.serverHCL()
	} else {
		hcl += a.clientHCL()
	}
	if !slices.Contains(a.Config.Drivers, "docker") {
		// Even a driver that is not allowed dials its engine once, at start-up.
		hcl += `plugin "docker" {
  config { endpoint = "unix://@DIR@/no-docker.sock" }
}
`
	}
	if a.hasPlugin() {
		hcl += a.pluginHCL(t)
	}
	a.cluster.WriteFile(t, a.Name+"/config/1-base.hcl", a.expand(hcl))
	a.cluster.WriteFile(t, a.Name+"/config/2-extra.hcl", a.expand(a.Config.HCL)+"\n")
}

func (a *NomadAgent) expand(hcl string) string {
	return strings.ReplaceAll(a.cluster.expand(hcl), "@RUN@", a.RunDir())
}

func (a *NomadAgent) hasPlugin() bool { return !a.Config.Server && !a.Config.NoPlugin }

func (a *NomadAgent) commonHCL() string {
	bind := loopback
	if a.Host.NetNS != "" {
		bind = "0.0.0.0"
	}
	token := ""
	if a.Config.Consul != nil && a.Config.Consul.Config.ACL {
		token = a.cluster.ConsulToken
	}
	return fmt.Sprintf(`name = %q
data_dir = %q
plugin_dir = %q
bind_addr = %q
disable_update_check = true
ports {
  http = %d
  rpc = %d
  serf = %d
}
advertise {
  http = %q
  rpc = %q
  serf = %q
}
acl { enabled = %t }
limits { http_max_conns_per_client = 0 }
consul {
  address = %q
  token = %q
  server_auto_join = false
  client_auto_join = %t
}
`, a.Name, a.DataDir, a.PluginDir, bind, a.httpPort, a.rpcPort, a.serfPort,
		hostPort(a.Host.ip(), a.httpPort), a.RPCAddr, a.SerfAddr,
		a.Config.ACL, a.consulAddr, token, a.Config.NoJoin)
}

func (a *NomadAgent) serverHCL() string {
	var join []string
	for _, server := range a.cluster.Servers {
		if server != a && !a.Config.NoJoin {
			join = append(join, server.SerfAddr)
		}
	}
	// The long grace keeps a busy machine from losing its allocations.
	return fmt.Sprintf(`server {
  enabled = true
  bootstrap_expect = %d
  heartbeat_grace = "5m"
  server_join {
    retry_join = %s
    retry_interval = "1s"
  }
}
`, cmp.Or(a.Config.Expect, 1), quoteList(join))
}

func (a *NomadAgent) clientHCL() string {
	var servers []string
	for _, server := range a.cluster.Servers {
		if !a.Config.NoJoin {
			servers = append(servers, server.RPCAddr)
		}
	}
	// The node claims more than the machine has, so that every test job fits,
	// and never collects an allocation that a test may still want to read.
	return fmt.Sprintf(`client {
  enabled = true
  servers = %s
  network_interface = "lo"
  cpu_total_compute = 100000
  memory_total_mb = 262144
  gc_max_allocs = 10000
  gc_disk_usage_threshold = 100
  gc_inode_usage_threshold = 100
  options = {
    "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean"
    "driver.allowlist" = %q
  }
  %s
}
plugin "raw_exec" {
  config { enabled = true }
}
`, quoteList(servers), strings.Join(append([]string{"leaf", "raw_exec"}, a.Config.Drivers...), ","), a.usersHCL())
}

func (a *NomadAgent) pluginHCL(t TB) string {
	t.Helper()
	binary := a.Config.PluginBinary
	if binary == "" {
		binary = a.cluster.PluginBinary(t)
	}
	testkit.Must(t, copyProgram(binary, filepath.Join(a.PluginDir, pluginName)))

	body := a.Config.Plugin + "\n"
	setDefault := func(key, value string) {
		if !strings.Contains(body, key) {
			body += key + " = " + value + "\n"
		}
	}
	setDefault("state_dir", fmt.Sprintf("%q", a.StateDir))
	if !strings.Contains(body, `"none"`) { // with no sandbox, the plugin refuses the key
		setDefault("unveil_paths", `["rx:@BIN@"]`)
	}
	if os.Geteuid() != 0 {
		self, err := user.Current()
		testkit.Must(t, err)
		setDefault("allow_users", quoteList([]string{self.Username}))
	}
	return fmt.Sprintf("plugin %q {\nconfig {\n%s}\n}\n", pluginName, body)
}

package cluster

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// NomadAgent is a running Nomad server or client.
type NomadAgent struct {
	*Process
	Config  NomadConfig // Start applies changes
	Version Version

	ConfigDir, DataDir, PluginDir string
	StateDir                      string // the plugin's

	HTTPAddr string // on its host's loopback
	RPCAddr  string
	SerfAddr string
	API      *nomad.Client // with the management token

	httpPort, rpcPort, serfPort int
	consulAddr                  string
}

// AddNomad launches an agent that joins the servers added before it. It does
// not wait: call WaitReady, and on a server before adding its clients.
func (c *Cluster) AddNomad(t TB, cfg NomadConfig) *NomadAgent {
	t.Helper()
	c.clientsMu.Lock()
	defer c.clientsMu.Unlock()
	name := fmt.Sprintf("client%d", len(c.Clients))
	if cfg.Server {
		name = fmt.Sprintf("server%d", len(c.Servers))
	}
	if cfg.Binary == "" {
		cfg.Binary = NomadBinary(t)
	}
	cfg.Consul = cmp.Or(cfg.Consul, c.ConsulAgent)
	dir := filepath.Join(c.Dir, name)
	a := &NomadAgent{
		Config: cfg, Version: VersionOf(t, cfg.Binary),
		ConfigDir: dir + "/config", DataDir: dir + "/data", PluginDir: dir + "/plugins", StateDir: dir + "/leaf",
		httpPort: FreePort(t), rpcPort: FreePort(t), serfPort: FreePort(t),
	}
	a.HTTPAddr = hostPort(loopback, a.httpPort)
	a.RPCAddr, a.SerfAddr = hostPort(cfg.Host.ip(), a.rpcPort), hostPort(cfg.Host.ip(), a.serfPort)
	a.consulAddr = hostPort(loopback, FreePort(t)) // without Consul: anything but the default, which may be a real one
	if cfg.Consul != nil {
		a.consulAddr = cfg.Consul.HTTPAddr
	}
	args := []string{cfg.Binary, "agent", "-config", a.ConfigDir}
	if cfg.Umask != "" {
		args = append([]string{"sh", "-c", `umask "$0" && exec "$@"`, cfg.Umask}, args...)
	}
	a.Process = c.newProcess(name, cfg.Host, nil, args...)
	// Made here because Nomad's own data_dir is closed to tasks' users, which
	// matters before 1.8.
	for _, d := range []string{dir, a.DataDir, a.PluginDir, dir + "/tmp", a.RunDir()} {
		makeDir(t, d)
	}
	apiConfig := &nomad.Config{Address: "http://" + a.HTTPAddr, HttpClient: cfg.Host.httpClient()}
	if cfg.ACL {
		apiConfig.SecretID = c.NomadToken
	}
	var err error
	a.API, err = nomad.NewClient(apiConfig)
	testkit.Must(t, err)
	a.Launch(t)

	if cfg.Server {
		c.Servers = append(c.Servers, a)
		c.Server, c.Nomad = c.Servers[0], c.Servers[0].API
	} else {
		c.Clients = append(c.Clients, a)
		if c.Client == nil {
			c.Client = a
		}
	}
	return a
}

// Launch starts a stopped agent with its Config, and does not wait.
func (a *NomadAgent) Launch(t TB) {
	t.Helper()
	a.writeConfig(t)
	a.Env = []string{
		"CONSUL_HTTP_ADDR=" + a.consulAddr,
		"NOMAD_ADDR=http://" + a.HTTPAddr,
		"TMPDIR=" + filepath.Join(a.cluster.Dir, a.Name, "tmp"), // for the sockets of killed plugins
	}
	for _, entry := range a.Config.Env {
		a.Env = append(a.Env, a.cluster.expand(entry))
	}
	a.Process.Launch(t)
}

// WaitReady waits until a server can take jobs, or a client can run them.
func (a *NomadAgent) WaitReady(t TB) {
	t.Helper()
	if a.Config.Server {
		a.await(t, "to be ready", a.serverReady)
	} else {
		a.await(t, "to be ready", a.clientReady)
	}
}

func (a *NomadAgent) serverReady() error {
	if leader, err := a.API.Status().Leader(); err != nil || leader == "" {
		return cmp.Or(err, errors.New("no leader"))
	}
	if a.Config.ACL {
		if _, _, err := a.API.ACLTokens().Self(nil); err != nil {
			if _, _, err := a.API.ACLTokens().BootstrapOpts(a.cluster.NomadToken, nil); err != nil {
				return err
			}
		}
	}
	if a.Version.AtLeast(1, 4) {
		if keys, _, err := a.API.Keyring().List(nil); err != nil || len(keys) == 0 {
			return cmp.Or(err, errors.New("the keyring is empty"))
		}
	}
	return nil
}

func (a *NomadAgent) clientReady() error {
	node, err := a.node()
	if err != nil {
		return err
	}
	if node.Status != nomad.NodeStatusReady {
		return fmt.Errorf("the node is %s", node.Status)
	}
	if !a.hasPlugin() || a.Config.Unhealthy {
		return nil
	}
	if driver := node.Drivers["leaf"]; driver == nil || !driver.Healthy {
		return fmt.Errorf("the leaf driver is not healthy: %+v", driver)
	}
	return nil
}

// Node returns what the servers know of this client.
func (a *NomadAgent) Node(t TB) *nomad.Node {
	t.Helper()
	node, err := a.node()
	testkit.Must(t, err)
	return node
}

func (a *NomadAgent) node() (*nomad.Node, error) {
	id, err := os.ReadFile(filepath.Join(a.DataDir, "client", "client-id"))
	if err != nil {
		return nil, err
	}
	node, _, err := a.API.Nodes().Info(string(id), nil)
	return node, err
}

// Start starts a stopped agent, and waits until it is ready.
func (a *NomadAgent) Start(t TB) {
	t.Helper()
	a.Launch(t)
	a.WaitReady(t)
}

// Restart is Stop, then Start. Tasks keep running.
func (a *NomadAgent) Restart(t TB) {
	t.Helper()
	a.Stop(t)
	a.Start(t)
}

// PluginPID waits for this client to have a plugin process, and returns its ID.
func (a *NomadAgent) PluginPID(t TB) (pid int) {
	t.Helper()
	a.await(t, "to run the plugin", func() error {
		// From the keeper down: a plugin outlives a killed client, whose
		// successor attaches to it.
		all, err := descendants(a.cluster.keeper.cmd.Process.Pid)
		for _, proc := range all {
			cmdline, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", proc.PID)) // it may have ended
			adopted := proc.PPID == a.cluster.keeper.cmd.Process.Pid
			if string(cmdline) == filepath.Join(a.PluginDir, pluginName)+"\x00" && (adopted || proc.PPID == a.PID()) {
				pid = proc.PID
			}
		}
		if pid == 0 {
			return cmp.Or(err, errors.New("no such process"))
		}
		return nil
	})
	return pid
}

// KillPlugin ends the plugin with SIGKILL. Nomad starts another by itself.
func (a *NomadAgent) KillPlugin(t TB) {
	t.Helper()
	pid := a.PluginPID(t)
	testkit.Must(t, syscall.Kill(pid, syscall.SIGKILL))
	Eventually(t, "the plugin to die", func() error {
		if syscall.Kill(pid, 0) == nil {
			return errors.New("it is still there")
		}
		return nil
	})
}

func (a *NomadAgent) env() []string {
	env := []string{"NOMAD_ADDR=http://" + a.HTTPAddr}
	if a.Config.ACL {
		env = append(env, "NOMAD_TOKEN="+a.cluster.NomadToken)
	}
	return env
}

// NomadCommand prepares a nomad command against the first server.
func (c *Cluster) NomadCommand(t TB, args ...string) *exec.Cmd {
	return c.Server.Command(t, append([]string{c.Server.Config.Binary}, args...)...)
}

// NomadCLI runs a nomad command that must succeed, and returns its standard output.
func (c *Cluster) NomadCLI(t TB, args ...string) string {
	t.Helper()
	cmd := c.NomadCommand(t, args...)
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("nomad %s: %v\n%s%s", strings.Join(args, " "), err, out, stderr.String())
	}
	return string(out)
}

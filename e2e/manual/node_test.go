package manual

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// node is a Nomad client that jobs are sent to.
type node struct {
	c      *cluster.Cluster
	client *cluster.NomadAgent
}

var serial atomic.Int32

func uniqueName(prefix string) string { return fmt.Sprint(prefix, serial.Add(1)) }

// launchNode adds a client that stops with the test, and does not wait for it.
func launchNode(t *testing.T, c *cluster.Cluster, config cluster.NomadConfig) node {
	t.Helper()
	config.ACL = c.Server.Config.ACL
	n := node{c, c.AddNomad(t, config)}
	t.Cleanup(func() {
		if n.client.Running() {
			n.client.Stop(t)
		}
	})
	return n
}

func addNode(t *testing.T, c *cluster.Cluster, config cluster.NomadConfig) node {
	t.Helper()
	n := launchNode(t, c, config)
	n.client.WaitReady(t)
	return n
}

// settings returns the body of the config block in a page's plugin block.
func settings(t *testing.T, pluginBlock string) string {
	t.Helper()
	body, opens := strings.CutPrefix(pluginBlock, "plugin \"nomad-driver-leaf\" {\n  config {\n")
	body, closes := strings.CutSuffix(body, "  }\n}\n")
	if !opens || !closes {
		t.Fatalf("not a plugin block with settings:\n%s", pluginBlock)
	}
	return body
}

// asInstalled is a client with this plugin block and nothing added to it, whose
// plugin_dir holds a link to the binary. Call waitHealthy on it.
func asInstalled(t *testing.T, c *cluster.Cluster, pluginBlock string) cluster.NomadConfig {
	t.Helper()
	binary, err := filepath.Abs(c.PluginBinary(t))
	testkit.Must(t, err)
	dir := filepath.Join(c.Dir, uniqueName("plugins"))
	testkit.Must(t, os.Mkdir(dir, 0o755))
	testkit.Must(t, os.Symlink(binary, dir+"/nomad-driver-leaf"))
	return cluster.NomadConfig{NoPlugin: true, HCL: fmt.Sprintf("plugin_dir = %q\n%s", dir, pluginBlock)}
}

func writeProgram(t *testing.T, c *cluster.Cluster, name, script string) string {
	t.Helper()
	path := c.WriteFile(t, "bin/"+uniqueName(name), "#!/bin/sh\n"+script+"\n")
	testkit.Must(t, os.Chmod(path, 0o755))
	return path
}

// nomadAfter returns a nomad that runs a script first when it is an agent. There
// $config is the agent's configuration directory, and "$@" its command line.
func nomadAfter(t *testing.T, c *cluster.Cluster, binary, script string) string {
	t.Helper()
	return writeProgram(t, c, "nomad", fmt.Sprintf("set -e\nconfig=$3\nmode=$1\nset -- '%s' \"$@\"\n"+
		"[ \"$mode\" = agent ] || exec \"$@\"\n%s", binary, script))
}

// nomadWithOwnRun returns a nomad whose agent has a mount namespace with an empty
// /run, in which setup runs first. The machine's own files stay as they are.
func nomadWithOwnRun(t *testing.T, c *cluster.Cluster, setup string) string {
	t.Helper()
	testkit.NeedRoot(t, "to make a mount namespace")
	inside := writeProgram(t, c, "inside", "set -e\nmount -t tmpfs -o mode=755 tmpfs /run\n"+setup+"\nexec \"$@\"")
	return nomadAfter(t, c, cluster.NomadBinary(t), `exec unshare --mount --propagation private `+inside+` "$@"`)
}

// waitHealth waits until the servers show the driver so, with that phrase as the reason.
func (n node) waitHealth(t *testing.T, healthy bool, phrase string) {
	t.Helper()
	cluster.Eventually(t, fmt.Sprintf("the driver on %s to show %q", n.client.Name, phrase), func() error {
		nodes, _, err := n.c.Nomad.Nodes().List(&nomad.QueryOptions{Filter: fmt.Sprintf("Name == %q", n.client.Name)})
		if err != nil || len(nodes) == 0 || nodes[0].Drivers["leaf"] == nil {
			return cmp.Or(err, fmt.Errorf("it is not there; the agent logged:\n%s", n.client.Log()))
		}
		driver := nodes[0].Drivers["leaf"]
		if driver.Healthy != healthy || nodes[0].Status != nomad.NodeStatusReady {
			return fmt.Errorf("the node is %s, and the driver %+v", nodes[0].Status, driver)
		}
		return missing(driver.HealthDescription, phrase)
	})
}

func (n node) waitHealthy(t *testing.T) {
	t.Helper()
	n.waitHealth(t, true, "Healthy")
}

func (n node) submit(t *testing.T, spec *nomad.Job) *cluster.Job {
	t.Helper()
	spec.Constrain(nomad.NewConstraint("${node.unique.name}", "=", n.client.Name))
	return n.c.Submit(t, spec)
}

func (n node) run(t *testing.T, hcl string) *cluster.Job {
	t.Helper()
	return n.submit(t, n.c.Parse(t, hcl))
}

// command is one of the operator's commands on this node.
func (n node) command(t *testing.T, name string, args ...string) *exec.Cmd {
	t.Helper()
	return n.client.Command(t, append([]string{n.c.PluginBinary(t), name, "-state-dir", n.client.StateDir}, args...)...)
}

// renew returns once the task has a new certificate.
func (n node) renew(t *testing.T, task *cluster.Task) {
	t.Helper()
	old := task.Certificate(t)
	cluster.Eventually(t, "a renewal", func() error {
		out, err := n.command(t, "renew", task.AllocID, task.Name).CombinedOutput()
		if err != nil {
			return fmt.Errorf("%w: %s", err, out)
		}
		return nil
	})
	task.WaitNewCertificate(t, old)
}

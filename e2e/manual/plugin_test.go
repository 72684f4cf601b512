package manual

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestNodeAttributesAreThoseOfThePluginReference(t *testing.T) {
	c := share(t)
	var documented []string
	for _, row := range regexp.MustCompile("(?m)^\\| `(driver\\.leaf[\\w.]*)` \\|").FindAllStringSubmatch(readPage(t, "docs/plugin.md"), -1) {
		documented = append(documented, row[1])
	}
	slices.Sort(documented)
	attributes := c.Client.Node(t).Attributes
	maps.DeleteFunc(attributes, func(name, _ string) bool { return !strings.HasPrefix(name, "driver.leaf") })
	equal(t, "the attributes", fmt.Sprint(slices.Sorted(maps.Keys(attributes))), fmt.Sprint(documented))
	for name, want := range map[string]string{
		"ready": "true", "issuer": "agent", "commands": "true", "sandbox": "landlock", "trust_domain": c.Roots(t).TrustDomain,
	} {
		equal(t, name, attributes["driver.leaf."+name], want)
	}

	// Of two nodes, the constraint in the job reference picks the one that can serve the job.
	spec := c.Parse(t, job{config: `key_type = "ec384"`}.hcl())
	spec.TaskGroups[0].Count = new(4)
	spec.Constrain(nomad.NewConstraint("${node.unique.name}", "regexp", "^client[01]$"))
	spec.Constrain(nomad.NewConstraint("${attr.driver.leaf.issuer}", "=", "servers"))
	for _, task := range c.Submit(t, spec).Tasks(t, "task", 4) {
		wantCertificate(t, task, "web")
	}
}

func TestAgentIssuerSharesAKeyAndGivesNoNames(t *testing.T) {
	n := defaultNode(share(t))
	first, second := job{service: "twin"}.start(t, n).Certificate(t).Leaf, job{service: "twin"}.start(t, n).Certificate(t).Leaf
	equal(t, "whether two tasks share their certificate", first.Equal(second), true)
	equal(t, "the number of other names", len(first.DNSNames)+len(first.IPAddresses), 0)
}

func TestAllowLowPortsKeepsThatOneCapability(t *testing.T) {
	testkit.NeedRoot(t, "to have capabilities")
	c := share(t)
	capabilities := job{script: `sed -n 's/^CapEff:.0*\(.\)/\1/p' /proc/self/status`}
	without, with := capabilities.run(t, defaultNode(c)), capabilities.run(t, serversNode(c))
	wantOutput(t, without, "0\n")
	wantOutput(t, with, "400\n") // CAP_NET_BIND_SERVICE is bit 10
}

func TestNodeThatOnlySuppliesFiles(t *testing.T) {
	c := share(t)
	port := cluster.FreePort(t)
	n := addNode(t, c, cluster.NomadConfig{Plugin: fmt.Sprintf("allow_commands = false\nallow_users = []\nmetrics_address = %d", port)})
	equal(t, "driver.leaf.commands", n.client.Node(t).Attributes["driver.leaf.commands"], "false")
	equal(t, "driver.leaf.proxy", n.client.Node(t).Attributes["driver.leaf.proxy"], "false")
	cases := map[string]outcome{
		"files":     {job{}, ""},
		"a proxy":   {job{config: "proxy {}"}, "allow_proxy"},
		"a command": {job{script: "true"}, "allow_commands"},
	}
	if os.Geteuid() == 0 {
		cases["any user"] = outcome{asUser("nobody", ""), "is not allowed on this node"}
	}
	wantOutcomes(t, n, cases)

	// A bare port is served on 127.0.0.1 alone.
	response, err := http.Get(fmt.Sprintf("http://127.0.0.1:%d/metrics", port))
	testkit.Must(t, err)
	testkit.Must(t, response.Body.Close())
	equal(t, "the status of /metrics", response.StatusCode, http.StatusOK)
	other, err := net.Listen("tcp", fmt.Sprintf("127.0.0.2:%d", port))
	if err != nil {
		t.Fatalf("the plugin holds the port on other addresses too: %v", err)
	}
	testkit.Must(t, other.Close())
}

func TestSandboxNoneOpensTheHostsFiles(t *testing.T) {
	c := share(t)
	n := addNode(t, c, cluster.NomadConfig{Plugin: `sandbox = "none"`})
	equal(t, "driver.leaf.sandbox", n.client.Node(t).Attributes["driver.leaf.sandbox"], "none")
	read := job{script: "cat " + c.WriteFile(t, "outside/file", "open\n") + " || echo closed"}
	open, closed := read.run(t, n), read.run(t, defaultNode(c))
	wantOutput(t, open, "open\n")
	wantOutput(t, closed, "closed\n")

	if os.Geteuid() == 0 {
		neighbour := asUser("nobody", `echo "$LEAF_KEY_FILE" >local/path; `+idle).start(t, n)
		wantOutput(t, asUser("nobody", "head -n 1 "+neighbour.ReadFile(t, "local/path")).run(t, n), "-----BEGIN PRIVATE KEY-----\n")
	}
}

func TestStateDirMustBePrivate(t *testing.T) {
	c := share(t)
	dir := filepath.Join(c.Dir, "private")
	testkit.Must(t, os.Mkdir(dir+".real", 0o700))
	testkit.Must(t, os.Symlink(dir+".real", dir))
	n := launchNode(t, c, cluster.NomadConfig{Plugin: fmt.Sprintf("state_dir = %q", dir), Unhealthy: true})
	n.waitHealth(t, false, "is a symbolic link")

	n.client.Stop(t)
	testkit.Must(t, os.Remove(dir))
	testkit.Must(t, os.Rename(dir+".real", dir))
	testkit.Must(t, os.Chmod(dir, 0o755))
	n.client.Launch(t)
	n.waitHealth(t, false, "has mode 0755")
}

func TestInstalledBinaryCannotBeWrittenInto(t *testing.T) {
	client := defaultNode(share(t)).client
	file, err := os.OpenFile(filepath.Join(client.PluginDir, "nomad-driver-leaf"), os.O_WRONLY, 0)
	if err == nil {
		testkit.Must(t, file.Close())
	}
	equal(t, "whether the file is busy", errors.Is(err, syscall.ETXTBSY), true)
}

func TestCoreOnlyOlderNomadLoadsThePluginWithoutItsBlock(t *testing.T) {
	c := share(t)
	config := asInstalled(t, c, "")
	config.Binary = nomadWithOwnRun(t, c, "") // for the default state_dir
	n := addNode(t, c, config)
	_, loaded := n.client.Node(t).Drivers["leaf"]
	equal(t, "whether the driver is loaded", loaded, !n.client.Version.AtLeast(1, 10))
	if loaded {
		return
	}
	testkit.Must(t, missing(n.client.Log(), "plugin not referenced in the agent configuration file"))
	unplaced := n.run(t, job{}.hcl())
	cluster.Eventually(t, "the job to find no node", func() error {
		out, _ := c.NomadCommand(t, "job", "status", unplaced.ID).CombinedOutput() // a failure shows as a missing phrase
		return missing(string(out), "missing drivers")
	})
}

func TestInstallPagesBlockNeedsNothingAdded(t *testing.T) {
	c := share(t)
	config := asInstalled(t, c, codeBlock(t, "docs/install.md", `plugin "`))
	config.Binary = nomadWithOwnRun(t, c, "")
	n := launchNode(t, c, config)
	n.waitHealthy(t)
	task := job{script: `head -n 1 "$LEAF_KEY_FILE"; ` + idle}.start(t, n)
	wantOutput(t, task, "-----BEGIN PRIVATE KEY-----\n")

	// The commands find the default state_dir by themselves.
	out, err := n.client.Command(t, "nsenter", "--mount", "--target", fmt.Sprint(n.client.PID()), c.Install(t, c.PluginBinary(t)), "status").CombinedOutput()
	testkit.Must(t, errors.Join(missing(string(out), task.AllocID[:8]), err))
	info, err := os.Stat(fmt.Sprintf("/proc/%d/root/run/nomad-driver-leaf", n.client.PID()))
	testkit.Must(t, err)
	equal(t, "the mode of the default state_dir", info.Mode().String(), "drwx------")
}

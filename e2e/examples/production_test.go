package examples_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/hosts"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// These files are all that the test adds to the page's. They keep the agents from asking anything outside.
var hostFiles = map[string]string{
	"consul.d/test.hcl": "disable_update_check = true\n",
	"nomad.d/test.hcl": `disable_update_check = true
client {
  options = {
    "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean"
    "driver.allowlist"     = "leaf"
  }
}
`,
	"resolv.conf": "nameserver 127.0.0.1\n",
}

var places = map[string][]string{
	"server1":     {"server1"},
	"client1":     {"client1"},
	"each server": {"server1", "server2", "server3"},
	"each client": {"client1"},
	"every host":  {"server1", "server2", "server3", "client1"},
}

func TestProductionPageRunsAsPrinted(t *testing.T) {
	testkit.NeedRoot(t, "each host is a set of namespaces")
	page, err := os.ReadFile("../../docs/production.md")
	testkit.Must(t, err)
	c := cluster.New(t)
	shells := startHosts(t, c)

	var output string
	for _, block := range regexp.MustCompile("(?s)\n```(\\w*)\n(.*?)\n```").FindAllStringSubmatch(string(page), -1) {
		first, _, _ := strings.Cut(block[2], "\n")
		switch where := places[strings.TrimPrefix(first, "# On ")]; {
		case block[1] == "text":
			if !regexp.MustCompile(strings.ReplaceAll(regexp.QuoteMeta(block[2]), "…", ".*")).MatchString(output) {
				t.Errorf("the page shows\n%s\nbut the output is\n%s", block[2], output)
			}
		case len(where) == 0:
			t.Fatalf("a block does not say where it runs: %s", first)
		default:
			for _, host := range where {
				output = paste(t, c, shells[host], block[2])
			}
		}
	}

	rules := paste(t, c, shells["server1"], "curl -fsS 127.0.0.1:9090/api/v1/rules")
	if !strings.Contains(rules, "LeafCertificateExpiring") {
		t.Errorf("Prometheus has not loaded the alerts: %s", rules)
	}
	for command, refusal := range map[string]string{
		"NOMAD_TOKEN= nomad job status api":                     "Permission denied",
		"CONSUL_HTTP_TOKEN= consul intention create -allow a b": "Permission denied",
		"curl -sS http://127.0.0.1:4646/v1/status/leader":       "HTTP request to an HTTPS server",
	} {
		if out := paste(t, c, shells["server1"], command+" || true"); !strings.Contains(out, refusal) {
			t.Errorf("%s: want %q in:\n%s", command, refusal, out)
		}
	}
	if report := paste(t, c, shells["client1"], "nomad-driver-leaf doctor; nomad-driver-leaf probe -as $web api"); !strings.Contains(report, ": ok") {
		t.Error(report)
	} else {
		t.Log(report)
	}
}

// startHosts gives each host what the page asks for at its top, and returns their shells.
func startHosts(t *testing.T, c *cluster.Cluster) map[string]*cluster.Process {
	for _, program := range []string{cluster.ConsulBinary(t), cluster.NomadBinary(t), c.PluginBinary(t), "testdata/systemctl", "testdata/scp"} {
		c.Install(t, program)
	}
	alerts, err := os.ReadFile("../../example/alerts.yml")
	testkit.Must(t, err)
	c.WriteFile(t, "etc/prometheus/alerts.yml", string(alerts))
	for path, content := range hostFiles {
		c.WriteFile(t, "etc/"+path, content)
	}
	network, names, addresses := hosts.New(t), "127.0.0.1 localhost\n", map[string]cluster.Host{}
	for _, name := range places["every host"] {
		addresses[name] = network.AddClient(t).Host
		names += addresses[name].IP + " " + name + "\n"
	}
	c.WriteFile(t, "etc/hosts", names)

	script, shells := c.Install(t, "testdata/host.sh"), map[string]*cluster.Process{}
	for name, host := range addresses {
		dir := filepath.Join(c.Dir, name)
		testkit.Must(t, errors.Join(os.MkdirAll(dir+"/home", 0o755), os.Mkdir(dir+"/etc", 0o755), syscall.Mkfifo(dir+"/pipe", 0o600)))
		shells[name] = c.Spawn(t, name, host, "unshare", "--mount", "--uts", script, c.Dir, name)
	}
	return shells
}

// paste runs commands in a host's shell, which exits at the first that fails, and returns their output.
func paste(t *testing.T, c *cluster.Cluster, shell *cluster.Process, commands string) string {
	t.Helper()
	path := c.WriteFile(t, fmt.Sprint(shell.Name, "/block", time.Now().UnixNano()), commands+"\n")
	pipe, err := os.OpenFile(filepath.Join(c.Dir, shell.Name, "pipe"), os.O_RDWR, 0)
	testkit.Must(t, err)
	defer pipe.Close()
	_, err = fmt.Fprintln(pipe, path)
	testkit.Must(t, err)

	var out []byte
	cluster.Within(t, 2*time.Minute, shell.Name+" to run\n"+commands+"\n", func() error {
		_, err := os.Stat(path + ".done")
		if out, _ = os.ReadFile(path + ".out"); err == nil { // it is missing until the shell has begun
			return nil
		}
		if err = fmt.Errorf("its output ends with:\n%s", out[max(0, len(out)-4096):]); !shell.Running() {
			return cluster.GiveUp(err)
		}
		return err
	})
	return string(out)
}

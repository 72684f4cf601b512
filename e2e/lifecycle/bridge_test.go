package lifecycle_test

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// newHost returns a network namespace, so that Nomad's bridge and firewall
// rules never touch this machine's.
func newHost(t *testing.T) cluster.Host {
	holder := exec.CommandContext(t.Context(), "sleep", "3600")
	holder.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}
	testkit.Must(t, holder.Start())
	t.Cleanup(func() { _ = holder.Wait() })
	host := cluster.Host{NetNS: fmt.Sprintf("/proc/%d/ns/net", holder.Process.Pid), IP: "127.0.0.1"}
	if output, err := exec.CommandContext(t.Context(), "nsenter", "--net="+host.NetNS, "ip", "link", "set", "lo", "up").CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	return host
}

// This has a cluster of its own, and so comes before any test that starts the shared one.
func TestNetworksAndConsulOverTLS(t *testing.T) {
	testkit.NeedRoot(t, "to make network namespaces")
	host := newHost(t)
	c := cluster.New(t)
	files := consultest.NewCA(t).TLSFiles("localhost")
	tls := fmt.Sprintf("ca_file = %q\ncert_file = %q\nkey_file = %q\n", files.CAFile, files.CertFile, files.KeyFile)
	consul := c.AddConsul(t, cluster.ConsulConfig{Server: true, Host: host, HCL: tls + "verify_incoming_https = true\nports { https = 8501 }"})
	c.AddNomad(t, cluster.NomadConfig{Server: true, Host: host}).WaitReady(t)
	consul.WaitReady(t)
	client := c.AddNomad(t, cluster.NomadConfig{
		Host: host, Plugin: "allow_low_ports = true",
		// Nomad gives a task no CONSUL_HTTP_ADDR where it has passed on the agent's.
		HCL: `client {
			cni_path = "/usr/lib/cni:/opt/cni/bin"
			options = {
				"env.denylist" = "CONSUL_HTTP_ADDR"
				"fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean"
			}
		}
		consul {
			address = "localhost:8501"
			ssl = true
			` + tls + "}",
	})
	client.WaitReady(t)
	t.Run("DNS and low ports", func(t *testing.T) { useBridge(t, c, host) })
	t.Run("Connect-native service", func(t *testing.T) { useConsulsVariables(t, c) })
}

// Nomad reaches Consul over mutual TLS, and shares its files with such a task.
func useConsulsVariables(t *testing.T, c *cluster.Cluster) {
	const curl = `curl -sS --noproxy '*' --cacert "$CONSUL_CACERT" --cert "$CONSUL_CLIENT_CERT" --key "$CONSUL_CLIENT_KEY" `
	var runs []run
	for mode, target := range map[string]string{
		"host":   `"https://$CONSUL_HTTP_ADDR/v1/catalog/datacenters"`,
		"bridge": `--unix-socket "$(echo "$CONSUL_HTTP_ADDR" | cut -c8-)" https://localhost/v1/catalog/datacenters`,
	} {
		j := newJob("leaf", curl+target+" 2>&1; echo; "+serving)
		j.group.Networks = []*nomad.NetworkResource{{Mode: mode}}
		j.group.Services = []*nomad.Service{{Name: "native-" + mode, PortLabel: "8080", TaskName: "web", Connect: &nomad.ConsulConnect{Native: true}}}
		runs = append(runs, j.submit(t, c))
	}
	for _, r := range runs {
		r.WaitLog(t, "ready", 1)
		equal(t, "Consul's answer", strings.Join(strings.Fields(r.Stdout()), ""), `["dc1"]ready`)
	}
}

func useBridge(t *testing.T, c *cluster.Cluster, host cluster.Host) {
	client := c.Client
	j := newJob("leaf", `readlink /proc/self/ns/net; hostname -I; cat /etc/resolv.conf; echo ready
		exec openssl s_server -quiet -www -accept 443 -cert "$LEAF_CERT_FILE" -key "$LEAF_KEY_FILE"`)
	j.group.Networks = []*nomad.NetworkResource{{
		Mode: "bridge", DNS: &nomad.DNSConfig{Servers: []string{"127.0.0.9"}, Searches: []string{"example.test"}, Options: []string{"ndots:2"}},
	}}
	r := j.start(t, c)

	lines := strings.Split(r.Stdout(), "\n")
	namespace, address := lines[0], strings.TrimSpace(lines[1])
	hosts, err := os.Readlink(host.NetNS)
	testkit.Must(t, err)
	equal(t, "whether the task is in the client's namespace", namespace == hosts, false)
	equal(t, "resolv.conf", strings.Join(lines[2:5], "; "), "nameserver 127.0.0.9; search example.test; options ndots:2")
	if !strings.HasPrefix(address, "172.26.") {
		t.Fatalf("the task's address is %q, want one on Nomad's bridge", address)
	}
	cluster.Eventually(t, "the task to listen on a low port across the bridge", func() error {
		conn, err := host.Dial(t.Context(), "tcp", address+":443")
		if err != nil {
			return err
		}
		return conn.Close()
	})
	output, err := client.Command(t, client.Config.Binary, "alloc", "exec", r.AllocID, "readlink", "/proc/self/ns/net").Output()
	testkit.Must(t, err)
	equal(t, "an exec session's namespace", strings.TrimSpace(string(output)), namespace)

	r.job.Stop(t)
	cluster.Until(t, "Nomad to remove the namespace", func() bool { _, err := os.Stat("/var/run/netns/" + r.AllocID); return err != nil })
}

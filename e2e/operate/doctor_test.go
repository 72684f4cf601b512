package operate

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/hosts"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// doctorSays runs doctor for a client until it exits with status and its output
// matches. env is all of the environment, as after sudo.
func doctorSays(t *testing.T, c *cluster.Cluster, client *cluster.NomadAgent, env []string, status int, patterns ...string) (out string) {
	t.Helper()
	cluster.Eventually(t, "doctor to say so", func() error {
		doctor := client.Command(t, c.PluginBinary(t), "doctor", "-config", client.ConfigDir)
		doctor.Env = append([]string{}, env...)
		raw, err := doctor.CombinedOutput()
		if out = string(raw); doctor.ProcessState.ExitCode() != status {
			return fmt.Errorf("want the exit status %d, got %w:\n%s", status, err, out)
		}
		return matches(out, patterns...)
	})
	t.Log(out)
	return out
}

func TestCoreDoctorPassesAWorkingNode(t *testing.T) {
	t.Parallel()
	shared.Get(t)
	steady.await(t, 0, line("doctor"), `^ok    metrics `)
	steady.want(t, 0, line("doctor"),
		`^ok    nomad +Nomad `+steady.Version.String(), `^ok    driver .* running and healthy$`, `^ok    connect ca `,
		`^ok    token +has service:write`, `^ok    consul servers +reached 127\.0\.0\.1:`, `^Nothing failed\.`,
		`^ok    config +read 2 files`, `^ok    plugin block `, `^ok    plugin file `, `^ok    settings `, `^ok    environment `,
		`^ok    state_dir `, `^ok    users `, `^ok    task dirs `)
}

// Each case checks the working node with a plugin block that is not yet in
// force, which is a failure by itself.
func TestDoctorFindsWhatConsulWouldRefuse(t *testing.T) {
	t.Parallel()
	c := shared.Get(t)
	const rule = `allow { namespace = "*", job = "*", services = ["web", "db"] }`
	for name, tc := range map[string]struct {
		config string
		advice []string
	}{
		"lacks a right": {`consul { token_file = "` + c.Dir + `/token" } ` + rule,
			[]string{`^FAIL  token .* lacks service:write on db, which.*\n +Fix: .*service "db" \{ policy = "write" \}`}},
		"accessor for a token": {fmt.Sprintf("consul { token = %q }", c.ServiceToken(t, "db").AccessorID),
			[]string{`^FAIL  token +Consul does not know.*\n +Fix: give the SecretID`}},
		"cannot see the servers": {fmt.Sprintf(`issuer = "servers" consul { token = %q }`, c.PolicyToken(t, `service "db" { policy = "write" }`).SecretID),
			[]string{`^FAIL  consul servers .*ACLs hide.*\n +Fix: grant it node_prefix`}},
		"no token": {`issuer = "servers"`, []string{`^ok    token +the plugin has no token`, `^skip  consul servers `}},
		"wrong RPC port": {fmt.Sprintf(`issuer = "servers" consul { servers = [%q] }`, c.ConsulAgent.HTTPAddr),
			[]string{`^FAIL  consul servers +none is reachable`}},
		"unknown token": {`issuer = "servers" consul { token = "00000000-1111-2222-3333-444444444444" }`,
			[]string{`^FAIL  token +Consul does not know`, `^FAIL  consul servers [^;]*\n +Fix: `}},
		"rejoin": {`consul { token_file = "` + c.Dir + `/token" } nomad { rejoin = true }`, []string{`^ok    nomad servers +reached ` + c.Server.RPCAddr}},
	} {
		t.Run(name, func(t *testing.T) {
			block := c.WriteFile(t, name+".hcl", fmt.Sprintf(
				`plugin "nomad-driver-leaf" { config { state_dir = %q allow_commands = false %s } }`, steady.StateDir, tc.config))
			steady.await(t, 1, line("doctor", "-config", block), append(tc.advice, `^FAIL  settings `)...)
		})
	}
}

func TestDoctorFindsConnectOff(t *testing.T) {
	c := cluster.Start(t, cluster.Config{NoNomad: true, ConsulHCL: "connect { enabled = false }"})
	block := c.WriteFile(t, "client.hcl", fmt.Sprintf(
		`plugin "nomad-driver-leaf" { config { state_dir = %q consul { address = %q } nomad { address = "127.0.0.1:%d" } } }`,
		c.Dir+"/state", c.ConsulAgent.HTTPAddr, cluster.FreePort(t)))
	doctor := exec.Command(c.PluginBinary(t), "doctor", "-config", block)
	doctor.Env = []string{}
	out, _ := doctor.CombinedOutput()
	err := matches(string(out), `^ok    consul `, `^FAIL  connect ca .*\n +Fix: set connect \{ enabled = true \}`, `^ok    token +Consul's ACLs are off`)
	if status := doctor.ProcessState.ExitCode(); err != nil || status != 1 {
		t.Errorf("doctor exited %d, want 1: %v", status, err)
	}
}

func TestDoctorSeesWhatIsInForce(t *testing.T) {
	t.Parallel()
	c := shared.Get(t)
	secret := c.ServiceToken(t, "web").SecretID
	const rule = `allow { namespace = "*", job = "*", services = ["web"] }`
	client := c.AddNomad(t, cluster.NomadConfig{Plugin: rule, Env: []string{"CONSUL_HTTP_TOKEN=" + secret}})
	client.WaitReady(t)

	// The shell has none of the client's variables.
	out := doctorSays(t, c, client, nil, 0, `^ok    consul +the agent at http://`+c.ConsulAgent.HTTPAddr, `^ok    settings `,
		`^warn  environment +the Nomad client's environment holds a token in CONSUL_HTTP_TOKEN`, `^skip  token `)
	out += doctorSays(t, c, client, []string{"CONSUL_HTTP_TOKEN=" + secret}, 0, `^ok    token +has service:write`)
	if strings.Contains(out+client.Log(), secret) {
		t.Error("doctor or the log shows the token")
	}
	if n := strings.Count(client.Log(), "environment holds a token in CONSUL_HTTP_TOKEN"); n != 1 {
		t.Errorf("the log warns of the token %d times, want once", n)
	}

	tokenFile := c.WriteFile(t, client.Name+"/token", secret)
	tightened := fmt.Sprintf("%s\nrequire_rule = true\nconsul { token_file = %q }", rule, tokenFile)
	base := client.ConfigDir + "/1-base.hcl"
	text, err := os.ReadFile(base)
	testkit.Must(t, err)
	testkit.Must(t, os.WriteFile(base, []byte(strings.Replace(string(text), rule, tightened, 1)), 0o644))
	client.Signal(t, syscall.SIGHUP)
	cluster.Eventually(t, "the client to reload", func() error { return matches(client.Log(), "Reloading configuration") })
	const notInForce = `^FAIL  settings .* for consul.token_file, require_rule\n +Fix: restart the Nomad client`
	doctorSays(t, c, client, nil, 1, notInForce, `^Failed: settings\.`,
		`^warn  secret files .*/token has mode 0644\n +Fix: chmod 0600 `+tokenFile+`$`)

	// A killed client attaches to the plugin that it left, with the old settings.
	client.Config.Plugin, client.Config.Env = tightened, nil
	client.Kill(t)
	client.Start(t)
	doctorSays(t, c, client, nil, 1, notInForce, `^ok    nomad `)

	testkit.Must(t, os.Chmod(tokenFile, 0o600))
	client.Restart(t)
	doctorSays(t, c, client, nil, 0, `^ok    settings `, `^ok    environment `, `^ok    secret files `, `^ok    token +has service:write`)

	plugin := client.PluginPID(t)
	testkit.Must(t, syscall.Kill(plugin, syscall.SIGSTOP))
	doctorSays(t, c, client, client.Env, 1, `^FAIL  driver +the plugin did not answer`, `^ok    consul `)
	node{NomadAgent: client, c: c}.want(t, 1, line("status"), `^Warning: the plugin did not answer`)
	testkit.Must(t, syscall.Kill(plugin, syscall.SIGCONT))
	client.Stop(t)
}

// The agents have a network namespace to themselves, since the plugin starts out
// with the default addresses.
func TestBlocksThatDoctorPrintsWork(t *testing.T) {
	testkit.NeedRoot(t, "makes a network namespace")
	c := cluster.New(t)
	host := hosts.New(t).AddClient(t).Host
	for _, args := range [][]string{{"ca", "create"}, {"cert", "create", "-server", "-additional-dnsname", "client.global.nomad"}} {
		create := exec.Command(cluster.ConsulBinary(t), append([]string{"tls"}, args...)...)
		create.Dir = c.Dir
		if out, err := create.CombinedOutput(); err != nil {
			t.Fatalf("%v: %s", err, out)
		}
	}
	const (
		ca    = `ca_file = "@DIR@/consul-agent-ca.pem" `
		files = ca + `cert_file = "@DIR@/dc1-server-consul-0.pem" key_file = "@DIR@/dc1-server-consul-0-key.pem" `
	)
	consul := c.AddConsul(t, cluster.ConsulConfig{Server: true, Host: host, HCL: files + `ports { https = 8501 } verify_incoming = true verify_outgoing = true`})
	server := c.AddNomad(t, cluster.NomadConfig{Server: true, Host: host, ACL: true})
	consul.WaitReady(t)
	server.WaitReady(t)
	client := c.AddNomad(t, cluster.NomadConfig{
		Host: host, ACL: true, Env: []string{"CONSUL_HTTP_ADDR=", "NOMAD_ADDR="},
		HCL: `tls { http = true verify_https_client = true ` + files + `} consul { address = "127.0.0.1:8501" ssl = true ` + files + `}`,
	})
	restartWith := func(plugin string) {
		client.Config.Plugin = plugin
		client.Stop(t)
		client.Launch(t)
	}
	path := []string{"PATH=" + filepath.Dir(client.Config.Binary)}

	// Nomad's ACLs are on, and doctor has no token.
	out := doctorSays(t, c, client, path, 1, `^FAIL  driver +the plugin is not healthy`,
		`^warn  nomad .*only the default`, `^FAIL  consul +the plugin uses the default`)
	blocks := strings.Join(regexp.MustCompile(`(?ms)^ +\w+ \{$.*?^ +\}$`).FindAllString(out, -1), "\n")
	restartWith(blocks)
	doctorSays(t, c, client, path, 0, `^ok    nomad +Nomad `+client.Version.String()+` on PATH`, `^ok    driver .*healthy$`, `^ok    consul .*https://`)

	restartWith(`issuer = "servers"` + strings.Replace(blocks, "consul {", "consul {\nserver_tls { "+ca+"}", 1))
	doctorSays(t, c, client, path, 1, `^ok    settings `, `^FAIL  consul servers [^;]*\n +Fix: .*cert_file`)
}

package operate

import (
	"fmt"
	"os/exec"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
)

func TestCoreDoctorPassesAWorkingNode(t *testing.T) {
	t.Parallel()
	shared.Get(t)
	steady.await(t, 0, line("doctor"), `^ok    metrics `)
	steady.want(t, 0, line("doctor"),
		`^ok    nomad +Nomad `+steady.Version.String(), `^ok    driver .* running and healthy$`, `^ok    connect ca `,
		`^ok    token +has service:write`, `^ok    consul servers +reached 127\.0\.0\.1:`, `^Nothing failed\.`)
}

// Each case checks the working node with a plugin block that is not yet in force.
func TestDoctorFindsWhatConsulWouldRefuse(t *testing.T) {
	t.Parallel()
	c := shared.Get(t)
	const rule = `allow { namespace = "*", job = "*", services = ["web", "db"] }`
	for name, tc := range map[string]struct {
		config string
		status int
		advice []string
	}{
		"lacks a right": {`consul { token_file = "` + c.Dir + `/token" } ` + rule, 1,
			[]string{`^FAIL  token .* lacks service:write on db, which.*\n +Fix: .*service "db" \{ policy = "write" \}`}},
		"accessor for a token": {fmt.Sprintf("consul { token = %q }", c.ServiceToken(t, "db").AccessorID), 1,
			[]string{`^FAIL  token +Consul does not know.*\n +Fix: give the SecretID`}},
		"cannot see the servers": {fmt.Sprintf(`issuer = "servers" consul { token = %q }`, c.PolicyToken(t, `service "db" { policy = "write" }`).SecretID), 1,
			[]string{`^FAIL  consul servers .*ACLs hide.*\n +Fix: grant it node_prefix`}},
		"no token": {`issuer = "servers"`, 0, []string{`^ok    token +the plugin has none`, `^skip  consul servers `}},
		"wrong RPC port": {fmt.Sprintf(`issuer = "servers" consul { servers = [%q] }`, c.ConsulAgent.HTTPAddr), 1,
			[]string{`^FAIL  consul servers +none is reachable`}},
		"rejoin": {`consul { token_file = "` + c.Dir + `/token" } nomad { rejoin = true }`, 0, []string{`^ok    nomad servers +reached ` + c.Server.RPCAddr}},
	} {
		t.Run(name, func(t *testing.T) {
			block := c.WriteFile(t, name+".hcl", fmt.Sprintf(
				`plugin "nomad-driver-leaf" { config { state_dir = %q allow_commands = false %s } }`, steady.StateDir, tc.config))
			steady.await(t, tc.status, line("doctor", "-config", block), tc.advice...)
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

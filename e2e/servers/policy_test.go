package servers

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestRuleGrantsAServiceAndItsNames(t *testing.T) {
	c := share(t)
	_, cert := job{id: "ruled-names", client: ruledClient(c), service: "ruled", config: `
dns_names    = ["Ruled.Example.com."]
ip_addresses = ["192.0.2.7", "2001:db8::7"]`}.start(t, c)
	if serviceOf(cert) != "ruled" || !slices.Contains(cert.DNSNames, "ruled.example.com") || fmt.Sprint(cert.IPAddresses) != "[192.0.2.7 2001:db8::7]" {
		t.Errorf("the certificate names %v, %q and %v", cert.URIs, cert.DNSNames, cert.IPAddresses)
	}
}

func TestJobGetsNothingBeyondItsTokenAndRules(t *testing.T) {
	t.Parallel()
	own := shared.Get(t).ServiceToken(t, "own").SecretID
	withName := func(id, name string) job {
		return job{id: id, service: "own", token: own, config: fmt.Sprintf("dns_names = [%q]", name)}
	}
	const denied, noToken, reserved, needsRule = "lacks service:write", "the task has no Consul token", "belongs to Consul itself", "allow {"
	for _, tc := range []struct {
		job
		want string
	}{
		{job{id: "other-service", service: "ruled", token: own}, denied},
		{job{id: "other-case", service: "Own", token: own}, denied},
		{job{id: "no-token", service: "ruled"}, noToken},
		{job{id: "ruled-but-not-this", service: "own"}, noToken},
		{job{id: "posing", service: "ruled", env: `
NOMAD_JOB_ID        = "ruled-1"
NOMAD_JOB_NAME      = "ruled-1"
NOMAD_JOB_PARENT_ID = "ruled-1"
NOMAD_NAMESPACE     = "default"`}, noToken},
		{job{id: "token-file", service: "ruled", env: `CONSUL_HTTP_TOKEN_FILE = "@DIR@/plugin-token"`}, noToken},
		{job{id: "blank-token", service: "ruled", token: " "}, noToken},
		{job{id: "broad-star", service: "*"}, "service"},
		{job{id: "broad-consul", service: "consul"}, reserved},
		{job{id: "ruled-address", service: "ruled", config: `ip_addresses = ["127.0.0.1"]`}, needsRule},
		{withName("others-name", "ruled.service.consul"), needsRule},
		{withName("others-datacenter", "own.service.dc2.consul"), needsRule},
		{withName("broad-server", "server.dc1.consul"), reserved},
		{withName("broad-server-spelled", "SERVER.dc1.Consul."), reserved},
		{withName("broad-under-server", "node1.server.dc1.consul"), reserved},
		{withName("broad-catalog", "consul.service.consul"), reserved},
		{withName("broad-nomad", "server.global.nomad"), needsRule},
		{withName("broad-wildcard", "*.service.consul"), "wildcard"},
	} {
		t.Run(tc.id, func(t *testing.T) {
			c := share(t)
			tc.client = ruledClient(c)
			task := tc.run(t, c)
			if state := task.WaitDead(t); !state.Failed || len(task.Events(t, tc.want)) == 0 {
				t.Errorf("want the task to fail with %q", tc.want)
			}
			if _, err := os.Lstat(task.Path("secrets/tls/cert.pem")); err == nil {
				t.Error("the task has a certificate")
			}
		})
	}
}

func TestTaskWithNoTokenIsToldWhyNoServerWasFound(t *testing.T) {
	c := monopolize(t)
	c.Client.Restart(t) // forget the servers that other tasks' tokens found
	task := job{id: "blind", service: "own"}.run(t, c)
	task.WaitEvent(t, "ACLs hide every member")
	job{id: "sighted", service: "own", token: c.ServiceToken(t, "own").SecretID}.start(t, c)
}

func TestPluginsTokenFileMayChange(t *testing.T) {
	c := monopolize(t)
	first, second := c.PolicyToken(t, pluginRights), c.PolicyToken(t, pluginRights)
	c.WriteFile(t, "plugin-token", first.SecretID)
	task, _ := job{id: "ruled-new-token", client: ruledClient(c), service: "ruled"}.start(t, c)
	c.WriteFile(t, "plugin-token", `CONSUL_HTTP_TOKEN="`+second.SecretID+"\"\r\n")
	_, err := c.Consul.ACL().TokenDelete(first.AccessorID, nil)
	testkit.Must(t, err)
	renew(t, c, task)
}

func TestJobThatLostItsGrantKeepsRunningAndIsTold(t *testing.T) {
	c := monopolize(t)
	client := ruledClient(c)
	task, before := job{id: "ruled-for-now", client: client, service: "ruled", config: `
command     = "/bin/sleep"
args        = ["3600"]
change_mode = "noop"`}.start(t, c)
	reconfigure := func(plugin string) {
		client.Config.Plugin = issuerServers + plugin
		client.Restart(t)
	}
	reconfigure("require_rule = true")
	restored := false
	defer func() {
		if !restored {
			reconfigure(rules)
		}
	}()

	var stderr string
	cluster.Eventually(t, "renew to be refused", func() (err error) {
		_, stderr, err = leaf(t, c, client.Process, nil, "renew", "-state-dir", client.StateDir, task.AllocID)
		switch {
		case err == nil:
			return cluster.GiveUp(fmt.Errorf("it renewed with no rule: %s", stderr))
		case !strings.Contains(stderr, "allow {"):
			return fmt.Errorf("%w: %s", err, stderr)
		}
		return nil
	})
	task.WaitEvent(t, `"ruled-for-now"`)
	if state := task.WaitRunning(t); state.Restarts > 0 || !task.Certificate(t).Leaf.Equal(before) {
		t.Errorf("the task restarted %d times, or its certificate changed", state.Restarts)
	}
	reconfigure(rules)
	restored = true
	renew(t, c, task)
}

func TestListedServersWithoutTLSAreWarnedOf(t *testing.T) {
	c := share(t)
	client := c.AddNomad(t, cluster.NomadConfig{Plugin: issuerServers + `consul { servers = ["` + c.ConsulAgent.RPCAddr + `"] }`})
	client.WaitReady(t)
	job{id: "listed", client: client, service: "own", token: c.ServiceToken(t, "own").SecretID}.start(t, c)
	const warning = "tokens go in clear text"
	if !strings.Contains(client.Log(), warning) || strings.Contains(c.Client.Log(), warning) {
		t.Errorf("want %q in the log of that client alone", warning)
	}
}

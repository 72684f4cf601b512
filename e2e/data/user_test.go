package data_test

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
)

func TestProgramsFindTheDynamicUsersAccount(t *testing.T) {
	onEachNode(t, func(t *testing.T, n node) {
		v := job{task: "resources { memory = 400 }\nenv { PATH = \"/usr/bin:/bin\" }", script: `
			whoami; id -gn
			python3 -c 'import os, pwd; user = pwd.getpwuid(os.getuid()); assert user.pw_dir == os.environ["HOME"]; print(user.pw_name)'
			node -e 'console.log(require("os").userInfo().username)'
			java -XshowSettings:properties -version 2>&1 | sed -n 's/.*user.name = //p'`}.start(t, n)
		equal(t, "the names", v.Stdout(), strings.Repeat(fmt.Sprintf("nomad-%d\n", v.uid(t)), 5)+"ready\n")

		// Java takes a quarter of what it believes it has.
		flags := v.inside(t, "java -XX:+PrintFlagsFinal -version 2>&1 | grep -w MaxHeapSize")
		heap, err := strconv.Atoi(regexp.MustCompile(`\d+`).FindString(flags))
		if err != nil || heap > 200<<20 {
			t.Errorf("in a task of 400 MB Java chose: %s", flags)
		}
		equal(t, "the umask", v.inside(t, "umask"), "0002")
	})
}

func TestLimitsAsAJobWritesThem(t *testing.T) {
	n := sandboxed(t)
	for name, config := range map[string]string{
		"a block": "ulimit {\nnofile = \"4096:8192\"\ncore = 0\n}",
		"a map":   `ulimit = { nofile = "4096:8192", core = 0 }`,
	} {
		v := job{script: "ulimit -Sn; ulimit -Hn; ulimit -Hc", config: config}.start(t, n)
		equal(t, "the limits from "+name, v.Stdout(), "4096\n8192\n0\nready\n")
		equal(t, "a session's limit", v.inside(t, "ulimit -Sn"), "4096")
	}
}

func TestNomadCannotChownAnArtifactForADynamicUser(t *testing.T) {
	n := sandboxed(t)
	if !n.Client.Version.AtLeast(1, 9) {
		t.Skip("Nomad has chown from 1.9 on")
	}
	task := job{task: fmt.Sprintf("artifact {\nsource = %q\nchown = true\n}", cluster.ServeArchive(t))}.submit(t, n).Task(t, "web")
	task.WaitEvent(t, "failed to chown artifact")
}

const grantingRule = `
issuer = "servers"
allow {
  namespace = "default"
  job       = "granted-*"
  users     = ["daemon"]
  unveil    = ["r:@DIR@/granted"]
  ip_ranges = ["{own}"]
}
`

func TestRuleGrantsAUserAPathAndAnAddressToOneJob(t *testing.T) {
	n := sandboxed(t)
	const (
		port    = "network {\nport \"https\" {}\n}"
		user    = `user = "daemon"`
		unveil  = `unveil = ["r:@DIR@/granted"]`
		address = `ip_addresses = ["${NOMAD_IP_https}"]`
	)
	v := job{id: "granted-all", script: "whoami; cat @DIR@/granted/file", task: user, group: port, config: unveil + "\n" + address}.start(t, n)
	equal(t, "the output", v.Stdout(), "daemon\ngranted textready\n")
	equal(t, "the certificate's addresses", fmt.Sprint(v.Certificate(t).Leaf.IPAddresses), "[127.0.0.1]")
	job{id: "granted-unasked", script: "cat @DIR@/granted/file"}.start(t, n)

	job{}.start(t, n).wantHidden(t, n.Dir+"/granted/file", n.Dir+"/granted/file")
	job{id: "user", task: user}.wantRefusal(t, n, `allow { namespace = "default" job = "user" users = ["daemon"] }`)
	job{id: "path", config: unveil}.wantRefusal(t, n, `allow { namespace = "default" job = "path" unveil = ["r:`+n.Dir+`/granted"] }`)
	job{id: "address", group: port, config: address}.wantRefusal(t, n, `job = "address" ip_ranges = ["{own}"] }`)
	job{id: "granted-forged", group: port, config: address, task: `env { NOMAD_IP_https = "127.0.0.9" }`}.wantRefusal(t, n, `["127.0.0.9/32"]`)
}

// Not parallel, since it restarts the client.
func TestOwnAddressIsRenewedAfterAClientRestart(t *testing.T) {
	n := alone(t)
	v := job{id: "granted-renewed", group: "network {\nport \"https\" {}\n}", config: `ip_addresses = ["${NOMAD_IP_https}"]`}.start(t, n)
	before := v.Certificate(t)
	n.client().Restart(t)
	cluster.Until(t, "a renewal", func() bool {
		return n.client().Command(t, n.PluginBinary(t), "renew", "-state-dir", n.client().StateDir, v.AllocID).Run() == nil
	})
	equal(t, "the new certificate's addresses", fmt.Sprint(v.WaitNewCertificate(t, before).Leaf.IPAddresses), "[127.0.0.1]")
}

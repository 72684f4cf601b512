package manual

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func asUser(name, script string) job {
	return job{task: fmt.Sprintf("user = %q", name), script: script}
}

// directory stands where LDAP would: accounts that glibc finds through the NSS
// module libnss_systemd, and that are in no file of /etc.
const directory = `
printf 'passwd: files systemd\ngroup: files systemd\n' >/run/nsswitch.conf
mount --bind /run/nsswitch.conf /etc/nsswitch.conf
mkdir /run/userdb
cd /run/userdb
add() { echo "$4" >"$2.$1"; ln -s "$2.$1" "$3.$1"; }
add user leaf-ann 52001 '{"userName": "leaf-ann", "uid": 52001, "gid": 52002}'
add user leaf-bob 70001 '{"userName": "leaf-bob", "uid": 70001, "gid": 52002}'
add group leaf-crew 70002 '{"groupName": "leaf-crew", "gid": 70002}'
echo '{}' >leaf-ann:leaf-crew.membership
cd /
getent passwd leaf-ann || { echo "this test needs Debian's libnss-systemd"; exit 1; }`

func TestUserThatOnlyNSSKnows(t *testing.T) {
	c := share(t)
	n := addNode(t, c, cluster.NomadConfig{
		Binary: nomadWithOwnRun(t, c, directory),
		Plugin: `allow_users = ["leaf-ann", "52001", "nomad-70000-70009"]`,
	})
	ann := asUser("leaf-ann", `echo "$USER $(id -u) $(id -G)"; stat -L -c %u:%g "$LEAF_KEY_FILE"; head -n 1 "$LEAF_KEY_FILE"`).run(t, n)
	supplier := supplying("app", "leaf-ann:leaf-crew", "noop")
	supplier.group = rawExec("app", "stat -L -c %u:%g secrets/tls/key.pem")
	app := n.run(t, supplier.hcl()).Task(t, "app")
	const taken = "has the ID of an account or a group"
	cases := map[string]outcome{
		"a dynamic user with an account's ID": {asUser("nomad-70001", "true"), taken},
		"a dynamic user with a group's ID":    {asUser("nomad-70002", "true"), taken},
		"an account that is not listed":       {asUser("leaf-bob", "true"), "is not allowed on this node"},
	}
	if n.client.Version.AtLeast(1, 8) {
		cases["a number"] = outcome{asUser("52001", "true"), "unknown user 52001"}
	}
	wantOutcomes(t, n, cases)
	wantOutput(t, ann, "leaf-ann 52001 52002 70002\n52001:52002\n-----BEGIN PRIVATE KEY-----\n")
	wantOutput(t, app, "52001:70002\n")
}

func TestWhichUsersAJobMayName(t *testing.T) {
	testkit.NeedRoot(t, "to run tasks as other users")
	c := share(t)
	const notAllowed = "is not allowed on this node"
	wantOutcomes(t, defaultNode(c), map[string]outcome{
		"nobody":                   {asUser("nobody", "true"), ""},
		"root":                     {asUser("root", "true"), notAllowed},
		"a dynamic user elsewhere": {asUser("nomad-70003", "true"), "outside Nomad's default range"},
	})

	n := addNode(t, c, cluster.NomadConfig{
		Plugin: `allow_users = ["nomad-70000-79999"]`,
		Users:  cluster.UserRange{Min: 70010, Max: 70011},
	})
	wantOutcomes(t, n, map[string]outcome{"nobody, unlisted": {asUser("nobody", "true"), notAllowed}})
	if n.client.Version.AtLeast(1, 8) {
		wantOutput(t, job{script: "id -u | cut -c 1-4"}.run(t, n), "7001\n")
	}
}

func TestDynamicUserThatIsHandedOutTwiceIsRefused(t *testing.T) {
	testkit.NeedRoot(t, "to run tasks as other users")
	n := addNode(t, share(t), cluster.NomadConfig{Users: cluster.UserRange{Min: 89000, Max: 89001}})
	if !n.client.Version.AtLeast(1, 8) {
		t.Skip("dynamic users came with Nomad 1.8")
	}
	// The harness keeps the second task from the first one's user. None is left for the third.
	for range 2 {
		job{script: "exec sleep 600"}.start(t, n)
		n.client.Restart(t)
	}
	job{script: "true"}.run(t, n).WaitEvent(t, `is in use by task "task" of allocation`)
}

// nomadAsDaemon returns a nomad whose agent runs as the user daemon.
func nomadAsDaemon(t *testing.T, c *cluster.Cluster, runtimeDir string) string {
	t.Helper()
	testkit.NeedRoot(t, "to run a client as another user")
	// A copy, because the binary's own directory may be closed to that user.
	return nomadAfter(t, c, c.Install(t, cluster.NomadBinary(t)), fmt.Sprintf(`
		mkdir -p '%[1]s'
		chown daemon '%[1]s' "$config/.." "$config/../data" "$config/../tmp"
		XDG_RUNTIME_DIR='%[1]s' exec setpriv --reuid daemon --regid daemon --clear-groups "$@"`, runtimeDir))
}

func TestClientThatIsNotRoot(t *testing.T) {
	c := share(t)
	runtimeDir := filepath.Join(c.Dir, "runtime")
	n := addNode(t, c, cluster.NomadConfig{
		Binary: nomadAsDaemon(t, c, runtimeDir), Plugin: `state_dir = ""`, HCL: "client {\nhost_volume \"files\" { path = \"@BIN@\" }\n}",
	})
	equal(t, "driver.leaf.cgroups", n.client.Node(t).Attributes["driver.leaf.cgroups"], "off")
	wantOutcomes(t, n, map[string]outcome{
		"files alone":         {job{}, ""},
		"a command, unlisted": {job{script: "true"}, `allow_users = ["daemon"]`},
		"a sibling":           {supplying("app", "daemon", "noop"), "deliver needs a Nomad client that runs as root"},
	})
	info, err := os.Stat(runtimeDir + "/nomad-driver-leaf")
	testkit.Must(t, err)
	equal(t, "the mode of the default state_dir", info.Mode().String(), "drwx------")

	n.client.Config.Plugin += "\nallow_users = [\"daemon\", \"nobody\"]"
	n.client.Restart(t)
	wantOutput(t, job{script: `id -un; head -n 1 "$LEAF_KEY_FILE"`}.run(t, n), "daemon\n-----BEGIN PRIVATE KEY-----\n")
	mounting := job{
		script: "true", group: "volume \"files\" {\ntype = \"host\"\nsource = \"files\"\n}",
		task: "volume_mount {\nvolume = \"files\"\ndestination = \"/files\"\n}",
	}
	wantOutcomes(t, n, map[string]outcome{
		"another user": {asUser("nobody", "true"), `can run tasks only as "daemon"`},
		"a volume":     {mounting, "volume_mount needs a Nomad client that runs as root"},
	})
	wantOutput(t, job{script: "ulimit -n", config: "ulimit { nofile = 100 }"}.run(t, n), "100\n")
}

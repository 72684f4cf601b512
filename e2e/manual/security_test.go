package manual

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func testRequiredRule(t *testing.T, s secured) {
	n := addNode(t, s.Cluster, cluster.NomadConfig{Plugin: "require_rule = true\n" + `allow { namespace = "default" job = "listed-*" services = ["web"] }`})
	own := env("CONSUL_HTTP_TOKEN", s.ServiceToken(t, "web", "db").SecretID)
	wantOutcomes(t, n, map[string]outcome{
		"a rule and a token":  {job{id: "listed-1", task: own}, ""},
		"a token and no rule": {job{id: "listed-2", service: "db", task: own}, noRule},
		"a rule and no token": {job{id: "listed-3"}, noToken},
	})
}

func testWhereSecretsAre(t *testing.T, s secured) {
	testkit.NeedRoot(t, "Nomad mounts secrets/ only as root")
	plugins, tasks := s.ServiceToken(t, "db").SecretID, s.ServiceToken(t, "web").SecretID
	// Anyone may read the file, and tasks may read its neighbour.
	dir := dirOutsideTmp(t)
	tokenFile, neighbour := dir+"/plugin.token", dir+"/neighbour"
	testkit.Must(t, errors.Join(os.WriteFile(tokenFile, []byte(plugins), 0o644), os.WriteFile(neighbour, []byte("open\n"), 0o644)))
	port := cluster.FreePort(t)
	n := addNode(t, s.Cluster, cluster.NomadConfig{
		HCL:    `log_level = "trace"`,
		Plugin: s.serversIssuer() + fmt.Sprintf("token_file = %q\n}\nmetrics_address = %d\nunveil_paths = [\"r:%s\"]", tokenFile, port, dir),
	})
	task := job{script: fmt.Sprintf("cat %s %s; echo $PPID >local/shim; %s", tokenFile, neighbour, idle), task: env("CONSUL_HTTP_TOKEN", tasks)}.start(t, n)
	wantOutput(t, task, "open\n")
	n.renew(t, task)
	key := strings.Split(task.ReadFile(t, "secrets/tls/key.pem"), "\n")[2]

	var mount unix.Statfs_t
	testkit.Must(t, unix.Statfs(task.Path("secrets/tls/key.pem"), &mount))
	equal(t, "whether the key is in memory", mount.Type == unix.TMPFS_MAGIC, true)
	out, _ := s.NomadCommand(t, "alloc", "fs", task.AllocID, "task/secrets/tls/key.pem").CombinedOutput() // it is to fail
	testkit.Must(t, missing(string(out), "Reading secret file prohibited"))

	response, err := http.Get(fmt.Sprintf("http://127.0.0.1:%d/metrics", port))
	testkit.Must(t, err)
	metrics, err := io.ReadAll(response.Body)
	testkit.Must(t, errors.Join(err, response.Body.Close()))
	arguments, err := os.ReadFile("/proc/" + strings.TrimSpace(task.ReadFile(t, "local/shim")) + "/cmdline")
	testkit.Must(t, err)
	events, err := json.Marshal(task.State(t).Events)
	testkit.Must(t, err)
	command := func(args ...string) []byte {
		cmd := n.client.Command(t, append([]string{s.PluginBinary(t)}, args...)...)
		cmd.Env = n.client.Env
		out, _ := cmd.CombinedOutput() // the text is checked below
		return out
	}
	// Each text has a phrase that shows it to be the right one.
	for what, text := range map[string]struct {
		content []byte
		phrase  string
	}{
		"the log":              {[]byte(n.client.Log()), task.AllocID},
		"the events":           {events, "Started"},
		"the metrics":          {metrics, `service="web"`},
		"the shim's arguments": {arguments, task.AllocID},
		"status":               {command("status", "-state-dir", n.client.StateDir, task.AllocID), "svc/web"},
		"status -json":         {command("status", "-json", "-state-dir", n.client.StateDir), task.AllocID},
		"doctor":               {command("doctor", "-config", n.client.ConfigDir), tokenFile},
	} {
		testkit.Must(t, missing(string(text.content), text.phrase))
		for name, secret := range map[string]string{"the plugin's token": plugins, "the task's token": tasks, "the key": key} {
			equal(t, fmt.Sprintf("whether %s is in %s", name, what), bytes.Contains(text.content, []byte(secret)), false)
		}
	}
}

// This is why the plugin reference prefers token_file.
func TestNomadsAgentAPIShowsThePluginBlock(t *testing.T) {
	self, err := serversNode(share(t)).client.API.Agent().Self()
	testkit.Must(t, err)
	testkit.Must(t, missing(fmt.Sprint(self.Config["Plugins"]), "unveil_by_task:true"))
}

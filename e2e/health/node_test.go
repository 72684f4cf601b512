package health

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"regexp"
	"strings"
	"syscall"
	"testing"

	consul "github.com/hashicorp/consul/api"
	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// A setup says how a node differs from the usual one, which has the servers
// issuer and a token for the service web.
type setup struct {
	issuer      string
	requireRule bool
	// datacenter replaces the shared Consul.
	datacenter *datacenter
	// consulKeys go in the plugin's consul block.
	consulKeys string
	// proxy puts node.proxy between the plugin and Consul's agent.
	proxy bool
	// tmpfs holds the options of a file system for state_dir alone.
	tmpfs string
}

// A node is a Nomad client that one test may break.
type node struct {
	*cluster.NomadAgent

	t        *testing.T
	c        *cluster.Cluster
	dir      string
	stateDir string
	metrics  string
	token    *consul.ACLToken
	proxy    *cluster.Proxy
	jobs     int
}

const rule = `allow { namespace = "*", job = "*", services = ["web"] }`

func newNode(t *testing.T, s setup) *node {
	t.Helper()
	c := shared.Get(t)
	dir, err := os.MkdirTemp(c.Dir, "node")
	testkit.Must(t, err)
	n := &node{t: t, c: c, dir: dir, stateDir: dir + "/state", metrics: fmt.Sprintf("127.0.0.1:%d", cluster.FreePort(t))}
	testkit.Must(t, errors.Join(os.Chmod(dir, 0o755), os.Mkdir(n.stateDir, 0o700)))
	if s.tmpfs != "" {
		testkit.NeedRoot(t, "mounts a file system")
		testkit.Must(t, syscall.Mount("tmpfs", n.stateDir, "tmpfs", 0, "mode=0700,"+s.tmpfs))
	}

	var config cluster.NomadConfig
	if s.datacenter != nil {
		config.Consul = s.datacenter.agent
	} else {
		n.giveNewToken()
		s.consulKeys += fmt.Sprintf("\ntoken_file = %q", n.tokenFile())
	}
	if s.proxy {
		n.proxy = cluster.NewHTTPProxy(t, c.ConsulAgent.HTTPAddr)
		s.consulKeys += fmt.Sprintf("\naddress = %q", n.proxy.Addr)
	}
	config.Plugin = fmt.Sprintf(`issuer = %q
		state_dir = %q
		metrics_address = %q
		start_timeout = "8s"
		rotation_window = "0s"
		consul { %s }
		`, cmp.Or(s.issuer, "servers"), n.stateDir, n.metrics, s.consulKeys) + rule
	if s.requireRule {
		config.Plugin += "\nrequire_rule = true"
	}
	n.NomadAgent = c.AddNomad(t, config)
	t.Cleanup(func() {
		if n.Running() {
			n.Stop(t) // to leave the processors to the other tests
		}
	})
	n.WaitReady(t)
	return n
}

func (n *node) tokenFile() string { return n.dir + "/token" }

func (n *node) giveNewToken() {
	n.token = n.c.ServiceToken(n.t, "web")
	n.writeToken(n.token.SecretID)
}

func (n *node) writeToken(secret string) {
	next := n.tokenFile() + ".next"
	testkit.Must(n.t, errors.Join(os.WriteFile(next, []byte(secret), 0o600), os.Rename(next, n.tokenFile())))
}

// restartClient applies Config, and waits neither for the client nor for the driver.
func (n *node) restartClient() {
	if n.Running() {
		n.Stop(n.t)
	}
	n.Launch(n.t)
}

// parse returns a job for this node with the given groups, which Nomad neither
// restarts nor moves.
func (n *node) parse(kind string, groups ...string) *nomad.Job {
	n.t.Helper()
	n.jobs++
	job := n.c.Parse(n.t, fmt.Sprintf(`job "%s-%d" {
		type = %q
		constraint {
		  attribute = "${node.unique.name}"
		  value     = %[1]q
		}
		%[4]s
	}`, n.Name, n.jobs, kind, strings.Join(groups, "\n")))
	for _, group := range job.TaskGroups {
		group.RestartPolicy = &nomad.RestartPolicy{Attempts: new(0), Mode: new("fail")}
		if kind != nomad.JobTypeSystem {
			group.ReschedulePolicy = &nomad.ReschedulePolicy{Attempts: new(0), Unlimited: new(false)}
		}
		for _, task := range group.Tasks {
			task.LogConfig = &nomad.LogConfig{Disabled: new(true)} // spares a process for each
		}
	}
	return job
}

// sleeper is a group with one task of that name, which runs until it is stopped.
func sleeper(name string) string {
	return fmt.Sprintf(`group %q {
		task %[1]q {
		  driver = "leaf"
		  config {
		    service     = "web"
		    command     = "/bin/sleep"
		    args        = ["1000"]
		    change_mode = "noop"
		  }
		}
	}`, name)
}

// supplier is a group whose task of that name has no process of its own.
func supplier(name string) string {
	return fmt.Sprintf(`group %q {
		task %[1]q {
		  driver = "leaf"
		  config { service = "web" }
		}
	}`, name)
}

// run submits a job, and waits for its tasks to run. Each has its group's name.
func (n *node) run(spec *nomad.Job) (job *cluster.Job, tasks []*cluster.Task) {
	n.t.Helper()
	job = n.c.Submit(n.t, spec)
	for _, group := range spec.TaskGroups {
		task := job.Task(n.t, *group.Name)
		task.WaitRunning(n.t)
		tasks = append(tasks, task)
	}
	return job, tasks
}

// command runs one of the plugin's commands as an operator would on the node.
func (n *node) command(name string, args ...string) (out string, status int) {
	n.t.Helper()
	where := []string{"-state-dir", n.stateDir}
	if name == "doctor" {
		where = []string{"-config", n.ConfigDir}
	}
	cmd := n.Command(n.t, append(append([]string{n.c.PluginBinary(n.t), name}, where...), args...)...)
	cmd.Env = n.Env
	raw, err := cmd.CombinedOutput()
	if cmd.ProcessState == nil {
		n.t.Fatal(err)
	}
	if n.token != nil && strings.Contains(string(raw), n.token.SecretID) {
		n.t.Fatalf("%s printed the plugin's token", name)
	}
	return string(raw), cmd.ProcessState.ExitCode()
}

// says returns an error unless a command has that exit status and output.
func (n *node) says(name string, status int, patterns ...string) error {
	n.t.Helper()
	out, got := n.command(name)
	if got != status {
		return fmt.Errorf("%s exited %d, want %d:\n%s", name, got, status, out)
	}
	return matches(out, patterns...)
}

// shows returns an error unless status -json gives each task that state.
func (n *node) shows(state string, tasks ...*cluster.Task) error {
	n.t.Helper()
	for _, task := range tasks {
		out, _ := n.command("status", "-json", task.AllocID)
		var report struct{ Certificates []struct{ State string } }
		err := json.NewDecoder(strings.NewReader(out[max(strings.Index(out, "{\n"), 0):])).Decode(&report)
		if err != nil || len(report.Certificates) != 1 || report.Certificates[0].State != state {
			return fmt.Errorf("want task %s to be %s:\n%s", task.Name, state, out)
		}
	}
	return nil
}

// fingerprint returns an error unless Nomad's servers have that view of the driver.
func (n *node) fingerprint(healthy bool, patterns ...string) error {
	n.t.Helper()
	node, _, err := n.c.Nomad.Nodes().Info(n.id(), nil)
	if err != nil {
		return err
	}
	driver := node.Drivers["leaf"]
	if driver == nil || driver.Healthy != healthy || node.Attributes["driver.leaf.ready"] != fmt.Sprint(healthy) {
		return fmt.Errorf("Nomad has %+v, want healthy to be %t", driver, healthy)
	}
	return matches(driver.HealthDescription, patterns...)
}

func (n *node) id() string {
	id, err := os.ReadFile(n.DataDir + "/client/client-id")
	testkit.Must(n.t, err)
	return string(id)
}

func (n *node) scrape(patterns ...string) error {
	response, err := http.Get("http://" + n.metrics + "/metrics")
	if err != nil {
		return err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	return cmp.Or(err, matches(string(text), patterns...))
}

func matches(text string, patterns ...string) error {
	for _, pattern := range patterns {
		if !regexp.MustCompile("(?m)" + pattern).MatchString(text) {
			return fmt.Errorf("nothing matches %s in:\n%s", pattern, text)
		}
	}
	return nil
}

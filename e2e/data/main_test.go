// Package data_test runs stateful jobs as the default user, on real agents with
// Consul's ACLs on: volumes, sticky disks, accounts, and what a rule grants one job.
//
// The tests share one cluster. Those that disturb a client are not parallel, so
// they run first and alone.
package data_test

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	nomad "github.com/hashicorp/nomad/api"
	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestMain(m *testing.M) { cluster.Main(m) }

const tokenAndRule = `
consul { token_file = "@DIR@/consul.token" }
allow {
  namespace = "default"
  job       = "*"
  services  = ["web"]
}
`

// hostVolumes are empty and root's at first. Each belongs to one test.
var hostVolumes = []string{"canary", "reboot", "refused", "links", "system", "leftovers"}

// shared has two clients. The first has the default sandbox. The second has none, and
// its agent runs under umask 077.
var shared = cluster.Shared{
	Config: cluster.Config{ConsulACL: true, NoNomad: true},
	Setup: func(t cluster.TB, c *cluster.Cluster) {
		c.WriteFile(t, "consul.token", c.ServiceToken(t, "web").SecretID)
		c.WriteFile(t, "granted/file", "granted text")
		c.AddNomad(t, cluster.NomadConfig{Server: true}).WaitReady(t)
		for i, config := range []cluster.NomadConfig{
			{Plugin: tokenAndRule + grantingRule},
			{Plugin: tokenAndRule + `sandbox = "none"`, Umask: "077"},
		} {
			for _, name := range hostVolumes {
				path := filepath.Join(c.Dir, "volumes", fmt.Sprint(i), name)
				testkit.Must(t, os.MkdirAll(path, 0o755))
				config.HCL += fmt.Sprintf("host_volume %q { path = %q }\n", name, path)
			}
			config.HCL = "client {\n" + config.HCL + "}"
			c.AddNomad(t, config)
		}
		for _, client := range c.Clients {
			client.WaitReady(t)
		}
	},
}

// node is one of the two clients.
type node struct {
	*cluster.Cluster
	index int
}

// alone returns the first client, to a test that may disturb it.
func alone(t *testing.T) node {
	testkit.NeedRoot(t, "for dynamic users and mounts")
	c := shared.Get(t)
	if !c.Client.Version.AtLeast(1, 8) {
		t.Skip("Nomad has dynamic users from 1.8 on")
	}
	return node{c, 0}
}

func sandboxed(t *testing.T) node {
	t.Parallel()
	return alone(t)
}

func onEachNode(t *testing.T, test func(*testing.T, node)) {
	c := sandboxed(t).Cluster
	for i, name := range []string{"landlock", "no sandbox and umask 077"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, node{c, i})
		})
	}
}

func (n node) client() *cluster.NomadAgent { return n.Clients[n.index] }

func (n node) volume(name string) string {
	return filepath.Join(n.Dir, "volumes", fmt.Sprint(n.index), name)
}

// serving says that a script has got this far, and waits until Nomad stops it.
const serving = "\ntrap 'exit 0' INT; echo ready; while :; do sleep 1000 & wait $!; done"

var jobCount atomic.Int32

// job is a service with a leaf task named "web".
type job struct {
	id     string // default a unique one
	kind   string // default "service"
	script string
	config string // more of the task's config block
	task   string // more of its task block
	group  string // more of its group
}

func leafTask(name, script, config, more string) string {
	quoted := strings.NewReplacer("%{", "%%{", "${", "$${").Replace(fmt.Sprintf("%q", "set -e\n"+script))
	return fmt.Sprintf(`task %q {
		driver = "leaf"
		config {
			service     = "web"
			command     = "/bin/sh"
			args        = ["-c", %s]
			change_mode = "noop"
			%s
		}
		%s
	}
	`, name, quoted, config, more)
}

// mounting gives the job a host volume.
func (j job) mounting(source, destination string) job {
	name := fmt.Sprint("volume", jobCount.Add(1))
	j.group += fmt.Sprintf("\nvolume %q {\ntype = \"host\"\nsource = %q\n}\n", name, source)
	j.task += fmt.Sprintf("\nvolume_mount {\nvolume = %q\ndestination = %q\n}\n", name, destination)
	return j
}

func (j job) submit(t *testing.T, n node) *cluster.Job {
	t.Helper()
	spec := n.Parse(t, fmt.Sprintf(`job %q {
		type = %q
		group "group" {
			restart {
				attempts = 2
				delay    = "1s"
				mode     = "fail"
			}
			%s
			%s
		}
	}`, cmp.Or(j.id, fmt.Sprint("job", jobCount.Add(1))), cmp.Or(j.kind, "service"), j.group, leafTask("web", j.script, j.config, j.task)))
	if j.kind != "system" {
		spec.TaskGroups[0].ReschedulePolicy = &nomad.ReschedulePolicy{Attempts: new(0), Unlimited: new(false)}
	}
	return n.Submit(t, spec.Constrain(nomad.NewConstraint("${node.unique.name}", "=", n.client().Name)))
}

// version is one allocation of a job.
type version struct {
	*cluster.Task
	job  *cluster.Job
	spec job
	node node
}

// start runs the script, which must succeed, and leaves the task running.
func (j job) start(t *testing.T, n node) version {
	t.Helper()
	j.script += serving
	submitted := j.submit(t, n)
	j.id = submitted.ID
	v := version{submitted.Task(t, "web"), submitted, j, n}
	v.waitReady(t, 1)
	return v
}

func (v version) waitReady(t *testing.T, times int) {
	t.Helper()
	v.WaitRunning(t)
	v.WaitLog(t, "ready\n", times)
}

// update submits the job with another script, and returns the new allocation.
func (v version) update(t *testing.T, script string) version {
	t.Helper()
	next := v
	next.spec.script = script + serving
	next.spec.submit(t, v.node)
	next.Task = v.job.Replacement(t, v.Task)
	return next
}

// inside runs a script, which must succeed, as nomad alloc exec does.
func (v version) inside(t *testing.T, script string) string {
	t.Helper()
	return strings.TrimSpace(v.node.NomadCLI(t, "alloc", "exec", "-i=false", "-task", v.Name, v.AllocID, "/bin/sh", "-ec", script))
}

// wantDenied wants the kernel to refuse each script.
func (v version) wantDenied(t *testing.T, scripts ...string) {
	t.Helper()
	for _, script := range scripts {
		if out := v.inside(t, "("+script+") 2>&1 || true"); !testkit.IsRefusal(out) {
			t.Errorf("%s: want it denied, got %q", script, out)
		}
	}
}

// wantHidden wants the task to get nothing at path, from what the host has at onHost.
func (v version) wantHidden(t *testing.T, onHost, path string) {
	t.Helper()
	equal(t, "what the task sees of "+onHost, v.inside(t, "set +e; "+testkit.Peek(t, onHost, path)), "looked")
}

// wantRefusal wants the job to fail at once, with one event that holds the phrases.
func (j job) wantRefusal(t *testing.T, n node, phrases ...string) {
	t.Helper()
	task := j.submit(t, n).Task(t, "web")
	state, events := task.WaitDead(t), task.Events(t, "Driver")
	if !state.Failed || state.Restarts > 0 || len(events) != 1 {
		t.Fatalf("failed is %t after %d restarts and %d events, want one refusal", state.Failed, state.Restarts, len(events))
	}
	for _, phrase := range phrases {
		if !strings.Contains(events[0].DisplayMessage, phrase) {
			t.Errorf("the event lacks %q: %s", phrase, events[0].DisplayMessage)
		}
	}
}

func ownerOf(t *testing.T, path string) uint32 {
	t.Helper()
	var st unix.Stat_t
	testkit.Must(t, unix.Lstat(path, &st))
	return st.Uid
}

func (v version) uid(t *testing.T) uint32 { return ownerOf(t, v.Path("")) }

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s is %#v, want %#v", what, got, want)
	}
}

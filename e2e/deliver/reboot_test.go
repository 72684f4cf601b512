package deliver_test

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// report prints what a task finds in its secrets/, at its start and at each SIGHUP.
const report = `look() {
  key=missing; grep -qs 'PRIVATE KEY' "$NOMAD_SECRETS_DIR/tls/key.pem" && key=ok
  socket=missing; test -S "$NOMAD_SECRETS_DIR/api.sock" && test -S "$NOMAD_SECRETS_DIR/spiffe.sock" && socket=ok
  echo "$1: key $key, template $(cat "$NOMAD_SECRETS_DIR/note"), socket $socket, local $(ls -d "$NOMAD_TASK_DIR" >/dev/null && echo ok)"
}
trap 'look hangup' HUP; look start; while :; do sleep 600 & wait $!; done`

const (
	allFound   = "key ok, template ok, socket ok, local ok"
	noteInFile = "template {\n data = \"ok\"\n destination = \"secrets/note\"\n}"
)

// rebootCase is one job on one host.
type rebootCase struct {
	host, jobType string
	// siblingMode is empty for a task with a command of its own.
	siblingMode string

	job        *cluster.Job
	certs, app *cluster.Task
}

func (r *rebootCase) name() string {
	return strings.TrimSuffix(r.host+"-"+r.jobType+"-"+r.siblingMode, "-")
}

func (r *rebootCase) submit(t *testing.T, c *cluster.Cluster) {
	tasks := supplier("app", noteInFile, `command = "/bin/sh"`, fmt.Sprintf(`args = ["-c", %q]`, report), `change_mode = "signal"`, "workload_api = true")
	if r.siblingMode != "" {
		splay := ""
		if r.siblingMode == "restart" {
			splay = `splay = "1s"`
		}
		tasks = supplier("certs", sidecar, splay, deliver("app", r.siblingMode, "workload_api = true")) + fmt.Sprintf(`
			task "app" {
				driver = "raw_exec"
				user   = "nobody"
				%s
				config {
					command = "/bin/sh"
					args    = ["-c", %q]
				}
			}`, noteInFile, report)
	}
	spec := c.Parse(t, jobOf(r.name(), r.jobType, tasks))
	spec.Datacenters = []string{r.host}
	if strings.HasPrefix(r.jobType, "sys") {
		spec.TaskGroups[0].ReschedulePolicy = nil
	}
	r.job = c.Submit(t, spec)
}

// waitStarts waits until the task's latest start has found everything, and
// returns how often it has started.
func (r *rebootCase) waitStarts(t *testing.T, atLeast int) (starts int) {
	t.Helper()
	cluster.Eventually(t, r.name()+" to start with all its files", func() error {
		reports := strings.Split(r.app.Stdout(), "start: ")
		if starts = len(reports) - 1; starts < atLeast || !strings.HasPrefix(reports[starts], allFound) {
			return fmt.Errorf("its output is:\n%s%s", r.app.Stdout(), r.app.Stderr())
		}
		return nil
	})
	return starts
}

func TestEveryKindOfJobRunsAsBeforeAfterAReboot(t *testing.T) {
	c := ownCluster(t, cluster.Config{Proxy: true, Client: cluster.NomadConfig{
		// This host keeps nothing that it need not, and its agent has a strict umask.
		Plugin: `issuer = "servers"`, Umask: "027",
		HCL: "datacenter = \"volatile\"\nclient { alloc_mounts_dir = \"@RUN@/mounts\" }",
	}})
	volatile := c.Client
	durable := c.AddNomad(t, cluster.NomadConfig{
		Plugin: "issuer = \"servers\"\nstate_dir = \"@DIR@/durable\"", HCL: `datacenter = "durable"`, Env: volatile.Config.Env,
	})
	durable.WaitReady(t)
	stateDirs := map[*cluster.NomadAgent]string{volatile: volatile.StateDir, durable: c.Dir + "/durable"}

	var cases []*rebootCase
	for _, jobType := range []string{service, batch, "system", "sysbatch"} {
		cases = append(cases, &rebootCase{host: "volatile", jobType: jobType}, &rebootCase{host: "volatile", jobType: jobType, siblingMode: "signal"})
	}
	for _, jobType := range []string{service, "system"} {
		cases = append(cases,
			&rebootCase{host: "volatile", jobType: jobType, siblingMode: "restart"}, &rebootCase{host: "volatile", jobType: jobType, siblingMode: "noop"},
			&rebootCase{host: "durable", jobType: jobType}, &rebootCase{host: "durable", jobType: jobType, siblingMode: "signal"})
	}
	for _, r := range cases {
		r.submit(t, c)
	}
	for _, r := range cases {
		r.app = r.job.Task(t, "app")
		if r.certs = r.app; r.siblingMode != "" {
			r.certs = r.job.Task(t, "certs")
		}
		r.app.WaitRunning(t)
		r.waitStarts(t, 1)
	}

	// These use the Workload API, one of them through a link.
	var spiffe []*cluster.Task
	c.Build(t, "example/spiffe")
	for _, name := range []string{"short", strings.Repeat("long", 20)} {
		spec := c.Parse(t, jobOf("socket-"+name[:4], "system", ownSocket(name, "", "exec "+whoAmI)))
		spec.Datacenters, spec.TaskGroups[0].ReschedulePolicy = []string{"volatile"}, nil
		spiffe = append(spiffe, c.Submit(t, spec).Task(t, name))
		spiffe[len(spiffe)-1].WaitLog(t, "I am spiffe://", 1)
	}

	// Consul comes up after the hosts, once the siblings that Nomad does not hold are running.
	c.Proxy.Down()
	for _, host := range c.Clients {
		host.PowerOff(t)
	}
	for _, host := range c.Clients {
		host.Launch(t)
	}
	startsEarly := func(r *rebootCase) bool { return r.host == "volatile" && r.jobType == "system" && r.siblingMode != "" }
	for _, r := range cases {
		if startsEarly(r) {
			r.app.WaitLog(t, "start: key missing", 1)
		}
	}
	c.Proxy.Restore()

	t.Run("jobs", func(t *testing.T) {
		for _, r := range cases {
			t.Run(r.name(), func(t *testing.T) {
				t.Parallel()
				starts := r.waitStarts(t, 2)
				// A task is started once, and once more only if it found no key.
				if want := 2 + strings.Count(r.app.Stdout(), "start: key missing"); starts != want || r.jobType != "system" && starts != 2 {
					t.Errorf("the task started %d times:\n%s", starts, r.app.Stdout())
				}
				wantNoKeyOnDisk(t, r.app)

				renewIn(t, c, stateDirs[r.app.Client], r.certs)
				switch r.siblingMode {
				case "restart":
					starts++
					r.waitStarts(t, starts)
				case "", "signal":
					r.app.WaitLog(t, "hangup: "+allFound, 1)
				}
				if got := strings.Count(r.app.Stdout(), "start: "); got != starts {
					t.Errorf("the task started %d times, want %d:\n%s", got, starts, r.app.Stdout())
				}
			})
		}
	})
	for _, task := range spiffe {
		task.WaitLog(t, "I am spiffe://", 2)
	}
	for host, stateDir := range stateDirs {
		waitStatusPasses(t, c, host, stateDir)
	}

	// The mounts that were made after the reboot go with their allocations.
	for _, r := range cases {
		_, _, err := c.Nomad.Jobs().Deregister(r.job.ID, false, nil)
		testkit.Must(t, err)
	}
	for _, r := range cases {
		alloc := r.app.Alloc(t)
		cluster.Eventually(t, r.name()+" to leave nothing", func() error {
			collectErr := c.Nomad.Allocations().GC(alloc, nil) // refused until the tasks have stopped
			if _, err := os.Stat(r.app.AllocDir); err == nil {
				return errors.Join(errors.New("its directory is there"), collectErr)
			}
			return nil
		})
	}
}

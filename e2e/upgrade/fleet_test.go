package upgrade

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

const pluginBlock = `
issuer          = %q
rotation_window = "200ms"
consul { token_file = "@DIR@/consul.token" }
nomad { token_file = "@DIR@/nomad.token" }
allow {
  namespace = "default"
  job       = "*"
  services  = ["ruled"]
}`

// fleet is a client for each issuer, each in a datacenter of that name.
type fleet struct {
	*cluster.Cluster
	release string
	issuers map[*cluster.NomadAgent]string

	jobs      []*cluster.Job
	programs  []*program
	suppliers []*cluster.Task
}

func startFleet(t *testing.T, release string) *fleet {
	c := cluster.Start(t, cluster.Config{ConsulACL: true, ConsulClient: true, NoNomad: true})
	// An agent that meets the signing limit waits another half minute.
	c.ConfigureCA(t, map[string]any{"CSRMaxPerSecond": 0})
	c.WriteFile(t, "consul.token", c.ServiceToken(t, "ruled").SecretID)
	c.WriteFile(t, "nomad.token", c.NomadToken)
	c.WriteFile(t, "bin/program.sh", programScript)
	c.WriteFile(t, "bin/reload.sh", reloadScript)
	c.AddNomad(t, cluster.NomadConfig{Server: true, ACL: true}).WaitReady(t)
	f := &fleet{Cluster: c, release: release, issuers: map[*cluster.NomadAgent]string{}}
	for _, issuer := range []string{"agent", "servers"} {
		f.issuers[c.AddNomad(t, cluster.NomadConfig{
			ACL: true, HCL: fmt.Sprintf("datacenter = %q", issuer),
			Plugin: fmt.Sprintf(pluginBlock, issuer), PluginBinary: release,
		})] = issuer
	}
	f.waitForBuild(t, release)
	return f
}

func (f *fleet) waitForBuild(t *testing.T, binary string) {
	t.Helper()
	for _, client := range f.Clients {
		client.WaitReady(t)
		cluster.Eventually(t, client.Name+" to show its build", func() error {
			if version := client.Node(t).Attributes["driver.leaf.version"]; (version == cluster.FirstReleaseVersion) != (binary == f.release) {
				return fmt.Errorf("it shows %q", version)
			}
			return nil
		})
	}
}

// startJobs runs one job on each client.
func (f *fleet) startJobs(t *testing.T, generation string) {
	t.Helper()
	var jobs []*cluster.Job
	for _, issuer := range f.issuers {
		jobs = append(jobs, f.Run(t, fmt.Sprintf(jobTemplate, generation+"-"+issuer, issuer, f.ServiceToken(t, "own").SecretID)))
	}
	for _, job := range jobs {
		f.suppliers = append(f.suppliers, job.Task(t, supplier))
		for _, name := range []string{bySignal, byScript, flakyScript, byRestart, idle, sibling} {
			p := &program{Task: job.Task(t, name), label: job.ID + "/" + name}
			p.WaitRunning(t)
			p.build, p.pair = p.Client.Config.PluginBinary, p.Certificate(t)
			p.expect("start")
			f.programs = append(f.programs, p)
		}
	}
	f.jobs = append(f.jobs, jobs...)
	f.check(t)
}

func (f *fleet) named(name string) []*program {
	return slices.DeleteFunc(slices.Clone(f.programs), func(p *program) bool { return p.Name != name })
}

func (f *fleet) check(t *testing.T) {
	t.Helper()
	for _, p := range f.programs {
		p.check(t)
	}
	tasks := slices.Clone(f.suppliers)
	for _, p := range f.programs {
		tasks = append(tasks, p.Task)
	}
	for _, task := range tasks {
		for _, event := range task.Events(t, "Driver") {
			if !expectedEvent(task, event.DisplayMessage) {
				t.Fatalf("task %s on %s has the event %q", task.Name, task.Client.Name, event.DisplayMessage)
			}
		}
	}
	for _, task := range f.suppliers {
		if restarts := task.State(t).Restarts; restarts > 0 {
			t.Fatalf("Nomad restarted a supplier on %s %d times", task.Client.Name, restarts)
		}
	}
}

func expectedEvent(task *cluster.Task, message string) bool {
	phrases := []string{"Waiting"} // for a first certificate, on a loaded machine
	switch task.Name {
	case byRestart:
		phrases = append(phrases, "Restarted the process")
	case flakyScript:
		phrases = append(phrases, "Cannot reload", "has its current certificate again")
	}
	return slices.ContainsFunc(phrases, func(phrase string) bool { return strings.Contains(message, phrase) })
}

func (f *fleet) breakScripts(t *testing.T) {
	t.Helper()
	for _, p := range f.named(flakyScript) {
		p.breakScript(t)
	}
}

// switchTo restarts the clients with another build. The broken scripts are
// repaired meanwhile, so that only the next plugin can deliver their reloads.
func (f *fleet) switchTo(t *testing.T, binary string) {
	t.Helper()
	for _, client := range f.Clients {
		client.Stop(t)
	}
	for _, p := range f.named(flakyScript) {
		p.repairScript(t)
	}
	for _, client := range f.Clients {
		client.Config.PluginBinary = binary
		client.Launch(t)
	}
	f.waitForBuild(t, binary)
	for _, p := range f.programs {
		p.waitExec(t)
	}
	f.check(t)
}

// restartIdlePrograms has one build stop the other's shim, and start from the
// other's record: a task that asked Consul would, under servers, get a new key.
func (f *fleet) restartIdlePrograms(t *testing.T) {
	t.Helper()
	for _, p := range f.named(idle) {
		p.Restart(t)
		p.restarts++
		p.build = p.Client.Config.PluginBinary
		p.expect("start")
	}
	f.check(t)
	for _, p := range slices.Concat(f.named(idle), f.named(byRestart)) {
		p.wantShim(t)
	}
}

func (f *fleet) rotate(t *testing.T) {
	t.Helper()
	f.RotateCA(t)
	f.ConsulAgent.Restart(t) // or it spreads its new leaves over half a minute
	for _, p := range f.programs {
		p.expectNewCertificate(t)
	}
	f.check(t)
}

// command runs one of the operator's commands from binary, which must succeed.
func (f *fleet) command(t *testing.T, client *cluster.NomadAgent, binary string, args ...string) []byte {
	t.Helper()
	cmd := client.Command(t, append([]string{binary}, args...)...)
	cmd.Env = client.Env
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s on %s: %v\n%s%s", args[0], client.Name, err, out, &stderr)
	}
	return out
}

// renew renews the tasks of that name under the servers issuer. Consul's agent
// cannot be made to sign.
func (f *fleet) renew(t *testing.T, binary, name string) {
	t.Helper()
	for _, p := range f.named(name) {
		if f.issuers[p.Client] == "servers" {
			f.command(t, p.Client, binary, "renew", "-state-dir", p.Client.StateDir, p.AllocID, p.Name)
			p.expectNewCertificate(t)
		}
	}
	f.check(t)
}

// wantCommandsToWork runs the commands of the build that the clients do not run.
func (f *fleet) wantCommandsToWork(t *testing.T, binary string) {
	t.Helper()
	f.renew(t, binary, bySignal)
	for _, client := range f.Clients {
		if out := f.command(t, client, binary, "doctor", "-config", client.ConfigDir); !strings.Contains(string(out), "to finish an upgrade") {
			t.Errorf("doctor does not warn of the other version:\n%s", out)
		}
		f.wantStatus(t, client, binary)
	}
}

func (f *fleet) wantStatus(t *testing.T, client *cluster.NomadAgent, binary string) {
	t.Helper()
	var want []string
	for _, p := range f.programs {
		if p.Client == client {
			// A sibling is listed under its supplier.
			want = append(want, fmt.Sprintf("%s %s ok %x", p.AllocID, strings.Replace(p.Name, sibling, supplier, 1), p.pair.Leaf.SerialNumber.Bytes()))
		}
	}
	slices.Sort(want)
	cluster.Eventually(t, "status on "+client.Name+" to list every task as ok", func() error {
		cmd := client.Command(t, binary, "status", "-json", "-state-dir", client.StateDir)
		var warnings strings.Builder
		cmd.Stderr = &warnings
		out, err := cmd.Output()
		if err != nil {
			return fmt.Errorf("%w: %s%s", err, out, warnings.String())
		}
		var report struct {
			PluginRunning bool `json:"plugin_running"`
			Certificates  []struct {
				AllocID             string `json:"alloc_id"`
				Task, State, Serial string
			}
		}
		testkit.Must(t, json.Unmarshal(out, &report))
		var got []string
		for _, c := range report.Certificates {
			got = append(got, fmt.Sprintf("%s %s %s %s", c.AllocID, c.Task, c.State, strings.ReplaceAll(c.Serial, ":", "")))
		}
		slices.Sort(got)
		if !report.PluginRunning || !slices.Equal(got, want) || !strings.Contains(warnings.String(), "to finish an upgrade") {
			return fmt.Errorf("it printed %s%s\nwant a running plugin of another version, and %q", out, warnings.String(), want)
		}
		return nil
	})
}

func (f *fleet) stopJobs(t *testing.T) {
	t.Helper()
	for _, job := range f.jobs {
		job.Stop(t)
	}
	for _, p := range f.programs {
		p.wantCleanEnd(t)
	}
}

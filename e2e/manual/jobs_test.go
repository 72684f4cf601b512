package manual

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"testing"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// job is a batch job with one leaf task, named "task". It has a restart attempt
// to spare, so a refusal that is not final shows.
type job struct {
	id        string // default a unique one
	namespace string
	service   string // default "web"
	script    string // for sh; without one the task only supplies files
	config    string // more of its config block
	task      string // more of its task block
	group     string // more of its group
	more      string // more of the job
}

func (j job) hcl() string {
	if j.script != "" {
		j.config += fmt.Sprintf("\ncommand = \"/bin/sh\"\nargs = [\"-c\", %s]", hclString(j.script))
		if !strings.Contains(j.config, "change_mode") {
			j.config += "\nchange_mode = \"noop\""
		}
	}
	return fmt.Sprintf(`
job %q {
  namespace = %q
  type      = "batch"
  %s
  group "group" {
    restart {
      attempts = 1
      delay    = "1s"
      mode     = "fail"
    }
    reschedule { attempts = 0 }
    %s
    task "task" {
      driver = "leaf"
      %s
      config {
        service = %q
        %s
      }
    }
  }
}`, cmp.Or(j.id, uniqueName("job")), cmp.Or(j.namespace, "default"), j.more, j.group, j.task, cmp.Or(j.service, "web"), j.config)
}

func hclString(text string) string {
	return strings.NewReplacer("%{", "%%{", "${", "$${").Replace(fmt.Sprintf("%q", text))
}

func (j job) run(t *testing.T, n node) *cluster.Task {
	t.Helper()
	return n.run(t, j.hcl()).Task(t, "task")
}

// start is run for a task that keeps running.
func (j job) start(t *testing.T, n node) *cluster.Task {
	t.Helper()
	task := j.run(t, n)
	task.WaitRunning(t)
	return task
}

// inGroup completes a page's tasks to a job.
func inGroup(tasks ...string) string {
	return fmt.Sprintf("job %q {\ngroup \"group\" {\n%s\n}\n}", uniqueName("job"), strings.Join(tasks, "\n"))
}

// rawExec is a task of that driver, which runs a script.
func rawExec(name, script string) string {
	return fmt.Sprintf("task %q {\ndriver = \"raw_exec\"\nconfig {\ncommand = \"/bin/sh\"\nargs = [\"-c\", %s]\n}\n}", name, hclString(script))
}

const sidecar = "lifecycle {\nhook = \"prestart\"\nsidecar = true\n}\n"

// idle is the end of a script that waits, and runs its traps at once.
const idle = "sleep 100000 & while :; do wait $!; done"

func addNamespace(t *testing.T, c *cluster.Cluster, name string) {
	t.Helper()
	_, err := c.Nomad.Namespaces().Register(&nomad.Namespace{Name: name}, nil)
	testkit.Must(t, err)
}

// wantOutput waits until the task has printed exactly this.
func wantOutput(t *testing.T, task *cluster.Task, want string) {
	t.Helper()
	cluster.Eventually(t, "the output of task "+task.Name, func() error {
		got := task.Stdout()
		if got == want {
			return nil
		}
		err := fmt.Errorf("it is\n%swant\n%s", got, want)
		if !strings.HasPrefix(want, got) || task.State(t).Failed {
			return cluster.GiveUp(err)
		}
		return err
	})
}

const pluginDenied = "the plugin's Consul token lacks service:write"

// wantRefusal checks that the task failed for good without starting, and returns
// the event that says why.
func wantRefusal(t *testing.T, task *cluster.Task, phrases ...string) string {
	t.Helper()
	state := task.WaitState(t, "to be refused", func(s *nomad.TaskState) bool { return s.Failed || !s.StartedAt.IsZero() })
	var reasons []string
	for _, event := range state.Events {
		switch event.Type {
		case nomad.TaskStarted:
			t.Fatalf("the task started, want it refused with %q", phrases)
		case nomad.TaskDriverFailure, nomad.TaskFailedValidation, "Task hook failed":
			reasons = append(reasons, event.DisplayMessage)
		}
	}
	// A refusal of the plugin's token is not the job's mistake, so Nomad tries once more.
	attempts := 1
	if slices.Contains(phrases, pluginDenied) {
		attempts = 2
	}
	if len(reasons) != attempts {
		t.Fatalf("the task's failures are %q, want %d with %q", reasons, attempts, phrases)
	}
	testkit.Must(t, missing(reasons[0], phrases...))
	return reasons[0]
}

// outcome is a job that is refused with a phrase, or starts if there is none.
type outcome struct {
	job
	refusal string
}

// wantOutcomes submits all the jobs before it waits for any.
func wantOutcomes(t *testing.T, n node, cases map[string]outcome) {
	t.Helper()
	jobs := map[string]*cluster.Job{}
	for name, c := range cases {
		c.task += "\nlogs { disabled = true }" // spares a process
		jobs[name] = n.run(t, c.hcl())
	}
	for name, c := range cases {
		t.Run(name, func(t *testing.T) {
			if task := jobs[name].Task(t, "task"); c.refusal != "" {
				wantRefusal(t, task, c.refusal)
			} else {
				wantCertificate(t, task, cmp.Or(c.service, "web"))
			}
		})
	}
}

func wantCertificate(t *testing.T, task *cluster.Task, service string) {
	t.Helper()
	task.WaitEvent(t, "Started")
	if id := task.Certificate(t).Leaf.URIs[0].String(); !strings.HasSuffix(id, "/svc/"+service) {
		t.Errorf("the task holds %s, want the service %s", id, service)
	}
}

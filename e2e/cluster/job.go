package cluster

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// Job is a registered job. It is purged when the test that ran it ends, after
// its events and logs are printed if that test failed.
type Job struct {
	ID, Namespace string

	cluster *Cluster
}

// Run registers a job from its HCL, with variables given as "name=value".
func (c *Cluster) Run(t TB, hcl string, vars ...string) *Job {
	t.Helper()
	return c.Submit(t, c.Parse(t, hcl, vars...))
}

// RunFile is Run for a job file.
func (c *Cluster) RunFile(t TB, path string, vars ...string) *Job {
	t.Helper()
	hcl, err := os.ReadFile(path)
	testkit.Must(t, err)
	return c.Run(t, string(hcl), vars...)
}

// Parse reads a job, for a caller that changes it before Submit.
func (c *Cluster) Parse(t TB, hcl string, vars ...string) *nomad.Job {
	t.Helper()
	hcl = c.expand(hcl)
	if len(vars) == 0 {
		job, err := c.Nomad.Jobs().ParseHCL(hcl, false)
		if err != nil {
			t.Fatalf("parse job: %v\n%s", err, hcl)
		}
		return job
	}
	// Before Nomad 1.6 only the command takes variables.
	args := []string{"job", "run", "-output"}
	for _, v := range vars {
		args = append(args, "-var", c.expand(v))
	}
	out := c.NomadCLI(t, append(args, c.WriteFile(t, "jobs/"+newUUID()+".hcl", hcl))...)
	var parsed struct{ Job *nomad.Job }
	testkit.Must(t, json.Unmarshal([]byte(out), &parsed))
	return parsed.Job
}

// Submit registers a parsed job.
func (c *Cluster) Submit(t TB, spec *nomad.Job) *Job {
	t.Helper()
	if len(spec.Datacenters) == 0 {
		spec.Datacenters = []string{"dc1"} // required before Nomad 1.5
	}
	acceptAnyConsul(spec)
	namespace := nomad.DefaultNamespace
	if spec.Namespace != nil {
		namespace = cmp.Or(*spec.Namespace, namespace)
	}
	if _, _, err := c.Nomad.Jobs().Register(spec, &nomad.WriteOptions{Namespace: namespace}); err != nil {
		t.Fatalf("register job %s: %v", *spec.ID, err)
	}
	return c.Adopt(t, namespace, *spec.ID)
}

// Adopt returns a job that Nomad has registered itself, such as a dispatched one.
func (c *Cluster) Adopt(t TB, namespace, id string) *Job {
	j := &Job{ID: id, Namespace: namespace, cluster: c}
	t.Cleanup(func() {
		if t.Failed() {
			j.printTasks(t)
		}
		_ = c.Purge(namespace, id) // the test may have ended the server
	})
	return j
}

// Purge removes a job once the scheduler has finished with it. A Nomad 1.11.3 server
// crashes if a job goes while a plan for it is being applied.
func (c *Cluster) Purge(namespace, id string) error {
	scheduling := func(eval *nomad.Evaluation) bool {
		return eval.Status == nomad.EvalStatusPending && eval.WaitUntil.Before(time.Now())
	}
	var err error
	wait.Poll(Scale(5*time.Second), func() bool {
		var evals []*nomad.Evaluation
		evals, _, err = c.Nomad.Jobs().Evaluations(id, &nomad.QueryOptions{Namespace: namespace})
		return err != nil || !slices.ContainsFunc(evals, scheduling)
	})
	if err != nil {
		return err
	}
	_, _, err = c.Nomad.Jobs().Deregister(id, true, &nomad.WriteOptions{Namespace: namespace})
	return err
}

// Force launches a periodic job now, and returns the launch.
func (j *Job) Force(t TB) *Job {
	t.Helper()
	id, _, err := j.cluster.Nomad.Jobs().PeriodicForce(j.ID, j.writeOptions())
	testkit.Must(t, err)
	// Nomad names a launch by its second, so another one in this second would be the same job.
	launched := time.Now().Unix()
	Until(t, "the next second", func() bool { return time.Now().Unix() > launched })
	eval, _, err := j.cluster.Nomad.Evaluations().Info(id, j.queryOptions())
	testkit.Must(t, err)
	return j.cluster.Adopt(t, j.Namespace, eval.JobID)
}

// acceptAnyConsul keeps Nomad from adding its own constraint, on Consul 1.8, to
// each group or task that has a Consul service.
func acceptAnyConsul(spec *nomad.Job) {
	anyVersion := nomad.NewConstraint("${attr.consul.version}", "is_set", "")
	inConsul := func(s *nomad.Service) bool { return s.Provider != "nomad" }
	for _, group := range spec.TaskGroups {
		needed := slices.ContainsFunc(group.Services, inConsul)
		for _, task := range group.Tasks {
			if slices.ContainsFunc(task.Services, inConsul) {
				task.Constrain(anyVersion)
				needed = true
			}
		}
		if needed {
			group.Constrain(anyVersion)
		}
	}
}

func (j *Job) writeOptions() *nomad.WriteOptions { return &nomad.WriteOptions{Namespace: j.Namespace} }
func (j *Job) queryOptions() *nomad.QueryOptions { return &nomad.QueryOptions{Namespace: j.Namespace} }

// allocations lists the job's allocations, newest first.
func (j *Job) allocations() ([]*nomad.AllocationListStub, error) {
	allocs, _, err := j.cluster.Nomad.Jobs().Allocations(j.ID, false, j.queryOptions())
	slices.SortStableFunc(allocs, func(a, b *nomad.AllocationListStub) int {
		return cmp.Or(cmp.Compare(b.CreateIndex, a.CreateIndex), cmp.Compare(a.Name, b.Name))
	})
	return allocs, err
}

// Task waits until a client has received the named task, and returns it in its
// newest allocation.
func (j *Job) Task(t TB, name string) *Task {
	t.Helper()
	return j.Tasks(t, name, 1)[0]
}

// Replacement waits until the task has a newer allocation than old, and returns it there.
func (j *Job) Replacement(t TB, old *Task) (next *Task) {
	t.Helper()
	Eventually(t, "a new allocation of job "+j.ID, func() error {
		if next = j.Task(t, old.Name); next.AllocID == old.AllocID {
			return errors.New("there is none")
		}
		return nil
	})
	return next
}

// Tasks is Task for the newest count allocations.
func (j *Job) Tasks(t TB, name string, count int) (tasks []*Task) {
	t.Helper()
	Eventually(t, fmt.Sprintf("%d of task %s in job %s", count, name, j.ID), func() error {
		allocs, err := j.allocations()
		if err != nil {
			return err
		}
		tasks = nil
		for _, alloc := range allocs {
			if alloc.TaskStates[name] != nil && alloc.DesiredStatus == nomad.AllocDesiredStatusRun {
				tasks = append(tasks, j.task(alloc, name))
			}
		}
		if len(tasks) < count {
			return fmt.Errorf("found %d", len(tasks))
		}
		return nil
	})
	return tasks[:count]
}

func (j *Job) task(alloc *nomad.AllocationListStub, name string) *Task {
	task := &Task{Name: name, AllocID: alloc.ID, job: j}
	task.AllocDir = filepath.Join(j.cluster.Dir, alloc.NodeName, "data", "alloc", alloc.ID)
	j.cluster.clientsMu.Lock()
	defer j.cluster.clientsMu.Unlock()
	for _, client := range j.cluster.Clients {
		if client.Name == alloc.NodeName {
			task.Client = client
		}
	}
	return task
}

// Stop stops the job, and waits until its tasks have ended.
func (j *Job) Stop(t TB) {
	t.Helper()
	_, _, err := j.cluster.Nomad.Jobs().Deregister(j.ID, false, j.writeOptions())
	testkit.Must(t, err)
	Eventually(t, "job "+j.ID+" to stop", func() error {
		allocs, err := j.allocations()
		for _, alloc := range allocs {
			if s := alloc.ClientStatus; s == nomad.AllocClientStatusPending || s == nomad.AllocClientStatusRunning {
				err = errors.Join(err, fmt.Errorf("allocation %s is %s", alloc.ID, s))
			}
		}
		return err
	})
}

func (j *Job) printTasks(t TB) {
	const mostAllocations = 5
	allocs, err := j.allocations()
	if err != nil {
		t.Logf("--- job %s: %v", j.ID, err)
		return
	}
	evals, _, _ := j.cluster.Nomad.Jobs().Evaluations(j.ID, j.queryOptions())
	for _, eval := range evals {
		for group, m := range eval.FailedTGAllocs {
			t.Logf("--- job %s: group %s was not placed: filtered %v, exhausted %v",
				j.ID, group, m.ConstraintFiltered, m.DimensionExhausted)
		}
	}
	for _, alloc := range allocs[:min(len(allocs), mostAllocations)] {
		for name, state := range alloc.TaskStates {
			task := j.task(alloc, name)
			t.Logf("--- job %s, allocation %.8s, task %s: %s\n%s\nstdout:\n%s\nstderr:\n%s",
				j.ID, alloc.ID, name, state.State, describeEvents(state.Events),
				tail(task.Stdout(), 20), tail(task.Stderr(), 20))
		}
	}
}

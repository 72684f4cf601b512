package driver

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"
	"pgregory.net/rapid"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/vm"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/cgroup"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// sleeper is a task of two processes, one of them detached. In a guest, and
// only there, it has cgroups.
func (n *client) sleeper() TaskSpec {
	spec := n.spec(script("setsid sleep 1000 & exec sleep 1000", nil))
	spec.Env["TEST_TASK"] = spec.AllocID
	if vm.Inside() {
		spec.Resources = Resources{MemoryMB: 64, CgroupPath: "/sys/fs/cgroup/cpuset/nomad/share"}
		if cgroup.Detect() == cgroup.V2 {
			spec.Resources.CgroupPath = "/sys/fs/cgroup/nomad.slice/" + spec.AllocID + ".main.scope"
		}
	}
	return spec
}

func processesWith(file, text string) (pids []string) {
	paths, _ := filepath.Glob("/proc/[0-9]*/" + file)
	for _, path := range paths {
		if content, _ := os.ReadFile(path); bytes.Contains(content, []byte(text)) {
			pids = append(pids, filepath.Base(filepath.Dir(path)))
		}
	}
	return pids
}

func sleepers(spec TaskSpec) []string { return processesWith("environ", "TEST_TASK="+spec.AllocID) }

func waitSleepers(t testing.TB, spec TaskSpec, count int) (pids []string) {
	t.Helper()
	eventually(t, func() error {
		pids = sleepers(spec)
		// By name, since setsid's arguments are the same, and a process shows no environment during its exec.
		asleep := processesWith("comm", "sleep\n")
		if len(pids) != count || slices.ContainsFunc(pids, func(pid string) bool { return !slices.Contains(asleep, pid) }) {
			return fmt.Errorf("the task has processes %v, want %d asleep", pids, count)
		}
		return nil
	})
	return pids
}

// modelTask is what Nomad believes of one task.
type modelTask struct {
	spec   TaskSpec
	handle Handle
	starts int
	// pids is empty unless the task runs.
	pids []string
}

// exitAfter gives, for each call that ends a task, the code that it causes.
var exitAfter = map[string]int{"stop": 143, "signal": 138, "destroy": 137, "start": 137}

// race makes the calls all at once. All but "start" name the task's present
// start, and must leave the next one alone.
func (m *modelTask) race(t *rapid.T, n *client, calls []string) {
	ctx, cancel := context.WithTimeout(context.Background(), deadline)
	defer cancel()
	old, next := m.handle, m.spec
	next.ID = fmt.Sprintf("%s/main/%d", m.spec.AllocID, m.starts+1)
	var codes []int
	for _, call := range calls {
		if code, ends := exitAfter[call]; ends {
			codes = append(codes, code)
		}
	}
	running, _ := n.tasks.get(old.TaskID)
	undisturbed := len(m.pids) > 0 && len(codes) == 0

	errs := make([]error, len(calls))
	var all sync.WaitGroup
	for i, call := range calls {
		all.Go(func() {
			var err error
			mayFail := !undisturbed
			switch call {
			case "start":
				m.handle, err = n.Start(ctx, next)
				mayFail = false
			case "stop":
				err, mayFail = n.Stop(ctx, old.TaskID, time.Hour, "SIGTERM"), false
			case "destroy":
				err, mayFail = n.Destroy(old.TaskID, true), false
			case "signal":
				err = n.Signal(old.TaskID, "usr1")
			case "harmless signal":
				err = n.Signal(old.TaskID, "SIGWINCH")
			case "recover":
				err = n.Recover(old)
			case "exec":
				_, err = n.Exec(ctx, old.TaskID, Session{Command: []string{"true"}})
			}
			if err != nil && (!mayFail || errors.Is(err, context.DeadlineExceeded)) {
				errs[i] = fmt.Errorf("%s: %w", call, err)
			}
		})
	}
	all.Wait()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}

	if len(m.pids) > 0 && !undisturbed {
		if err := n.awaitDone(ctx, running); err != nil || running.exit.Err != nil || !slices.Contains(codes, running.exit.Code) {
			t.Fatalf("the task ended with %+v (%v), want one of the codes %v", running.exit, err, codes)
		}
		m.pids = nil
	}
	if slices.Contains(calls, "start") {
		m.starts++
		m.pids = waitSleepers(n.t, m.spec, 2)
	}
}

func TestLifecycleUnderConcurrentCalls(t *testing.T) {
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": "8", "rapid.steps": "20", "rapid.nofailfile": "true"} {
		if f := flag.Lookup(name); f.Value.String() == f.DefValue {
			testkit.Must(t, f.Value.Set(value))
			defer func() { testkit.Must(t, f.Value.Set(f.DefValue)) }()
		}
	}
	goroutines, descriptors := goleak.IgnoreCurrent(), openDescriptors()
	var allocs []string
	t.Run("calls", func(t *testing.T) {
		n := newClient(t, nil)
		rapid.Check(t, func(rt *rapid.T) {
			tasks := []*modelTask{{spec: n.sleeper()}, {spec: n.sleeper()}}
			for _, m := range tasks {
				allocs = append(allocs, m.spec.AllocID)
				m.race(rt, n, []string{"start"})
				defer func() { testkit.Must(t, n.Destroy(m.handle.TaskID, true)) }()
			}
			rt.Repeat(lifecycleActions(n, tasks))
		})
		// With the plugin still running, as it would be.
		for _, id := range allocs {
			cgroups, _ := filepath.Glob("/sys/fs/cgroup/*/" + id + "*")
			v1, _ := filepath.Glob("/sys/fs/cgroup/*/nomad/" + id + "*")
			if left := slices.Concat(cgroups, v1, processesWith("environ", id), processesWith("cmdline", id)); len(left) > 0 {
				t.Errorf("left behind: %v", left)
			}
		}
		if zombies := processesWith("stat", "(leaf-shim) Z "+strconv.Itoa(os.Getpid())+" "); len(zombies) > 0 {
			t.Errorf("shims %v were not reaped", zombies)
		}
	})
	goleak.VerifyNone(t, goroutines)
	for _, open := range openDescriptors() {
		if !slices.Contains(descriptors, open) {
			t.Errorf("descriptor %s is left open", open)
		}
	}
}

func lifecycleActions(n *client, tasks []*modelTask) map[string]func(*rapid.T) {
	calls := rapid.SampledFrom([]string{"start", "recover", "exec", "harmless signal", "stop", "signal", "destroy"})
	return map[string]func(*rapid.T){
		"calls": func(t *rapid.T) {
			m := tasks[rapid.IntRange(0, len(tasks)-1).Draw(t, "task")]
			m.race(t, n, rapid.SliceOfNDistinct(calls, 1, 5, rapid.ID).Draw(t, "calls"))
		},
		"new plugin": func(t *rapid.T) {
			n.launch(nil)
			for _, m := range tasks {
				if err := n.Recover(m.handle); err != nil {
					t.Fatalf("recover: %v", err)
				}
			}
		},
		"": func(t *rapid.T) {
			for _, m := range tasks {
				if got := sleepers(m.spec); !slices.Equal(got, m.pids) {
					t.Fatalf("the task has processes %v, want %v", got, m.pids)
				}
				if status, err := n.Inspect(m.handle.TaskID); len(m.pids) > 0 && (err != nil || status.Exit != nil) {
					t.Fatalf("a running task has the status %+v, %v", status, err)
				}
			}
		},
	}
}

// openDescriptors leaves out those of Go's poller, which it opens once and keeps.
func openDescriptors() (open []string) {
	paths, _ := filepath.Glob("/proc/self/fd/*")
	for _, path := range paths {
		if target, err := os.Readlink(path); err == nil && !strings.HasPrefix(target, "anon_inode:[event") {
			open = append(open, filepath.Base(path)+" "+target)
		}
	}
	return open
}

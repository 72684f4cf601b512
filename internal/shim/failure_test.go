package shim

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/proc"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/protocol"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/sandbox"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/kernelfile"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// TestBlockedProgramNamesTheFix has the mistakes in command itself.
func TestMistakesInTheJobAreJobErrors(t *testing.T) {
	t.Parallel()
	for want, change := range map[string]func(*task){
		"no command": func(k *task) { k.spec.Command = "" },
		"too long":   func(k *task) { k.spec.Args = []string{strings.Repeat("x", 1<<20)} },
		"exceed":     func(k *task) { k.spec.Args = []string{strings.Repeat("x", protocol.MaxMessage)} },
		"NUL":        func(k *task) { k.spec.Env["ODD"] = "a\x00b" },
		"not found":  func(k *task) { k.spec.Command = "/" + strings.Repeat("x", 5000) },
		"work_dir":   func(k *task) { k.spec.WorkDir = "/etc/passwd" },
		"IP address": func(k *task) { k.spec.DNS = &sandbox.DNS{Servers: []string{"dns.example.test"}} },
		"unveil":     func(k *task) { k.spec.Unveil = []sandbox.Unveil{{Path: "/" + strings.Repeat("x", 300), Read: true}} },
	} {
		k := newTask(t, idle)
		change(k)
		k.requireRefusal(want)
	}
}

func TestTroubleOnTheNodeIsNoJobError(t *testing.T) {
	t.Parallel()
	t.Run("program being written", func(t *testing.T) {
		k := newTask(t, "")
		k.spec.Command = "run.sh"
		writeFile(t, k.path("local/run.sh"), "#!/bin/sh\n", 0o755)
		f, err := os.OpenFile(k.path("local/run.sh"), os.O_WRONLY, 0)
		testkit.Must(t, err)
		defer f.Close()
		k.requireNodeError("text file busy")
	})
	t.Run("no log pipe", func(t *testing.T) {
		k := newTask(t, idle)
		testkit.Must(t, os.Remove(k.spec.StdoutPath))
		k.requireNodeError("log pipe")
	})
	if os.Geteuid() != 0 {
		return
	}
	t.Run("full state_dir", func(t *testing.T) {
		k := newTask(t, idle)
		testkit.Must(t, os.MkdirAll(filepath.Dir(k.dir), 0o700))
		testkit.Must(t, unix.Mount("tmpfs", filepath.Dir(k.dir), "tmpfs", 0, "size=4k"))
		defer func() { testkit.Must(t, unix.Unmount(filepath.Dir(k.dir), unix.MNT_DETACH)) }()
		k.requireNodeError("no space left")
	})
	t.Run("no more processes", func(t *testing.T) {
		k := newTask(t, idle)
		newTask(t, idle).start() // the kernel allows a user's first process whatever the limit
		if got := k.startLimited(unix.RLIMIT_NPROC, 0); !strings.HasPrefix(got, "node: ") || !strings.Contains(got, "temporarily unavailable") {
			t.Errorf("got %q, want the node's error EAGAIN", got)
		}
	})
}

// Each limit makes another step fail, in the plugin or in the shim.
func TestLackOfDescriptorsIsNeverAJobError(t *testing.T) {
	t.Parallel()
	k := newTask(t, "")
	k.spec.Command, k.spec.Args, k.spec.StdoutPath, k.spec.StderrPath = "true", nil, os.DevNull, os.DevNull
	for limit := 4; ; limit += 1 + limit/24 {
		got := k.startLimited(unix.RLIMIT_NOFILE, limit)
		if got == "started" && limit > 4 {
			return
		}
		if !strings.HasPrefix(got, "node: ") || limit > 1000 {
			t.Fatalf("with %d descriptors: %s", limit, got)
		}
	}
}

// startLimited starts the task from a plugin process with a lowered resource limit.
func (k *task) startLimited(resource, limit int) string {
	k.t.Helper()
	return k.inPlugin(k.spec, "start-limited", k.dir, strconv.Itoa(resource), strconv.Itoa(limit))
}

// inPlugin runs a probe in a process of its own, and returns what it prints.
func (k *task) inPlugin(input any, args ...string) string {
	k.t.Helper()
	data, err := json.Marshal(input)
	testkit.Must(k.t, err)
	plugin := exec.CommandContext(bounded(k.t), "/proc/self/exe", append([]string{"probe"}, args...)...)
	plugin.Stdin = bytes.NewReader(data)
	out, _ := plugin.CombinedOutput()
	return strings.TrimSpace(string(out))
}

func probeStartLimited(args []string) error {
	var spec Spec
	if err := json.NewDecoder(os.Stdin).Decode(&spec); err != nil {
		return err
	}
	resource, _ := strconv.Atoi(args[1])
	limit, _ := strconv.ParseUint(args[2], 10, 64)
	time.Sleep(time.Nanosecond) // has the runtime open its poller, as it has in a plugin
	if err := unix.Setrlimit(resource, &unix.Rlimit{Cur: limit, Max: limit}); err != nil {
		return err
	}
	switch _, err := forkAndStart(context.Background(), args[0], spec); {
	case err == nil:
		fmt.Println("started")
	case errfix.IsJobError(err):
		fmt.Println("job:", err)
	default:
		fmt.Println("node:", err)
	}
	return nil
}

func TestLackOfDescriptorsIsNoProofOfDeath(t *testing.T) {
	t.Parallel()
	k := newTask(t, exitsOnUSR1)
	p := k.startReady()
	equal(t, "what the plugin saw of a running task", k.inPlugin(p.Ref(), "attach-starved", k.dir), "runs")
	allowed(t, p, "true")

	endBehindOurBack(t, k, p)
	equal(t, "what the plugin saw of an ended task", k.inPlugin(p.Ref(), "attach-starved", k.dir), "ended with 23")
}

// probeAttachStarved attaches to a shim while it can open nothing, and a little later can again.
func probeAttachStarved(dir string) error {
	var ref Ref
	if err := json.NewDecoder(os.Stdin).Decode(&ref); err != nil {
		return err
	}
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &limit); err != nil {
		return err
	}
	time.Sleep(time.Nanosecond) // has the runtime open its poller, as it has in a plugin
	if err := unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Max: limit.Max}); err != nil {
		return err
	}
	p := follow(protocol.Dir(dir), ref)
	ctx, cancel := context.WithTimeout(context.Background(), 300*time.Millisecond)
	defer cancel()
	if exit, err := p.Wait(ctx); err == nil {
		return fmt.Errorf("took the task for ended: %+v", exit)
	}
	if _, err := p.Usage(new(kernelfile.Reader)); errors.Is(err, ErrNotRunning) {
		return err
	}
	if err := unix.Setrlimit(unix.RLIMIT_NOFILE, &limit); err != nil {
		return err
	}
	if p.Signal(context.Background(), unix.SIGWINCH) == nil {
		fmt.Println("runs")
		return nil
	}
	exit, err := p.Wait(context.Background())
	fmt.Println("ended with", exit.Code)
	return err
}

func TestHungMountHoldsUpNeitherAStartNorARunningTask(t *testing.T) {
	testkit.NeedRoot(t, "to mount")
	t.Parallel()
	hung := hostDir(t) + "/hung"
	testkit.MountHung(t, hung)
	var starts sync.WaitGroup
	defer starts.Wait()
	for want, change := range map[string]func(*task){
		"open the unveiled path " + hung: func(k *task) { k.unveil(hung + "/data") },
		"open work_dir":                  func(k *task) { k.spec.Landlock, k.spec.WorkDir = false, hung+"/data" },
		"find program":                   func(k *task) { k.spec.Landlock, k.spec.Command = false, hung+"/tool" },
	} {
		k := newTask(t, idle)
		change(k)
		starts.Go(func() {
			waiting, err := Fork(k.spec.AllocID, k.spec.AllocDir, k.spec.Task)
			testkit.Must(t, err)
			_, err = waiting.start(bounded(t), k.dir, k.spec, 8*time.Second)
			if err == nil || errfix.IsJobError(err) || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), "hung mount") {
				t.Errorf("got %v, want the node's error with %q", err, want)
			}
			equal(t, "the number of processes left", len(k.processes()), 0)
		})
	}

	k := newTask(t, exitsOnUSR1)
	k.spec.Landlock = false
	p := k.startReady()
	if _, err := p.Exec(bounded(t), Session{Command: []string{hung + "/tool"}}); err == nil || !strings.Contains(err.Error(), "hung mount") {
		t.Errorf("got %v, want an error that suspects a hung mount", err)
	}
	if _, err := p.Exec(bounded(t), Session{Command: []string{"true"}, TTY: true}); err == nil || !strings.Contains(err.Error(), "hung mount") {
		t.Errorf("got %v, want an error that suspects a hung mount", err)
	}
	testkit.Must(t, p.Signal(bounded(t), unix.SIGUSR1))
	equal(t, "exit code", waitExit(t, p).Code, 23)
}

func forkAndStart(ctx context.Context, dir string, spec Spec) (*Process, error) {
	waiting, err := Fork(spec.AllocID, spec.AllocDir, spec.Task)
	if err != nil {
		return nil, err
	}
	return waiting.Start(ctx, dir, spec)
}

func TestAbandonedShimLeavesNoProcess(t *testing.T) {
	waiting, err := Fork("alloc", t.TempDir(), "task")
	testkit.Must(t, err)
	waiting.Abandon()
	if state := proc.StateOf(waiting.ref.PID, waiting.ref.StartTime); state != proc.Gone {
		t.Errorf("its state is %d", state)
	}
}

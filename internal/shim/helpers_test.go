package shim

import (
	"bytes"
	"context"
	"crypto/rand"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/vm"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/cgroup"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/proc"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/sandbox"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/account"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

const (
	deadline = 90 * time.Second
	// idle is the end of a script that waits, and runs its traps at once.
	idle = "while :; do sleep 1000 & wait $!; done"
	// detached leaves processes in a new session, orphaned, and deaf to SIGTERM.
	detached = `setsid sleep 1000 & (sh -c 'trap "" TERM HUP; setsid sleep 1000 &' &); `
)

// task is an allocation laid out as Nomad lays one out, with one task in it.
// In a guest, and only there, it has cgroups.
type task struct {
	t      testing.TB
	base   string
	dir    string
	spec   Spec
	stdout *log
	stderr *log
}

func newTask(t testing.TB, script string) *task {
	t.Helper()
	base, err := os.MkdirTemp("", "leaf shim-")
	testkit.Must(t, err)
	t.Cleanup(func() { testkit.Must(t, os.RemoveAll(base)) })
	testkit.Must(t, os.Chmod(base, 0o755))
	return newTaskIn(t, base, script)
}

func newTaskIn(t testing.TB, base, script string) *task {
	t.Helper()
	id := strings.ToLower(rand.Text())
	k := &task{t: t, base: base, dir: filepath.Join(base, "state", id)}
	allocDir := filepath.Join(base, "data", "alloc", id)
	testkit.Must(t, os.MkdirAll(filepath.Join(base, "data"), 0o700))
	testkit.Must(t, os.MkdirAll(allocDir, 0o755))
	for _, dir := range []string{"alloc", "alloc/logs", "alloc/data", "web", "web/local", "web/secrets", "web/private", "web/tmp"} {
		testkit.Must(t, os.Mkdir(filepath.Join(allocDir, dir), 0o777))
		testkit.Must(t, os.Chmod(filepath.Join(allocDir, dir), 0o777))
	}
	self, err := os.Executable()
	testkit.Must(t, err)
	k.spec = Spec{
		AllocID: id, Command: "/bin/sh", Args: []string{"-c", script},
		Env: map[string]string{"PATH": "/usr/bin:/bin", "TEST_TASK": id, "SHARED": filepath.Join(allocDir, "alloc"), "SELF": self},
		Config: sandbox.Config{
			Task: "web", AllocDir: allocDir, User: account.User{Name: "tester", UID: uint32(os.Geteuid()), GID: uint32(os.Getegid())},
			Landlock: true, Unveil: []sandbox.Unveil{{Path: self, Read: true, Execute: true}}, Hide: []string{filepath.Join(base, "state")},
		},
	}
	if os.Geteuid() == 0 {
		k.spec.User.UID, k.spec.User.GID = 80001, 80001
	}
	if vm.Inside() {
		k.spec.Resources = cgroup.Resources{CPUShares: 100, MemoryMB: 256, CgroupPath: "/sys/fs/cgroup/cpuset/nomad/share"}
		if cgroup.Detect() == cgroup.V2 {
			k.spec.Resources.CgroupPath = "/sys/fs/cgroup/nomad.slice/share.slice/" + id + ".web.scope"
		}
	}
	k.collectLogs()
	t.Cleanup(func() {
		testkit.Must(t, Reap(k.dir))
		k.requireNothingRuns()
		if t.Failed() {
			t.Logf("stdout:\n%s\nstderr:\n%s", k.stdout, k.stderr)
		}
	})
	return k
}

func (k *task) path(name string) string { return filepath.Join(k.spec.AllocDir, "web", name) }

func (k *task) collectLogs() {
	logs := filepath.Join(k.spec.AllocDir, "alloc", "logs", rand.Text())
	k.spec.StdoutPath, k.spec.StderrPath = logs+".stdout.fifo", logs+".stderr.fifo"
	k.stdout, k.stderr = collect(k.t, k.spec.StdoutPath), collect(k.t, k.spec.StderrPath)
}

func (k *task) start() *Process {
	k.t.Helper()
	p, err := forkAndStart(bounded(k.t), k.dir, k.spec)
	testkit.Must(k.t, err)
	k.t.Cleanup(func() { testkit.Must(k.t, p.Destroy()) })
	return p
}

// startReady starts a script and waits for it to print "ready".
func (k *task) startReady() *Process {
	k.t.Helper()
	p := k.start()
	k.stdout.await(k.t, "ready", 1)
	return p
}

func (k *task) attach(ref Ref) *Process {
	k.t.Helper()
	p, err := Attach(k.dir, ref)
	testkit.Must(k.t, err)
	k.t.Cleanup(p.Detach)
	return p
}

// run runs the script to its end, which must be a success, and returns its output.
func (k *task) run() string {
	k.t.Helper()
	p := k.start()
	if exit := waitExit(k.t, p); exit.Code != 0 {
		k.t.Fatalf("task ended with %+v", exit)
	}
	testkit.Must(k.t, p.Destroy())
	<-k.stdout.closed
	return k.stdout.String()
}

// requireRefusal wants the start to fail as the job's own mistake.
func (k *task) requireRefusal(want ...string) {
	k.t.Helper()
	if err := k.failToStart(want...); !errfix.IsJobError(err) {
		k.t.Errorf("error %.200q does not blame the job", err)
	}
}

func (k *task) requireNodeError(want ...string) {
	k.t.Helper()
	if err := k.failToStart(want...); errfix.IsJobError(err) {
		k.t.Errorf("error %q blames the job", err)
	}
}

func (k *task) failToStart(want ...string) error {
	k.t.Helper()
	p, err := forkAndStart(bounded(k.t), k.dir, k.spec)
	if err == nil {
		k.t.Fatalf("the task started (%v), want an error with %q", p.Destroy(), want)
	}
	for _, text := range want {
		if !strings.Contains(err.Error(), text) {
			k.t.Errorf("error %q lacks %q", err, text)
		}
	}
	if _, err := os.Lstat(k.dir); err == nil {
		k.t.Error("the failed start left its directory")
	}
	k.requireNothingRuns()
	return err
}

// processes lists the task's processes and its shim, without the code under test.
func (k *task) processes() (pids []int) {
	paths, _ := filepath.Glob("/proc/[0-9]*")
	for _, path := range paths {
		environment, _ := os.ReadFile(path + "/environ")
		arguments, _ := os.ReadFile(path + "/cmdline")
		if bytes.Contains(environment, []byte("TEST_TASK="+k.spec.AllocID)) || bytes.Contains(arguments, []byte("shim\x00"+k.spec.AllocID)) {
			pid, _ := strconv.Atoi(filepath.Base(path))
			pids = append(pids, pid)
		}
	}
	return pids
}

// awaitSleepers waits until the task has n processes that run sleep.
func (k *task) awaitSleepers(n int) {
	k.t.Helper()
	eventually(k.t, strconv.Itoa(n)+" sleeping processes", func() bool {
		return n == len(slices.DeleteFunc(k.processes(), func(pid int) bool {
			arguments, _ := proc.Read(pid, "cmdline")
			return !strings.HasPrefix(arguments, "sleep\x00")
		}))
	})
}

func (k *task) requireNothingRuns() {
	k.t.Helper()
	eventually(k.t, "the end of all the task's processes", func() bool { return len(k.processes()) == 0 })
}

// log reads a pipe as Nomad's collector does: until the last writer closes it.
type log struct {
	mu     sync.Mutex
	text   strings.Builder
	closed chan struct{}
}

func collect(t testing.TB, path string) *log {
	testkit.Must(t, unix.Mkfifo(path, 0o600))
	pipe, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	testkit.Must(t, err)
	t.Cleanup(func() { _ = pipe.Close() })
	raw, err := pipe.SyscallConn()
	testkit.Must(t, err)
	l := &log{closed: make(chan struct{})}
	go func() {
		defer close(l.closed)
		// Before its first writer a pipe reads as ended, but does not poll so.
		_ = raw.Read(func(fd uintptr) bool {
			n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
			return n > 0
		})
		_, _ = io.Copy(l, pipe)
	}()
	return l
}

func (l *log) Write(data []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(data)
}

func (l *log) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

func (l *log) await(t testing.TB, text string, count int) {
	t.Helper()
	eventually(t, "output "+strconv.Quote(text), func() bool { return strings.Count(l.String(), text) >= count })
}

func eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	for end := time.Now().Add(deadline); !done(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(end) {
			t.Fatalf("timed out waiting for %s", what)
		}
	}
}

func bounded(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), deadline)
	t.Cleanup(cancel)
	return ctx
}

func waitExit(t testing.TB, p *Process) Exit {
	t.Helper()
	exit, err := p.Wait(bounded(t))
	testkit.Must(t, err)
	return exit
}

// inside runs a script in a running task, and returns its output and exit code.
func inside(t testing.TB, p *Process, script string) (string, int) {
	t.Helper()
	var out log
	exit, err := p.Exec(bounded(t), Session{Command: []string{"sh", "-c", script}, Stdout: &out, Stderr: &out})
	testkit.Must(t, err)
	return strings.TrimSpace(out.String()), exit.Code
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s is %#v, want %#v", what, got, want)
	}
}

func writeFile(t testing.TB, path, text string, mode os.FileMode) {
	t.Helper()
	testkit.Must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	// A concurrent fork must not inherit a script that is open for writing.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	testkit.Must(t, os.WriteFile(path, []byte(text), mode))
	testkit.Must(t, os.Chmod(path, mode))
}

func needGuest(t testing.TB) {
	t.Helper()
	if !strings.HasPrefix(t.Name(), "TestGuest") {
		t.Fatal("make test-guest runs only the tests named TestGuest*, so this one would never run")
	}
	if !vm.Inside() || os.Geteuid() != 0 {
		t.Skip("this test changes the machine, so it runs in a guest: make test-guest")
	}
}

package cluster

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"

	"github.com/prometheus/procfs"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// Process is an agent, or another program that ends with the cluster.
type Process struct {
	Name string
	Host Host
	Env  []string // added to a clean environment at the next start

	cluster *Cluster
	args    []string
	pid     atomic.Int64
	// bootIDFile is set once the process's host has rebooted.
	bootIDFile string
}

// Spawn starts a program on host, with the variables of Env. Its output goes to
// a log that is printed on failure.
func (c *Cluster) Spawn(t TB, name string, host Host, args ...string) *Process {
	t.Helper()
	p := c.newProcess(name, host, c.Env(), args...)
	p.Launch(t)
	return p
}

func (c *Cluster) newProcess(name string, host Host, env []string, args ...string) *Process {
	p := &Process{Name: name, Host: host, Env: env, cluster: c, args: args}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.processes = append(c.processes, p)
	return p
}

// Launch starts a stopped process again, and does not wait for it to be ready.
func (p *Process) Launch(t TB) {
	t.Helper()
	if p.Running() {
		t.Fatalf("%s is already running", p.Name)
	}
	args := p.wrap(p.args)
	path, err := exec.LookPath(args[0])
	testkit.Must(t, err)
	pid, err := p.cluster.keeper.spawn(spawnRequest{Path: path, Args: args, Env: environ(p.Env), Log: p.logPath()})
	if err != nil {
		t.Fatalf("start %s: %v", p.Name, err)
	}
	p.pid.Store(int64(pid))
}

// wrap makes a command line run on p's host, in its present boot.
func (p *Process) wrap(args []string) []string { return p.Host.wrap(withBootID(p.bootIDFile, args)) }

// PID returns the ID of the latest start.
func (p *Process) PID() int { return int(p.pid.Load()) }

// Running reports whether the latest start has yet to end.
func (p *Process) Running() bool {
	proc, err := procfs.NewProc(p.PID())
	if err != nil {
		return false
	}
	stat, err := proc.Stat()
	return err == nil && stat.PPID == p.cluster.keeper.cmd.Process.Pid
}

// Signal sends sig, such as SIGSTOP to freeze an agent.
func (p *Process) Signal(t TB, sig syscall.Signal) {
	t.Helper()
	if !p.Running() {
		t.Fatalf("cannot send %v to %s: it is not running", sig, p.Name)
	}
	testkit.Must(t, syscall.Kill(p.PID(), sig))
}

// Stop ends the process cleanly. An agent does not leave its cluster.
func (p *Process) Stop(t TB) {
	t.Helper()
	p.end(t, syscall.SIGTERM)
}

// Kill ends the process, and not its children, with SIGKILL.
func (p *Process) Kill(t TB) {
	t.Helper()
	p.end(t, syscall.SIGKILL)
}

func (p *Process) end(t TB, sig syscall.Signal) {
	t.Helper()
	p.Signal(t, sig)
	Eventually(t, p.Name+" to exit", func() error {
		if p.Running() {
			return errors.New("it is still running")
		}
		return nil
	})
}

// await is Eventually, but fails at once if the process has ended.
func (p *Process) await(t TB, what string, check func() error) {
	t.Helper()
	Eventually(t, p.Name+" "+what, func() error {
		if !p.Running() {
			return GiveUp(errors.New("it has exited"))
		}
		return check()
	})
}

// Log returns the output of every start so far.
func (p *Process) Log() string {
	log, _ := os.ReadFile(p.logPath()) // empty before the first start
	return string(log)
}

func (p *Process) logPath() string { return filepath.Join(p.cluster.Dir, p.Name+".log") }

// Command prepares a program to run on p's host, with the variables of
// Cluster.Env. It is killed after two minutes.
func (p *Process) Command(t TB, args ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(context.Background(), Scale(2*defaultTimeout))
	t.Cleanup(cancel)
	args = p.wrap(args)
	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	cmd.Env = environ(p.cluster.Env())
	return cmd
}

// environ returns our environment with extra in place of every variable that
// could lead an agent to a real cluster or a proxy. Later entries win.
func environ(extra []string) []string {
	env := slices.DeleteFunc(os.Environ(), func(entry string) bool {
		name, _, _ := strings.Cut(strings.ToUpper(entry), "=")
		product, _, _ := strings.Cut(name, "_")
		return product == "NOMAD" || product == "CONSUL" || product == "VAULT" || strings.HasSuffix(name, "_PROXY")
	})
	env = append(env, "CHECKPOINT_DISABLE=1")
	return (&exec.Cmd{Env: append(env, extra...)}).Environ()
}

// Processes lists the IDs of all that runs in the cluster: agents, plugins,
// shims and tasks.
func (c *Cluster) Processes(t TB) []int {
	t.Helper()
	all, err := descendants(c.keeper.cmd.Process.Pid)
	testkit.Must(t, err)
	pids := make([]int, len(all))
	for i, proc := range all {
		pids[i] = proc.PID
	}
	return pids
}

func (c *Cluster) allProcesses() []*Process {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.processes)
}

func (c *Cluster) printLogs(t TB) {
	for _, p := range c.allProcesses() {
		lines := 15
		if strings.HasPrefix(p.Name, "client") {
			lines = 60
		}
		t.Logf("--- end of %s's log (LEAF_E2E_LOGS=DIR saves whole logs)\n%s", p.Name, tail(p.Log(), lines))
	}
}

func (c *Cluster) saveLogs() {
	dir := os.Getenv("LEAF_E2E_LOGS")
	if dir == "" {
		return
	}
	dir = filepath.Join(dir, filepath.Base(c.Dir))
	err := os.MkdirAll(dir, 0o700)
	for _, p := range c.allProcesses() {
		err = errors.Join(err, os.WriteFile(filepath.Join(dir, p.Name+".log"), []byte(p.Log()), 0o600))
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "save the cluster's logs:", err)
	}
}

func tail(text string, n int) string {
	lines := strings.Split(strings.TrimSpace(text), "\n")
	return strings.Join(lines[max(0, len(lines)-n):], "\n")
}

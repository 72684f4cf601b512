package shim

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/cgroup"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/sandbox"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

// launch tells a new shim what to run. Both ends are the same build, so it is
// no part of the versioned protocol.
type launch struct {
	Dir     directory
	Ref     Ref
	Argv    []string
	Env     map[string]string
	WorkDir string
	// Logs are opened by the shim once it has these orders. Had it opened them
	// and then exited for want of orders, Nomad would read them no more.
	Logs    [2]string
	Sandbox sandbox.Config
}

// launchReport is a line from a new shim: a step that it is about to take or,
// without one, the result.
type launchReport struct {
	Step string `json:"step,omitempty"`
	reply
}

// startTimeout bounds a shim's start. Nomad never cancels one, and a client's
// shutdown waits for it.
const startTimeout = 30 * time.Second

// Start runs a task's process under a new shim, which keeps its files in dir.
// If it fails it leaves nothing behind. If the caller dies at any point,
// Reap(dir) ends whatever had started:
//
//  1. The shim is started, and waits. It exits if we do.
//  2. Its identity and its cgroups' names are written to dir.
//  3. The cgroups are made.
//  4. Only now is the shim told what to run.
func Start(ctx context.Context, dir string, spec Spec) (*Process, error) {
	return start(ctx, dir, spec, startTimeout)
}

func start(ctx context.Context, dir string, spec Spec, timeout time.Duration) (*Process, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return nil, err
	}
	if err := Reap(dir); err != nil {
		return nil, err
	}
	ref := Ref{Protocol: protocolVersion}
	if ref.BootID, err = ReadBootID(); err != nil {
		return nil, err
	}
	if ref.Cgroup, err = cgroup.Locate(spec.AllocID, spec.Task, spec.Resources); err != nil {
		return nil, err
	}
	c, err := spawn(spec, &ref)
	if err != nil {
		return nil, err
	}
	err = instruct(ctx, c, directory(dir), ref, withReachablePaths(spec), timeout)
	_ = c.Close() // it has said all that it will
	if err != nil {
		return nil, errors.Join(err, ref.destroy(), os.RemoveAll(dir))
	}
	return follow(directory(dir), ref), nil
}

// spawn starts a shim and completes ref.
func spawn(spec Spec, ref *Ref) (*conn, error) {
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer null.Close()
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("make a socket for the shim: %w", err)
	}
	theirs := os.NewFile(uintptr(pair[1]), "launch")
	defer theirs.Close()
	c, err := connFromFile(os.NewFile(uintptr(pair[0]), "launch"))
	if err != nil {
		return nil, err
	}
	attr := &syscall.ProcAttr{
		Dir: "/", Env: runtimeSettings(), Sys: &syscall.SysProcAttr{Setsid: true},
		Files: []uintptr{null.Fd(), null.Fd(), null.Fd(), launchFD: theirs.Fd()},
	}
	// By this path the shim is our own build, even after an upgrade replaced the file.
	ref.PID, err = syscall.ForkExec("/proc/self/exe", []string{programName, shimArgument, spec.AllocID + "/" + spec.Task}, attr)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("start the shim: %w", err), c.Close())
	}
	stat, err := readStat(ref.PID)
	if err != nil {
		_ = c.Close() // which ends the shim
		_, _ = unix.Wait4(ref.PID, nil, 0, nil)
		return nil, fmt.Errorf("identify the shim: %w", err)
	}
	ref.StartTime = stat.startTime
	return c, nil
}

// runtimeSettings is the shim's whole environment. It keeps Go's runtime small
// and asleep: the shim collects its garbage after a request, not on a timer.
func runtimeSettings() []string {
	return append([]string{"GOMAXPROCS=1", "GOGC=off", "GOMEMLIMIT=64MiB", "GODEBUG=disablethp=1,memprofilerate=0"}, raceSettings...)
}

func instruct(ctx context.Context, c *conn, dir directory, ref Ref, spec Spec, timeout time.Duration) error {
	defer context.AfterFunc(ctx, func() { _ = c.Close() })()
	if err := dir.writeJSON(refFile, ref); err != nil {
		return fmt.Errorf("record the shim in state_dir: %w", err)
	}
	if err := ref.Cgroup.Prepare(spec.Resources); err != nil {
		return fmt.Errorf("limit the task's resources: %w", err)
	}
	l := launch{
		Dir: dir, Ref: ref, Argv: append([]string{spec.Command}, spec.Args...), Env: jobEnvironment(spec.Env), WorkDir: spec.WorkDir,
		Logs: [2]string{spec.StdoutPath, spec.StderrPath},
		Sandbox: sandbox.Config{
			AllocDir: spec.AllocDir, Task: spec.Task, User: spec.User, LowPorts: spec.LowPorts,
			MountDir: filepath.Dir(spec.Env["NOMAD_TASK_DIR"]), NetworkNamespace: spec.NetworkNamespace,
			Landlock: spec.Landlock, Unveil: spec.Unveil, Hide: spec.Hide, Cgroup: ref.Cgroup,
		},
	}
	if spec.DNS != nil {
		l.Sandbox.ResolvConf = dir.path(resolvConfFile)
		if err := spec.DNS.WriteResolvConf(l.Sandbox.ResolvConf); err != nil {
			return err
		}
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	err := handOver(c, l, timeout)
	return cmp.Or(ctx.Err(), err)
}

// handOver sends a new shim its orders, and waits until the process has started.
func handOver(c *conn, l launch, timeout time.Duration) error {
	err := c.SetDeadline(time.Now().Add(timeout))
	if err == nil {
		err = c.send(l)
	}
	step := "start the task's shim"
	for err == nil {
		var report launchReport
		if err = c.receive(&report); err != nil {
			break
		}
		if report.Step == "" {
			return report.err()
		}
		step = report.Step
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return errfix.With(fmt.Errorf("%s: timed out after %s", step, timeout), "check the node for a hung mount")
	}
	return fmt.Errorf("hand the task to its shim: %w", err)
}

// jobEnvironment drops the variables that describe the agent's user. Nomad
// passes them on with the rest of the agent's environment, which is also ours.
func jobEnvironment(env map[string]string) map[string]string {
	env = maps.Clone(env)
	for name := range userVariables(sandbox.Config{}, "") {
		if env[name] == os.Getenv(name) {
			delete(env, name)
		}
	}
	return env
}

func userVariables(c sandbox.Config, taskDir string) map[string]string {
	home := c.User.Home
	if c.Landlock || !isDir(home) {
		home = taskDir
	}
	return map[string]string{"HOME": home, "USER": c.User.Name, "LOGNAME": c.User.Name, "TMPDIR": filepath.Join(taskDir, "tmp")}
}

func isDir(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}

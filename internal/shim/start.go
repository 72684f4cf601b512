package shim

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/cgroup"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/sandbox"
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

// Start runs a task's process under a new shim, which keeps its files in dir.
// If it fails it leaves nothing behind. If the caller dies at any point,
// Reap(dir) ends whatever had started:
//
//  1. The shim is started, and waits. It exits if we do.
//  2. Its identity and its cgroups' names are written to dir.
//  3. The cgroups are made.
//  4. Only now is the shim told what to run.
func Start(ctx context.Context, dir string, spec Spec) (*Process, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return nil, err
	}
	if err := Reap(dir); err != nil {
		return nil, err
	}
	ref := Ref{Protocol: protocolVersion, BootID: BootID()}
	if ref.BootID == "" {
		return nil, errNoBootID
	}
	if ref.Cgroup, err = cgroup.Locate(spec.AllocID, spec.Task, spec.Resources); err != nil {
		return nil, err
	}
	c, err := spawn(spec, &ref)
	if err != nil {
		return nil, err
	}
	err = instruct(ctx, c, directory(dir), ref, spec)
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

func instruct(ctx context.Context, c *conn, dir directory, ref Ref, spec Spec) error {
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
	var r reply
	err := c.send(l)
	if err == nil {
		err = c.receive(&r)
	}
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case err != nil:
		return fmt.Errorf("hand the task to its shim: %w", err)
	default:
		return r.err()
	}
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
	if info, err := os.Stat(home); c.Landlock || err != nil || !info.IsDir() {
		home = taskDir
	}
	return map[string]string{"HOME": home, "USER": c.User.Name, "LOGNAME": c.User.Name, "TMPDIR": filepath.Join(taskDir, "tmp")}
}

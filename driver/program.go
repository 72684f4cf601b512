package driver

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/deliver/certdir"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/deliver/workloadapi"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/policy"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/cgroup"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/sandbox"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/kernelfile"
)

// program is what a task runs: a *shim.Process, proxyOnly or noProcess.
type program interface {
	Wait(context.Context) (shim.Exit, error)
	Stop(context.Context, syscall.Signal, time.Duration) error
	Signal(context.Context, syscall.Signal) error
	Exec(context.Context, shim.Session) (shim.Exit, error)
	Usage(*kernelfile.Reader) (cgroup.Usage, error)
	SetEnv(map[string]string)
	Destroy() error
	Detach()
}

var errNoProcess = errors.New("only supplies certificate files and has no process to exec into; choose another task with -task")

// noProcess is the program of a task that only supplies files. It runs until it is stopped.
type noProcess struct {
	stopped chan struct{}
	stop    func()
}

func newNoProcess() *noProcess {
	stopped := make(chan struct{})
	return &noProcess{stopped, sync.OnceFunc(func() { close(stopped) })}
}

func (p *noProcess) Wait(ctx context.Context) (shim.Exit, error) {
	select {
	case <-p.stopped:
		return shim.Exit{At: time.Now()}, nil
	case <-ctx.Done():
		return shim.Exit{}, ctx.Err()
	}
}

func (p *noProcess) Stop(context.Context, syscall.Signal, time.Duration) error { return p.Destroy() }

// Signal succeeds, since a signal to a whole allocation reaches every task.
func (*noProcess) Signal(context.Context, syscall.Signal) error { return nil }

func (*noProcess) Exec(context.Context, shim.Session) (shim.Exit, error) {
	return shim.Exit{}, errNoProcess
}

func (*noProcess) Usage(*kernelfile.Reader) (cgroup.Usage, error) {
	return cgroup.Usage{}, errNoProcess
}

func (*noProcess) SetEnv(map[string]string) {}

func (p *noProcess) Destroy() error {
	p.stop()
	return nil
}

func (*noProcess) Detach() {}

var errOnlyProxy = errors.New("is only a proxy, and runs no commands; choose another task with -task")

// proxyOnly is the program of a task that has a proxy and no command.
type proxyOnly struct{ *shim.Process }

// Signal succeeds, since a signal to a whole allocation reaches every task.
func (proxyOnly) Signal(context.Context, syscall.Signal) error { return nil }

// Exec is refused, or it would be a way round allow_commands = false.
func (proxyOnly) Exec(context.Context, shim.Session) (shim.Exit, error) {
	return shim.Exit{}, errOnlyProxy
}

// attach makes a shim the task's program.
func (t *task) attach(process *shim.Process) {
	if t.program, t.reloader.process = process, process; t.Config.Command == "" {
		t.program = proxyOnly{process}
	}
	close(t.attached)
}

// secretsDir returns the path by which the task knows that directory.
func (spec TaskSpec) secretsDir() string {
	return cmp.Or(spec.Env["NOMAD_SECRETS_DIR"], filepath.Join(spec.AllocDir, spec.Name, "secrets"))
}

// startProcess starts the task's proxy and its command, if it has either, under a new shim.
func (d *Driver) startProcess(ctx context.Context, t *task, waiting *shim.Waiting, spec TaskSpec, user policy.User, bundle *identity.Bundle) error {
	if !spec.Config.HasProcess() {
		return nil
	}
	var proxy *shim.ProxyConfig
	if t.feed != nil {
		ctx, cancel := d.untilClose(ctx)
		defer cancel()
		first, err := t.feed.First(ctx, d.config.StartTimeout)
		if err != nil {
			return err
		}
		defer first.Snapshot.Close()
		proxy = &first
	}
	if spec.Config.WorkloadAPI {
		spec.Env[workloadapi.Variable] = workloadapi.Address(spec.secretsDir(), t.SocketLink)
	}
	maps.Copy(spec.Env, certdir.Env(spec.secretsDir(), bundle, spec.Config.PKCS12 != nil))
	r := spec.Resources
	process, err := waiting.Start(ctx, t.slot.RunDir(t.id), shim.Spec{
		AllocID: spec.AllocID, Command: spec.Config.Command, Args: spec.Config.Args, Env: spec.Env, WorkDir: spec.Config.WorkDir,
		StdoutPath: spec.StdoutPath, StderrPath: spec.StderrPath, DNS: (*sandbox.DNS)(spec.DNS), Event: t.event, Proxy: proxy,
		Resources: cgroup.Resources{
			CPUShares: r.CPUShares, MemoryMB: r.MemoryMB, MemoryMaxMB: r.MemoryMaxMB, CPUSet: r.CPUSet, CgroupPath: r.CgroupPath,
			Pids: spec.Config.PidsLimit,
		},
		Config: sandbox.Config{
			AllocDir: spec.AllocDir, Task: spec.Name, User: user.User, DynamicUser: user.Dynamic, NetworkNamespace: spec.NetworkNamespace,
			LowPorts: d.config.AllowLowPorts, Landlock: d.config.Sandbox == config.SandboxLandlock, Ulimits: spec.Config.Ulimits,
			Unveil: policy.Unveiled(d.config, t.Task, spec.Config), Hide: append(d.config.SecretFiles(), d.config.StateDir),
			Volumes: spec.volumes(), MayRunAs: policy.AllowedUsers(d.config, t.Task),
		},
	})
	if err == nil {
		t.Shim = new(process.Ref())
		t.attach(process)
	}
	return err
}

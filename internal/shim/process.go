package shim

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/cgroup"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/proc"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/protocol"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/kernelfile"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// Process is the plugin's handle on one shim. It is safe for concurrent use.
// Release it with Destroy or Detach.
type Process struct {
	dir protocol.Dir
	ref Ref

	// attached ends with Detach.
	attached context.Context
	detach   context.CancelFunc
	// ended is closed once exit is set and the task has no process left.
	ended chan struct{}
	exit  Exit
	// watched is closed when watch returns.
	watched chan struct{}

	mu sync.Mutex
	// forced is set once we kill the task without the shim. Guarded by mu.
	forced bool
	// env is what SetEnv was given. Guarded by mu; replaced, never changed.
	env map[string]string

	reloads  reloadWatch
	restarts restarts

	destroyMu sync.Mutex
	destroyed bool // guarded by destroyMu
}

// Attach takes over a shim that an earlier plugin started, and waits for
// nothing. If the task has ended meanwhile, Wait tells how.
func Attach(dir string, ref Ref) (*Process, error) {
	if err := ref.Check(); err != nil {
		return nil, err
	}
	return follow(protocol.Dir(dir), ref), nil
}

func follow(dir protocol.Dir, ref Ref) *Process {
	p := &Process{dir: dir, ref: ref, ended: make(chan struct{}), watched: make(chan struct{})}
	p.attached, p.detach = context.WithCancel(context.Background())
	p.reloads.load(dir)
	go p.watch()
	return p
}

// Ref is what Attach needs.
func (p *Process) Ref() Ref { return p.ref }

// watch learns the task's result. Only the shim's report or its death ends the task.
// A failure to reach a live shim does not.
func (p *Process) watch() {
	defer close(p.watched)
	for pause := time.Millisecond; ; pause = min(2*pause, time.Second) {
		r, err := p.call(p.attached, protocol.Request{Operation: protocol.OpWait})
		if err == nil && r.Exit != nil {
			p.exit = *r.Exit
			break
		}
		if p.ref.Dead() {
			if exit, err := p.dir.ReadExit(); err == nil {
				p.exit = p.resultOfDeadShim(exit)
				break
			}
		}
		if !wait.Sleep(p.attached, pause) {
			return
		}
	}
	close(p.ended)
	p.ref.AwaitEnd()
}

// resultOfDeadShim gives the result of a dead shim, which may have stored one.
func (p *Process) resultOfDeadShim(stored *Exit) Exit {
	if stored != nil {
		return *stored
	}
	err := p.ref.Kill()
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.forced && err == nil {
		return Exit{Code: 128 + int(unix.SIGKILL), Signal: int(unix.SIGKILL), At: time.Now()}
	}
	exit := protocol.Failure(fmt.Sprintf("the task's supervisor (pid %d) ended without a result, as when it is killed, so how the task ended is unknown", p.ref.PID))
	if err != nil {
		exit.Failure += ": " + err.Error()
	}
	return exit
}

// Wait returns once the task and all that it started have ended.
func (p *Process) Wait(ctx context.Context) (Exit, error) {
	select {
	case <-p.ended:
	case <-ctx.Done():
	case <-p.attached.Done():
	}
	switch {
	case p.hasEnded():
		return p.exit, nil
	case ctx.Err() != nil:
		return Exit{}, ctx.Err()
	default:
		return Exit{}, ErrDetached
	}
}

func (p *Process) hasEnded() bool { return wait.Closed(p.ended) }

// SetEnv changes variables for the processes that the shim starts from now on:
// by Restart, after a death by Notify, and by Exec. The change travels with the
// next request, and a shim of the first release ignores it.
func (p *Process) SetEnv(env map[string]string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	merged := map[string]string{}
	maps.Copy(merged, p.env)
	maps.Copy(merged, env)
	p.env = merged
}

func (p *Process) changedEnv() map[string]string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.env
}

// Notify is Signal for a reload. It holds back a signal that would kill the
// process for lack of a handler, with ErrNotReady while one may yet come.
func (p *Process) Notify(ctx context.Context, sig syscall.Signal) error {
	p.reloads.remember(p.dir, p.ref)
	defer p.reloads.signalled.Notify() // even a call that fails may have sent it
	return p.command(ctx, protocol.Request{Operation: protocol.OpNotify, Signal: sig}, 0)
}

// Restart stops the task's processes as Stop does, and starts the main one
// again on the same log pipes. Wait does not notice. A Stop meanwhile wins.
func (p *Process) Restart(ctx context.Context, sig syscall.Signal, timeout time.Duration) error {
	defer p.restarts.begin()()
	p.reloads.forget(p.dir)
	return p.command(ctx, protocol.Request{Operation: protocol.OpRestart, Signal: sig, Timeout: timeout}, max(timeout, 0)+2*proc.Timeout)
}

// Stop signals the main process, kills it after timeout, kills all else that
// the task started, and returns when they are gone. The shim keeps the time,
// so the stop completes even if the caller gives up or dies.
func (p *Process) Stop(ctx context.Context, sig syscall.Signal, timeout time.Duration) error {
	bounded, cancel := context.WithDeadline(ctx, time.Now().Add(max(timeout, 0)).Add(proc.Timeout))
	defer cancel()
	_, err := p.call(bounded, protocol.Request{Operation: protocol.OpStop, Signal: sig, Timeout: timeout})
	if err == nil || errors.Is(err, ErrNotRunning) {
		_, err = p.Wait(bounded)
	}
	if err == nil || ctx.Err() != nil || errors.Is(err, ErrDetached) {
		return err
	}
	if err := p.force(); err != nil {
		return err
	}
	afterKill, cancel := context.WithTimeout(ctx, 2*proc.Timeout)
	defer cancel()
	if _, err = p.Wait(afterKill); ctx.Err() == nil && errors.Is(err, context.DeadlineExceeded) {
		return errors.New("the task was killed, but its result cannot be read yet")
	}
	return err
}

func (p *Process) force() error {
	p.mu.Lock()
	p.forced = p.forced || !p.ref.Dead()
	p.mu.Unlock()
	return p.ref.Kill()
}

// Destroy kills the task if it runs, and removes the shim's directory and the
// cgroups that we made. Once it has succeeded, it does nothing more.
func (p *Process) Destroy() error {
	p.destroyMu.Lock()
	defer p.destroyMu.Unlock()
	if p.destroyed {
		return nil
	}
	err := p.Stop(context.Background(), unix.SIGKILL, 0)
	if errors.Is(err, ErrDetached) {
		err = p.force()
	}
	if err != nil {
		return err
	}
	p.Detach()
	if err := errors.Join(p.ref.Cgroup.Remove(), os.RemoveAll(string(p.dir))); err != nil {
		return err
	}
	p.destroyed = true
	return nil
}

// Detach leaves the task running, for a later Attach.
func (p *Process) Detach() {
	p.detach()
	<-p.watched
}

// Usage measures the task's processes, by their cgroups where those count and
// by /proc otherwise. files keeps the cgroups' open for the next time.
func (p *Process) Usage(files *kernelfile.Reader) (cgroup.Usage, error) {
	if p.hasEnded() {
		return cgroup.Usage{}, ErrNotRunning
	}
	var u cgroup.Usage
	group := p.ref.Cgroup
	hasCPU, hasMemory := group.ReadCPU(files, &u), group.ReadMemory(files, &u)
	if hasCPU && hasMemory {
		return u, nil
	}
	shim, err := proc.ReadStat(p.ref.PID)
	if (err != nil || shim.Zombie || shim.StartTime != p.ref.StartTime) && p.ref.Dead() {
		return cgroup.Usage{}, ErrNotRunning
	} else if err != nil {
		return cgroup.Usage{}, err
	}
	processes, err := p.ref.Processes()
	if err != nil {
		return cgroup.Usage{}, err
	}
	user, system, rss := shim.ReapedUser, shim.ReapedSystem, uint64(0)
	for _, process := range processes {
		user += process.User + process.ReapedUser
		system += process.System + process.ReapedSystem
		rss += process.RSS
	}
	if !hasCPU {
		u.User, u.System = user, system
	}
	if !hasMemory {
		u.RSS, u.Total = rss, rss
	}
	return u, nil
}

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

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/cgroup"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/proc"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/protocol"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/hostmounts"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/jsonsock"
)

// startTimeout bounds a shim's start. Nomad never cancels one, and a client's
// shutdown waits for it.
const startTimeout = 30 * time.Second

// Waiting is a shim that has yet to be told what to run. It exits if we do.
type Waiting struct {
	// conn is nil once the shim has been used or abandoned.
	conn *jsonsock.Conn
	ref  Ref
	// mountPoints waits for the search that Fork began.
	mountPoints func() ([]string, error)
}

// Start runs a task's process under the shim, which keeps its files in dir.
// If it fails it leaves nothing behind. If the caller dies at any point,
// Reap(dir) ends whatever had started:
//
//  1. The shim's identity and its cgroups' names are written to dir.
//  2. The cgroups are made.
//  3. Only now is the shim told what to run.
func (w *Waiting) Start(ctx context.Context, dir string, spec Spec) (*Process, error) {
	return w.start(ctx, dir, spec, startTimeout)
}

func (w *Waiting) start(ctx context.Context, dir string, spec Spec, timeout time.Duration) (*Process, error) {
	defer w.Abandon()
	dir, err := filepath.Abs(dir)
	if err != nil {
		return nil, err
	}
	if err := Reap(dir); err != nil {
		return nil, err
	}
	c, ref := w.conn, w.ref
	if ref.Cgroup, err = cgroup.Locate(spec.AllocID, spec.Task, spec.Resources); err != nil {
		return nil, err
	}
	if spec.MountPoints, err = w.mountPoints(); err != nil {
		return nil, err
	}
	w.conn = nil
	err = sendLaunch(ctx, c, protocol.Dir(dir), ref, withReachablePaths(spec), timeout)
	_ = c.Close() // it sends nothing more
	if err != nil {
		return nil, errors.Join(err, ref.Destroy(), os.RemoveAll(dir))
	}
	return follow(protocol.Dir(dir), ref), nil
}

// Abandon ends the shim, unless Start has been called.
func (w *Waiting) Abandon() {
	if w.conn != nil {
		_ = w.conn.Close()
		w.conn = nil
		proc.Signal(w.ref.PID, w.ref.StartTime, unix.SIGKILL)
		_, _ = unix.Wait4(w.ref.PID, nil, 0, nil) // it has touched nothing that could hold it up
	}
}

// Fork starts a shim, which can then load while its task's certificate is being signed.
// Nomad must have mounted the task's directories by now.
func Fork(allocID, allocDir, task string) (*Waiting, error) {
	ref := Ref{Protocol: protocol.Version}
	var err error
	if ref.BootID, err = proc.ReadBootID(); err != nil {
		return nil, err
	}
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer null.Close()
	c, theirs, err := jsonsock.Pair(protocol.MaxMessage)
	if err != nil {
		return nil, fmt.Errorf("make a socket for the shim: %w", err)
	}
	defer theirs.Close()
	attr := &syscall.ProcAttr{
		Dir: "/", Env: runtimeSettings(), Sys: &syscall.SysProcAttr{Setsid: true},
		Files: []uintptr{null.Fd(), null.Fd(), null.Fd(), protocol.LaunchFD: theirs.Fd()},
	}
	// By this path the shim is our own build, even after an upgrade replaced the file.
	ref.PID, err = syscall.ForkExec("/proc/self/exe", []string{nomad.PluginName, protocol.Argument, allocID + "/" + task}, attr)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("start the shim: %w", err), c.Close())
	}
	stat, err := proc.ReadStat(ref.PID)
	if err != nil {
		_ = c.Close() // which ends the shim
		_, _ = unix.Wait4(ref.PID, nil, 0, nil)
		return nil, fmt.Errorf("identify the shim: %w", err)
	}
	ref.StartTime = stat.StartTime
	return &Waiting{conn: c, ref: ref, mountPoints: hostmounts.Find(allocDir)}, nil
}

// runtimeSettings is the shim's whole environment. It keeps Go's runtime small
// and asleep: the shim collects its garbage after a request, not on a timer.
func runtimeSettings() []string {
	return append([]string{"GOMAXPROCS=1", "GOGC=off", "GOMEMLIMIT=64MiB", "GODEBUG=disablethp=1,memprofilerate=0"}, raceSettings...)
}

func sendLaunch(ctx context.Context, c *jsonsock.Conn, dir protocol.Dir, ref Ref, spec Spec, timeout time.Duration) error {
	defer context.AfterFunc(ctx, func() { _ = c.Close() })()
	if err := dir.WriteJSON(protocol.RefFile, ref); err != nil {
		return fmt.Errorf("record the shim in state_dir: %w", err)
	}
	if err := ref.Cgroup.Prepare(spec.Resources); err != nil {
		return fmt.Errorf("limit the task's resources: %w", err)
	}
	l := protocol.Launch{Spec: spec, Dir: dir, Ref: ref}
	l.Env, l.MountDir, l.Cgroup = jobEnvironment(spec.Env), filepath.Dir(spec.Env["NOMAD_TASK_DIR"]), ref.Cgroup
	l.AccountDir = string(dir)
	if l.Event == nil {
		l.Event = func(string) {}
	}
	if spec.DNS != nil {
		l.ResolvConf = dir.Path("resolv.conf")
		if err := spec.DNS.WriteResolvConf(l.ResolvConf); err != nil {
			return err
		}
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	err := awaitLaunch(c, l, timeout)
	return cmp.Or(ctx.Err(), err)
}

// awaitLaunch sends a new shim its Launch, and waits until the process has started.
func awaitLaunch(c *jsonsock.Conn, l protocol.Launch, timeout time.Duration) error {
	err := c.SetDeadline(time.Now().Add(timeout))
	var files []*os.File
	if l.Proxy != nil {
		files = append(files, l.Proxy.Snapshot)
	}
	if err == nil {
		err = send(c, l, files...)
	}
	step := "start the task's shim"
	for err == nil {
		var report protocol.LaunchReport
		if err = c.Receive(&report); err != nil {
			break
		}
		if report.Step == "" {
			for _, notice := range report.Notices {
				l.Event(notice)
			}
			return report.Err()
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
	for _, name := range []string{"HOME", "USER", "LOGNAME", "TMPDIR"} {
		if env[name] == os.Getenv(name) {
			delete(env, name)
		}
	}
	return env
}

package driver

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/deliver"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/protocol"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/tail"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// scriptOutputLimit is how much of a failed script's output reaches the task's log.
const scriptOutputLimit = 4000

// reloader has a task's own process load a new bundle. process is nil for a task
// that only supplies files. With no command, change_mode is always noop.
type reloader struct {
	*task

	process *shim.Process
}

func (r *reloader) reload(ctx context.Context, mode config.ChangeMode) (err error) {
	switch mode {
	case config.ChangeSignal:
		err = r.process.Notify(ctx, r.Config.ChangeSignal)
	case config.ChangeRestart:
		err = r.restart(ctx)
	case config.ChangeScript:
		err = r.runChangeScript(ctx)
	case config.ChangeNoop:
	}
	if errors.Is(err, shim.ErrNotRunning) {
		return wait.ErrNotReady // it is being restarted, or the task is about to end
	}
	return err
}

// method is the job's, except for a program that its reload signal has killed.
func (r *reloader) method(change deliver.Change) deliver.Method {
	mode := change.Mode(r.Config.Modes())
	if mode == config.ChangeSignal && r.record.Status().SignalKills > 0 {
		mode = config.ChangeRestart
	}
	return deliver.MethodFor(r.Config, mode)
}

// takeSlot settles a staggered task's slot, which its handle then keeps. A job can forge
// its index, as it can name any slot.
func (t *task) takeSlot(env map[string]string) {
	if t.Config.Stagger == 0 {
		return
	}
	index, _ := strconv.ParseUint(env["NOMAD_ALLOC_INDEX"], 10, 31)
	slot, warning := t.Config.SlotFor(int(index))
	if t.Config.StaggerSlot = &slot; warning != "" {
		t.event(warning)
	}
}

// watchSignalKill tells the user if the reload signal kills the process. The shim
// then starts it again, which Nomad does not see.
func (r *reloader) watchSignalKill(ctx context.Context) {
	if !r.Config.Modes().Has(config.ChangeSignal) || r.record.Status().SignalKills > 0 || !r.process.DiedOfReload() && !r.process.AwaitReloadDeath(ctx) {
		return
	}
	r.record.AddSignalKill()
	message := fmt.Sprintf(`%s killed the process, which was started again and will be restarted for each new certificate from now on; `+
		`set change_signal to one that it handles, or change_mode = "restart"`, unix.SignalName(r.Config.ChangeSignal))
	r.logger.Warn(message)
	r.event(message)
}

func (r *reloader) restart(ctx context.Context) error {
	if err := r.process.Restart(ctx, r.Config.RestartSignal, r.Config.RestartTimeout); err != nil {
		return err
	}
	// Nomad does not see this restart, so nothing else would show it.
	r.event("Restarted the process to load its new certificate")
	return nil
}

func (r *reloader) runChangeScript(ctx context.Context) error {
	// A script signals or calls the process, which may not be ready for either.
	if age := time.Since(r.StartedAt); age >= 0 && age < protocol.SettleTime {
		return wait.ErrNotReady
	}
	script := r.Config.ChangeScript
	limited, cancel := context.WithTimeout(ctx, script.Timeout)
	defer cancel()

	output := &tail.Buffer{Limit: scriptOutputLimit}
	exit, err := r.process.Exec(limited, shim.Session{Command: append([]string{script.Command}, script.Args...), Stdout: output, Stderr: output})
	switch {
	case err == nil && exit.Code == 0:
		return nil
	case ctx.Err() != nil:
		return ctx.Err()
	case limited.Err() != nil:
		err = fmt.Errorf("did not finish within its timeout of %s", script.Timeout)
	case err == nil:
		err = fmt.Errorf("exited with code %d", exit.Code)
	}
	if r.appendToLog(output.Bytes()) {
		return fmt.Errorf("change_script %q: %w; its output is in the task's stderr log", script.Command, err)
	}
	return fmt.Errorf("change_script %q: %w", script.Command, err)
}

// appendToLog writes to the task's stderr log if that can be done at once. A
// script's output goes there, and never into an event, since it may hold a secret.
func (r *reloader) appendToLog(text []byte) bool {
	if len(text) == 0 {
		return false
	}
	log, err := taskfs.OpenLog(r.StderrPath)
	if err != nil {
		return false
	}
	defer func() { _ = log.Close() }()
	fd := int(log.Fd())
	if err = syscall.SetNonblock(fd, true); err == nil {
		_, err = syscall.Write(fd, text)
	}
	return err == nil
}

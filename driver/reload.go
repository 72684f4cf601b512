package driver

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/rotate"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/tail"
)

// scriptOutputLimit is how much of a failed script's output reaches the task's log.
const scriptOutputLimit = 4000

// reloader returns what tells the task's own process of a new set, or nil.
func (t *task) reloader() func(context.Context) error {
	var reload func(context.Context) error
	switch t.Config.ChangeMode {
	case config.ChangeSignal:
		reload = t.signal
	case config.ChangeRestart:
		reload = t.restart
	case config.ChangeScript:
		reload = t.runChangeScript
	case config.ChangeNoop:
	}
	if reload == nil || t.Config.Command == "" {
		return nil
	}
	return func(ctx context.Context) error {
		err := reload(ctx)
		if errors.Is(err, shim.ErrNotReady) || errors.Is(err, shim.ErrNotRunning) {
			return rotate.ErrNotNow
		}
		return err
	}
}

// changeMode is the job's, except for a program that its reload signal has killed.
func (t *task) changeMode() config.ChangeMode {
	if t.Config.ChangeMode == config.ChangeSignal && t.rotator.Status().SignalKills > 0 {
		return config.ChangeRestart
	}
	return t.Config.ChangeMode
}

func (t *task) splay() time.Duration { return t.Config.SplayFor(t.changeMode()) }

func (t *task) signal(ctx context.Context) error {
	if t.changeMode() == config.ChangeRestart {
		return t.restart(ctx)
	}
	return t.process.Notify(ctx, t.Config.ChangeSignal)
}

// watchSignalKill tells the user if the reload signal kills the process. The shim
// then starts it again, which Nomad does not see.
func (t *task) watchSignalKill(ctx context.Context) {
	if t.process == nil || t.changeMode() != config.ChangeSignal || !t.process.DiedOfReload() && !t.process.AwaitReloadDeath(ctx) {
		return
	}
	t.rotator.CountSignalKill()
	message := fmt.Sprintf(`%s killed the process, which was started again and will be restarted for each new certificate from now on; `+
		`set change_signal to one that it handles, or change_mode = "restart"`, unix.SignalName(t.Config.ChangeSignal))
	t.logger.Warn(message)
	t.event(message)
}

func (t *task) restart(ctx context.Context) error {
	if err := t.process.Restart(ctx, t.Config.RestartSignal, t.Config.RestartTimeout); err != nil {
		return err
	}
	// Nomad does not see this restart, so nothing else would show it.
	t.event("Restarted the process to load its new certificate")
	return nil
}

func (t *task) runChangeScript(ctx context.Context) error {
	// A script signals or calls the process, which may not be ready for either.
	if age := time.Since(t.StartedAt); age >= 0 && age < shim.SettleTime {
		return shim.ErrNotReady
	}
	script := t.Config.ChangeScript
	limited, cancel := context.WithTimeout(ctx, script.Timeout)
	defer cancel()

	output := &tail.Buffer{Limit: scriptOutputLimit}
	exit, err := t.process.Exec(limited, shim.Session{Command: append([]string{script.Command}, script.Args...), Stdout: output, Stderr: output})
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
	if t.appendToLog(output.Bytes()) {
		return fmt.Errorf("change_script %q: %w; its output is in the task's stderr log", script.Command, err)
	}
	return fmt.Errorf("change_script %q: %w", script.Command, err)
}

// appendToLog writes to the task's stderr log if that can be done at once. A
// script's output goes there, and never into an event, since it may hold a secret.
func (t *task) appendToLog(text []byte) bool {
	if len(text) == 0 {
		return false
	}
	log, err := taskfs.OpenLog(t.StderrPath)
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

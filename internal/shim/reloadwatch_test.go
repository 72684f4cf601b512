package shim

import (
	"context"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// The orphans are children of the shim too, and must not pass for the main process.
const diesOfHUP = `trap 'exit 129' HUP; trap 'echo reloaded' USR1; (setsid sleep 1 &); ` + detached + `echo ready; ` + idle

func notifyWhenReady(t *testing.T, p *Process, sig unix.Signal) {
	t.Helper()
	eventually(t, "the signal to be sent", func() bool { return p.Notify(bounded(t), sig) == nil })
}

// reportsDeathNow gives AwaitReloadDeath the time for a few looks.
func reportsDeathNow(t *testing.T, p *Process) bool {
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	return p.AwaitReloadDeath(ctx)
}

func TestDeathByReloadIsReportedOnceAndRemembered(t *testing.T) {
	t.Parallel()
	k := newTask(t, diesOfHUP)
	p := k.startReady()
	notifyWhenReady(t, p, unix.SIGHUP)
	equal(t, "whether the death was reported", p.AwaitReloadDeath(bounded(t)), true)
	k.stdout.await(t, "ready", 2)
	testkit.Must(t, p.Restart(bounded(t), unix.SIGKILL, 0))
	equal(t, "DiedOfReload", p.DiedOfReload(), true)

	p.Detach()
	next := k.attach(p.Ref())
	equal(t, "DiedOfReload in the next plugin", next.DiedOfReload(), true)
	equal(t, "whether it was reported again", reportsDeathNow(t, next), false)
}

func TestDeathByReloadWhileDetachedIsReported(t *testing.T) {
	t.Parallel()
	k := newTask(t, diesOfHUP)
	p := k.startReady()
	notifyWhenReady(t, p, unix.SIGHUP)
	p.Detach()
	k.stdout.await(t, "ready", 2)
	equal(t, "whether the death was reported", k.attach(p.Ref()).AwaitReloadDeath(bounded(t)), true)
}

func TestReloadRestartAndExitAreNoDeathByReload(t *testing.T) {
	t.Parallel()
	k := newTask(t, diesOfHUP)
	p := k.startReady()
	notifyWhenReady(t, p, unix.SIGUSR1)
	k.stdout.await(t, "reloaded", 1)
	equal(t, "a death after a reload", reportsDeathNow(t, p), false)

	notifyWhenReady(t, p, unix.SIGUSR1)
	testkit.Must(t, p.Restart(bounded(t), unix.SIGKILL, 0))
	equal(t, "a death after a restart", reportsDeathNow(t, p), false)

	notifyWhenReady(t, p, unix.SIGKILL)
	equal(t, "a death by a signal that is meant to end it", p.AwaitReloadDeath(bounded(t)), false)
	equal(t, "signal", waitExit(t, p).Signal, int(unix.SIGKILL))
}

func TestChangedVariablesReachEveryLaterProcess(t *testing.T) {
	t.Parallel()
	k := newTask(t, `trap 'exit 129' HUP; echo "$ID,$IDLE,$(env | grep -c ^ID=)"; echo ready; `+idle)
	k.spec.Env["ID"], k.spec.Env["IDLE"] = "first", "kept"
	p := k.startReady()
	p.SetEnv(map[string]string{"ID": "second"})
	testkit.Must(t, p.Restart(bounded(t), unix.SIGKILL, 0))
	k.stdout.await(t, "ready", 2)
	p.SetEnv(map[string]string{"ID": "third"})
	notifyWhenReady(t, p, unix.SIGHUP)
	k.stdout.await(t, "ready", 3)
	equal(t, "output", k.stdout.String(), "first,kept,1\nready\nsecond,kept,1\nready\nthird,kept,1\nready\n")
	p.SetEnv(map[string]string{"ID": "fourth"})
	got, _ := inside(t, p, "echo $ID")
	equal(t, "a session's variable", got, "fourth")
}

package shim

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/proc"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/kernelfile"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

func TestExitIsReported(t *testing.T) {
	t.Parallel()
	for script, want := range map[string]Exit{
		"exit 0":        {},
		"exit 42":       {Code: 42},
		"exit 137":      {Code: 137},
		"kill -TERM $$": {Code: 143, Signal: 15},
		"kill -KILL $$": {Code: 137, Signal: 9},
	} {
		got := waitExit(t, newTask(t, script).start())
		if got.At.IsZero() {
			t.Errorf("%s: no time of exit", script)
		}
		got.At = time.Time{}
		equal(t, script, got, want)
	}
}

func TestArgumentsAndEnvironmentArriveUnchanged(t *testing.T) {
	t.Parallel()
	k := newTask(t, `printf '[%s]' "$@" "$ODD" "${#LARGE}" "$USER" "$LOGNAME" "$HOME" "$TMPDIR" "$(pwd)"; echo problem >&2`)
	k.spec.Args = append(k.spec.Args, "sh", "", "a b", "$(id); *", "é\n")
	k.spec.Env["ODD"], k.spec.Env["LARGE"] = "x=y\n'z'", strings.Repeat("x", 100_000)
	k.spec.Env["HOME"], k.spec.Env["LOGNAME"] = os.Getenv("HOME"), "the job's"
	dir := k.path("")
	equal(t, "output", k.run(), "[][a b][$(id); *][é\n][x=y\n'z'][100000][tester][the job's]["+dir+"]["+dir+"/tmp]["+dir+"]")
	k.stderr.await(t, "problem", 1)
}

func TestTaskInheritsNothingOfTheShims(t *testing.T) {
	t.Parallel()
	k := newTask(t, `for fd in 3 4 5 6 7 8 9 10 11 12 13 14 15; do [ ! -e /proc/self/fd/$fd ] || echo "fd $fd"; done
		env | grep '^GO'; cat; exec grep -E '^Sig(Blk|Ign)' /proc/self/status`)
	equal(t, "output", k.run(), "SigBlk:\t0000000000000000\nSigIgn:\t0000000000000000\n")
}

func TestStopSendsItsSignalAndKeepsTheExitCode(t *testing.T) {
	t.Parallel()
	p := newTask(t, `trap 'exit 7' USR2; echo ready; `+idle).startReady()
	testkit.Must(t, p.Stop(bounded(t), unix.SIGUSR2, time.Hour))
	equal(t, "exit code", waitExit(t, p).Code, 7)
	testkit.Must(t, p.Stop(bounded(t), unix.SIGUSR2, time.Hour))
	equal(t, "a late signal's error", p.Signal(bounded(t), unix.SIGHUP), ErrNotRunning)
}

func TestStopKillsAtTheEarliestDeadlineEvenIfTheCallerLeaves(t *testing.T) {
	t.Parallel()
	k := newTask(t, `trap 'echo refused' TERM; echo ready; `+idle)
	p := k.startReady()
	for i, timeout := range []time.Duration{time.Hour, time.Second} {
		ctx, cancel := context.WithCancel(t.Context())
		stopped := make(chan error)
		go func() { stopped <- p.Stop(ctx, unix.SIGTERM, timeout) }()
		eventually(t, "the signal", func() bool { return strings.Count(k.stdout.String(), "refused") > i || p.hasEnded() })
		cancel()
		<-stopped
	}
	equal(t, "signal", waitExit(t, p).Signal, 9)
}

func TestStopEndsEveryDescendantAndNoOther(t *testing.T) {
	t.Parallel()
	bystander := exec.CommandContext(t.Context(), "sleep", "1000")
	testkit.Must(t, bystander.Start())
	t.Cleanup(func() { _ = bystander.Wait() })
	neighbour := newTask(t, detached+idle)
	neighbour.start()
	k := newTask(t, detached+idle)
	p := k.start()
	k.awaitSleepers(3)

	testkit.Must(t, p.Stop(bounded(t), unix.SIGTERM, time.Hour))
	for _, pid := range k.processes() {
		equal(t, "a process that outlived Stop", pid, p.Ref().PID)
	}
	neighbour.awaitSleepers(3)
	if stat, err := proc.ReadStat(bystander.Process.Pid); err != nil || stat.Zombie {
		t.Error("Stop killed a process that was not the task's")
	}
}

func TestStopOutrunsProcessesThatKeepForking(t *testing.T) {
	t.Parallel()
	k := newTask(t, `hop() { [ $1 -lt 900 ] || exec sleep 1000; hop $(($1 + 1)) & exit; }; (hop 0) & echo ready; `+idle)
	testkit.Must(t, k.startReady().Stop(bounded(t), unix.SIGTERM, time.Hour))
	k.requireNothingRuns()
}

func TestExitEndsWhatTheTaskLeftBehind(t *testing.T) {
	t.Parallel()
	k := newTask(t, `trap 'exit 0' USR1; `+detached+idle)
	p := k.start()
	k.awaitSleepers(3)
	testkit.Must(t, p.Signal(bounded(t), unix.SIGUSR1))
	equal(t, "exit code", waitExit(t, p).Code, 0)
	k.requireNothingRuns()
}

func TestRestartKeepsTheLogsAndLeavesOneCopy(t *testing.T) {
	t.Parallel()
	k := newTask(t, `trap 'echo leaving; exit 3' TERM; `+detached+`echo ready; `+idle)
	p := k.startReady()
	for run := 2; run <= 4; run++ {
		testkit.Must(t, p.Restart(bounded(t), unix.SIGTERM, time.Hour))
		k.stdout.await(t, "ready", run)
		k.awaitSleepers(3)
	}
	equal(t, "output", k.stdout.String(), "ready\n"+strings.Repeat("leaving\nready\n", 3))
	equal(t, "whether Wait saw an exit", p.hasEnded(), false)
}

func TestRestartKillsAProcessThatWillNotLeave(t *testing.T) {
	t.Parallel()
	k := newTask(t, `trap '' TERM; echo ready; `+idle)
	testkit.Must(t, k.startReady().Restart(bounded(t), unix.SIGTERM, 50*time.Millisecond))
	k.stdout.await(t, "ready", 2)
}

func TestStopDuringARestartWins(t *testing.T) {
	t.Parallel()
	k := newTask(t, `trap 'echo draining' TERM; trap 'exit 5' USR1; echo ready; `+idle)
	p := k.startReady()
	restarted := make(chan error)
	go func() { restarted <- p.Restart(bounded(t), unix.SIGTERM, time.Hour) }()
	k.stdout.await(t, "draining", 1)
	equal(t, "Notify's error", p.Notify(bounded(t), unix.SIGHUP), wait.ErrNotReady)

	testkit.Must(t, p.Stop(bounded(t), unix.SIGUSR1, time.Hour))
	equal(t, "Restart's error", <-restarted, ErrNotRunning)
	equal(t, "exit code", waitExit(t, p).Code, 5)
	equal(t, "number of starts", strings.Count(k.stdout.String(), "ready"), 1)
}

func TestFailedRestartEndsTheTaskWithTheReason(t *testing.T) {
	t.Parallel()
	k := newTask(t, "")
	k.spec.Command, k.spec.Args = "run.sh", nil
	writeFile(t, k.path("local/run.sh"), "#!/bin/sh\ntrap 'exit 0' TERM; echo ready; "+idle, 0o755)
	p := k.startReady()
	testkit.Must(t, os.Remove(k.path("local/run.sh")))
	if err := p.Restart(bounded(t), unix.SIGTERM, time.Hour); err == nil || errors.Is(err, ErrNotRunning) {
		t.Errorf("Restart returned %v, want the reason", err)
	}
	if exit := waitExit(t, p); exit.Code == 0 || !strings.Contains(exit.Failure, "not found") {
		t.Errorf("exit is %+v, want a failure that says the program is missing", exit)
	}
}

func TestNotifyWaitsForAHandler(t *testing.T) {
	t.Parallel()
	k := newTask(t, `trap 'echo settled' USR2; trap 'trap "echo reloaded" HUP; echo armed' USR1; echo ready; `+idle)
	p := k.startReady()
	eventually(t, "the process to settle", func() bool { return p.Notify(bounded(t), unix.SIGUSR2) == nil })
	equal(t, "the error without a handler", p.Notify(bounded(t), unix.SIGHUP), wait.ErrNotReady)
	testkit.Must(t, p.Signal(bounded(t), unix.SIGUSR1))
	k.stdout.await(t, "armed", 1)
	testkit.Must(t, p.Notify(bounded(t), unix.SIGHUP))
	k.stdout.await(t, "reloaded", 1)
}

// A shell blocks every signal while it starts a command, which is no sign of a handler.
func TestNotifySparesAShellThatIsStartingACommand(t *testing.T) {
	t.Parallel()
	k := newTask(t, `echo ready; while :; do sleep 0; done`)
	p := k.startReady()
	eventually(t, "the process to settle", func() bool { return p.Notify(bounded(t), unix.SIGWINCH) == nil })
	for range 300 {
		if p.Notify(bounded(t), unix.SIGHUP) == nil {
			t.Fatal("SIGHUP was sent to a shell that has no handler for it")
		}
	}
}

func TestNotifyReachesAProcessThatKeepsEverySignalBlocked(t *testing.T) {
	t.Parallel()
	k := newTask(t, `exec "$SELF" probe block-signals`)
	p := k.startReady()
	eventually(t, "the process to settle", func() bool { return p.Notify(bounded(t), unix.SIGWINCH) == nil })
	equal(t, "the error at first", p.Notify(bounded(t), unix.SIGHUP), wait.ErrNotReady)
	eventually(t, "the signal to be sent", func() bool { return p.Notify(bounded(t), unix.SIGHUP) == nil })
}

// Go's runtime catches SIGHUP, and then dies of it unless the program asked for it.
func TestProcessThatDiesOfNotifyIsStartedAgain(t *testing.T) {
	t.Parallel()
	k := newTask(t, `exec "$SELF" probe unprepared`)
	p := k.startReady()
	eventually(t, "the signal to be sent", func() bool { return p.Notify(bounded(t), unix.SIGHUP) == nil })
	k.stdout.await(t, "ready", 2)
	k.stderr.await(t, "SIGHUP killed the process", 1)

	testkit.Must(t, p.Signal(bounded(t), unix.SIGHUP))
	equal(t, "death by the user's own signal", waitExit(t, p).Signal, 1)
}

func TestProcessThatExitsAsJavaDoesOnNotifyIsStartedAgain(t *testing.T) {
	t.Parallel()
	k := newTask(t, `trap 'exit 129' HUP; echo ready; `+idle)
	p := k.startReady()
	eventually(t, "the signal to be sent", func() bool { return p.Notify(bounded(t), unix.SIGHUP) == nil })
	k.stdout.await(t, "ready", 2)
}

func TestUsageCountsDescendants(t *testing.T) {
	t.Parallel()
	k := newTask(t, `"$SELF" probe allocate 48 & (i=0; while [ $i -lt 40000 ]; do i=$((i+1)); done); echo counted; `+idle)
	p := k.startReady()
	k.stdout.await(t, "counted", 1)
	var files kernelfile.Reader
	defer files.Close()
	u, err := p.Usage(&files)
	testkit.Must(t, err)
	if u.RSS < 48<<20 || u.Total < u.RSS || u.RSS > 200<<20 || u.User+u.System <= 0 {
		t.Errorf("usage is %+v, want some CPU time and a little over 48 MiB", u)
	}
	testkit.Must(t, p.Stop(bounded(t), unix.SIGKILL, 0))
	_, err = p.Usage(&files)
	equal(t, "the error after the end", err, ErrNotRunning)
}

func TestStateDirMayBeLongerThanASocketAddress(t *testing.T) {
	t.Parallel()
	k := newTask(t, idle)
	k.dir = filepath.Join(k.base, strings.Repeat("d", 200), strings.Repeat("e", 200))
	out, _ := inside(t, k.start(), "echo reached")
	equal(t, "output", out, "reached")
}

func TestDisabledLogs(t *testing.T) {
	t.Parallel()
	k := newTask(t, "echo one && echo two >/dev/stderr")
	k.spec.StdoutPath, k.spec.StderrPath = os.DevNull, os.DevNull
	equal(t, "exit code", waitExit(t, k.start()).Code, 0)
}

func TestCancelledStartLeavesNothing(t *testing.T) {
	t.Parallel()
	k := newTask(t, idle)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := forkAndStart(ctx, k.dir, k.spec)
	equal(t, "error", errors.Is(err, context.Canceled), true)
	k.requireNothingRuns()
}

func TestPathsThatNomadGivesAConnectNativeTaskAreTranslated(t *testing.T) {
	t.Parallel()
	k := newTask(t, `cat "$CONSUL_CACERT" "$CONSUL_CLIENT_KEY" "$1" "${2#*=}" "$3"; echo "$CONSUL_CLIENT_CERT $CONSUL_HTTP_ADDR"`)
	writeFile(t, k.path("secrets/consul_ca_file.pem"), "ca ", 0o644)
	writeFile(t, k.path("secrets/consul_key_file.pem"), "key ", 0o644)
	k.spec.Env["CONSUL_CACERT"], k.spec.Env["CONSUL_CLIENT_KEY"] = "/secrets/consul_ca_file.pem", "/secrets/consul_key_file.pem"
	k.spec.Env["CONSUL_CLIENT_CERT"], k.spec.Env["CONSUL_HTTP_ADDR"] = "/secrets/the-jobs.pem", "unix:///alloc/tmp/consul_http.sock"
	k.spec.Args = append(k.spec.Args, "sh", "/secrets/consul_ca_file.pem", "-key=/secrets/consul_key_file.pem", k.path("secrets/consul_ca_file.pem"))
	equal(t, "output", k.run(), "ca key ca key ca /secrets/the-jobs.pem unix://"+k.spec.AllocDir+"/alloc/tmp/consul_http.sock\n")
}

package shim

import (
	"context"
	"errors"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/proc"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// slowToArm drains until local/go exists, and dies of SIGHUP in its first moments.
const slowToArm = `trap 'echo draining; until rm local/go 2>/dev/null; do sleep 0.02; done; exit 0' TERM
	sleep 0.3; trap 'echo hup' HUP; echo ready; ` + idle

func TestSignalDuringARestartReachesTheNewProcess(t *testing.T) {
	t.Parallel()
	k := newTask(t, slowToArm)
	p := k.startReady()
	results := make(chan error)
	go func() { results <- p.Restart(bounded(t), unix.SIGTERM, time.Hour) }()
	k.stdout.await(t, "draining", 1)
	early, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	equal(t, "the error of a caller who will not wait", p.Signal(early, unix.SIGHUP), context.DeadlineExceeded)

	go func() { results <- p.Signal(bounded(t), unix.SIGHUP) }()
	writeFile(t, k.path("local/go"), "", 0o644)
	testkit.Must(t, errors.Join(<-results, <-results))
	k.stdout.await(t, "hup", 1)
	equal(t, "output", k.stdout.String(), "ready\ndraining\nready\nhup\n")
}

// The restarts are another plugin's, so this one learns of them only from the shim.
func TestRequestsBetweenTwoProcessesDoNotFail(t *testing.T) {
	t.Parallel()
	k := newTask(t, detached+idle)
	restarter := k.start()
	p := k.attach(restarter.Ref())
	restarted := make(chan error, 1)
	go func() {
		var err error
		for i := 0; i < 30 && err == nil; i++ {
			err = restarter.Restart(bounded(t), unix.SIGKILL, 0)
		}
		restarted <- err
	}()
	signalled := make(chan error)
	go func() {
		var err error
		for len(restarted) == 0 && err == nil {
			err = p.Signal(bounded(t), unix.SIGWINCH)
		}
		signalled <- err
	}()
	var err error
	for len(restarted) == 0 && err == nil {
		_, err = p.Exec(bounded(t), Session{Command: []string{"true"}})
	}
	testkit.Must(t, errors.Join(err, <-signalled))
	testkit.Must(t, <-restarted)
}

func TestStopEndsTheWaitOfAQueuedSignal(t *testing.T) {
	t.Parallel()
	k := newTask(t, slowToArm)
	p := k.startReady()
	results := make(chan error)
	go func() { results <- p.Restart(bounded(t), unix.SIGTERM, time.Hour) }()
	k.stdout.await(t, "draining", 1)
	go func() { results <- p.Signal(bounded(t), unix.SIGHUP) }()
	testkit.Must(t, p.Stop(bounded(t), unix.SIGKILL, 0))
	for range 2 {
		equal(t, "error", <-results, ErrNotRunning)
	}
}

func TestStoppedShimIsNamedAndRunsNoAbandonedCommand(t *testing.T) {
	t.Parallel()
	k := newTask(t, idle)
	p := k.start()
	testkit.Must(t, unix.Kill(p.Ref().PID, unix.SIGSTOP))
	eventually(t, "the shim to stop", func() bool { stat, _ := proc.ReadStat(p.Ref().PID); return stat.Stopped })
	results := make(chan error)
	go func() { results <- p.Signal(bounded(t), unix.SIGWINCH) }()
	for _, tty := range []bool{false, true} {
		go func() {
			_, err := p.Exec(bounded(t), Session{Command: []string{"touch", "local/ran"}, TTY: tty})
			results <- err
		}()
	}
	for range 3 {
		if err := <-results; err == nil || !strings.Contains(err.Error(), "kill -CONT") {
			t.Errorf("got %v, want an error that says how to continue the shim", err)
		}
	}
	testkit.Must(t, unix.Kill(p.Ref().PID, unix.SIGCONT))
	allowed(t, p, "true")
	if _, err := os.Stat(k.path("local/ran")); err == nil {
		t.Error("a command ran after its caller was told that it had failed")
	}
}

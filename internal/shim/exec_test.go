package shim

import (
	"context"
	"errors"
	"io"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/protocol"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestExecPassesInputOutputAndExitCode(t *testing.T) {
	t.Parallel()
	p := newTask(t, idle).start()
	input := strings.Repeat("0123456789abcde\n", 200_000)
	var stdout, stderr strings.Builder
	exit, err := p.Exec(bounded(t), Session{
		Command: []string{"sh", "-c", "cat /dev/stdin; echo problem >/dev/stderr; exit 9"},
		Stdin:   strings.NewReader(input), Stdout: &stdout, Stderr: &stderr,
	})
	testkit.Must(t, err)
	equal(t, "exit code", exit.Code, 9)
	equal(t, "whether all output arrived", stdout.String() == input, true)
	equal(t, "error output", stderr.String(), "problem\n")
}

func TestExecSharesAllThatTheTaskHas(t *testing.T) {
	t.Parallel()
	const describe = `id; pwd; env | grep -v ^_LEAF_SESSION= | sort; readlink /proc/self/ns/mnt; readlink /proc/self/ns/net; cat /proc/self/cgroup
		grep -E '^(Cap|NoNewPrivs)' /proc/self/status; ls /var 2>&1; echo ready`
	k := newTask(t, describe+"; "+idle)
	k.spec.WorkDir = k.path("local")
	out, _ := inside(t, k.startReady(), describe)
	equal(t, "the session's view", out, strings.TrimSpace(k.stdout.String()))
}

func TestExecCanSignalTheTask(t *testing.T) {
	t.Parallel()
	p := newTask(t, exitsOnUSR1).startReady()
	_, _ = p.Exec(bounded(t), Session{Command: []string{"sh", "-c", "kill -USR1 $(cat local/pid)"}})
	equal(t, "exit code", waitExit(t, p).Code, 23)
}

func TestExecOnATerminal(t *testing.T) {
	t.Parallel()
	p := newTask(t, idle).start()
	var screen log
	keys, typing := io.Pipe()
	defer typing.Close()
	sizes := make(chan TerminalSize, 1)
	sizes <- TerminalSize{Height: 24, Width: 80}
	ended := make(chan Exit)
	go func() {
		exit, err := p.Exec(bounded(t), Session{
			Command: []string{"sh", "-c", `trap 'stty size' WINCH; trap 'exit 4' INT; read name; echo "hello $name on $TERM" >/dev/tty; stty size; ` + idle},
			TTY:     true, Stdin: keys, Stdout: &screen, Resize: sizes,
		})
		if err != nil {
			t.Error(err)
		}
		ended <- exit
	}()
	_, _ = io.WriteString(typing, "world\r")
	screen.await(t, "hello world on xterm\r\n24 80", 1)
	sizes <- TerminalSize{}
	sizes <- TerminalSize{Height: 50, Width: 132}
	screen.await(t, "50 132", 1)
	_, _ = io.WriteString(typing, "\x03")
	equal(t, "exit code after Ctrl-C", (<-ended).Code, 4)
	equal(t, "whether the size was ever 0 by 0", strings.Contains(screen.String(), "\n0 0"), false)
}

func TestEndOfInputEndsATerminalsReader(t *testing.T) {
	t.Parallel()
	var screen log
	exit, err := newTask(t, idle).start().Exec(bounded(t), Session{
		Command: []string{"wc", "-c"}, TTY: true, Stdin: strings.NewReader("no newline"), Stdout: &screen,
	})
	testkit.Must(t, err)
	equal(t, "exit code", exit.Code, 0)
	screen.await(t, "10", 1)
}

func TestExecDoesNotWaitForWhatItLeftRunning(t *testing.T) {
	t.Parallel()
	k := newTask(t, idle)
	out, _ := inside(t, k.start(), "sleep 1000 & echo done")
	equal(t, "output", out, "done")
	k.awaitSleepers(2)
}

func TestEndOfContextKillsTheSessionAlone(t *testing.T) {
	t.Parallel()
	k := newTask(t, idle)
	p := k.start()
	ctx, cancel := context.WithCancel(t.Context())
	ended := make(chan error)
	go func() {
		_, err := p.Exec(ctx, Session{Command: []string{"sh", "-c", "trap '' TERM HUP; sleep 1000 & sleep 1000; :"}})
		ended <- err
	}()
	k.awaitSleepers(3)
	cancel()
	equal(t, "error", <-ended, context.Canceled)
	k.awaitSleepers(1)
}

func TestStopEndsSessions(t *testing.T) {
	t.Parallel()
	k := newTask(t, idle)
	p := k.start()
	ended := make(chan Exit)
	go func() {
		exit, _ := p.Exec(bounded(t), Session{Command: []string{"sleep", "1000"}})
		ended <- exit
	}()
	k.awaitSleepers(2)
	testkit.Must(t, p.Stop(bounded(t), unix.SIGKILL, 0))
	equal(t, "the session's signal", (<-ended).Signal, 9)
	_, err := p.Exec(bounded(t), Session{Command: []string{"true"}})
	equal(t, "the error after the end", err, ErrNotRunning)
}

type brokenWriter struct{}

func (brokenWriter) Write([]byte) (int, error) { return 0, errors.New("the user hung up") }

func TestExecEndsWhenNobodyTakesItsOutput(t *testing.T) {
	t.Parallel()
	exit, err := newTask(t, idle).start().Exec(bounded(t), Session{Command: []string{"yes"}, Stdout: brokenWriter{}})
	testkit.Must(t, err)
	equal(t, "signal", exit.Signal, int(unix.SIGPIPE))
}

func TestBadExecLeavesTheTaskRunning(t *testing.T) {
	t.Parallel()
	p := newTask(t, idle).start()
	for want, command := range map[string][]string{
		"no command": nil,
		"not found":  {"no-such-program"},
		"NUL":        {"echo", "a\x00b"},
		"too long":   {"echo", strings.Repeat("x", 1<<20)},
		"exceed":     {"echo", strings.Repeat("x", protocol.MaxMessage)},
	} {
		for _, tty := range []bool{false, true} {
			if _, err := p.Exec(bounded(t), Session{Command: command, TTY: tty}); err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("got %v, want an error with %q", err, want)
			}
		}
	}
	_, code := inside(t, p, "true")
	equal(t, "exit code", code, 0)
}

func TestAbandonedScriptLeavesNothingThatItDetached(t *testing.T) {
	t.Parallel()
	k := newTask(t, detached+idle)
	p := k.start()
	allowed(t, p, "setsid sleep 1000 >/dev/null 2>&1 &")
	ctx, cancel := context.WithCancel(t.Context())
	ended := make(chan error)
	go func() {
		_, err := p.Exec(ctx, Session{Command: []string{"sh", "-c", `setsid env -i TEST_TASK=$TEST_TASK sleep 1000 &
			(setsid sh -c 'sleep 1000; :' >/dev/null 2>&1 &); sleep 1000; :`}})
		ended <- err
	}()
	k.awaitSleepers(7)
	cancel()
	equal(t, "error", <-ended, context.Canceled)
	k.awaitSleepers(4)
	allowed(t, p, "true")
	k.awaitSleepers(4)
}

package shim

import (
	"bufio"
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/proc"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/protocol"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

const exitsOnUSR1 = `trap 'exit 23' USR1; echo $$ >local/pid; echo ready; ` + idle

// endBehindOurBack makes a task exit while nobody is attached to its shim.
func endBehindOurBack(t *testing.T, k *task, p *Process) {
	t.Helper()
	p.Detach()
	text, err := os.ReadFile(k.path("local/pid"))
	testkit.Must(t, err)
	var pid int
	testkit.Must(t, json.Unmarshal(text, &pid))
	testkit.Must(t, unix.Kill(pid, unix.SIGUSR1))
	k.requireNothingRuns()
}

func TestAttachTakesOverARunningTask(t *testing.T) {
	t.Parallel()
	k := newTask(t, exitsOnUSR1)
	first := k.startReady()
	first.Detach()
	_, err := first.Wait(bounded(t))
	equal(t, "Wait's error after Detach", err, ErrDetached)

	p := k.attach(first.Ref())
	testkit.Must(t, p.Signal(bounded(t), unix.SIGUSR1))
	equal(t, "exit code", waitExit(t, p).Code, 23)
}

func TestExitWhileDetachedKeepsItsCode(t *testing.T) {
	t.Parallel()
	k := newTask(t, exitsOnUSR1)
	p := k.startReady()
	endBehindOurBack(t, k, p)
	equal(t, "exit code", waitExit(t, k.attach(p.Ref())).Code, 23)
}

func TestLostResultIsAFailure(t *testing.T) {
	t.Parallel()
	k := newTask(t, exitsOnUSR1)
	p := k.startReady()
	endBehindOurBack(t, k, p)
	for _, damaged := range []string{"", "{}", `{"version":1,"exit":{}}`, `{"version":1,"exit":{"code":0`} {
		writeFile(t, filepath.Join(k.dir, protocol.ExitFile), damaged, 0o600)
		if exit := waitExit(t, k.attach(p.Ref())); exit.Code == 0 || exit.Failure == "" {
			t.Errorf("result %q gave %+v, want a failure", damaged, exit)
		}
	}
}

func TestEmptiedStateDirLosesNothing(t *testing.T) {
	t.Parallel()
	k := newTask(t, exitsOnUSR1)
	first := k.startReady()
	first.Detach()
	testkit.Must(t, os.RemoveAll(filepath.Dir(k.dir)))
	p := k.attach(first.Ref())
	out, _ := inside(t, p, "echo reached")
	equal(t, "output", out, "reached")

	p.Detach()
	testkit.Must(t, os.RemoveAll(filepath.Dir(k.dir)))
	endBehindOurBack(t, k, p)
	equal(t, "exit code", waitExit(t, k.attach(p.Ref())).Code, 23)
}

func TestKilledShimFailsTheTaskAndLeavesNoOrphan(t *testing.T) {
	t.Parallel()
	for _, attached := range []bool{true, false} {
		k := newTask(t, detached+idle)
		p := k.start()
		k.awaitSleepers(3)
		if !attached {
			p.Detach()
		}
		testkit.Must(t, unix.Kill(p.Ref().PID, unix.SIGKILL))
		if !attached {
			p = k.attach(p.Ref())
		}
		if exit := waitExit(t, p); exit.Code == 0 || !strings.Contains(exit.Failure, "unknown") {
			t.Errorf("exit is %+v, want a failure", exit)
		}
		equal(t, "number of processes left", len(k.processes()), 0)
	}
}

func TestShimOutlastsTheSignalsOfAShutdown(t *testing.T) {
	t.Parallel()
	p := newTask(t, exitsOnUSR1).startReady()
	for _, sig := range []unix.Signal{unix.SIGTERM, unix.SIGHUP, unix.SIGINT, unix.SIGPIPE} {
		testkit.Must(t, unix.Kill(p.Ref().PID, sig))
	}
	testkit.Must(t, p.Signal(bounded(t), unix.SIGUSR1))
	equal(t, "exit code", waitExit(t, p).Code, 23)
}

func TestStopDoesWithoutAShimThatHangs(t *testing.T) {
	t.Parallel()
	k := newTask(t, detached+idle)
	p := k.start()
	k.awaitSleepers(3)
	testkit.Must(t, unix.Kill(p.Ref().PID, unix.SIGSTOP))
	testkit.Must(t, p.Stop(bounded(t), unix.SIGTERM, 0))
	equal(t, "signal", waitExit(t, p).Signal, 9)
	equal(t, "number of processes left", len(k.processes()), 0)
}

// The process that holds the number here is another task's shim.
func TestReusedNumberIsNeverSignalled(t *testing.T) {
	t.Parallel()
	holder := newTask(t, exitsOnUSR1).startReady()
	otherBoot, otherStart := holder.Ref(), holder.Ref()
	otherBoot.BootID = "00000000-0000-0000-0000-000000000000"
	otherStart.StartTime--
	otherStart.Cgroup = Ref{}.Cgroup
	k := newTask(t, "")

	_, err := Attach(k.dir, otherBoot)
	equal(t, "the error after a reboot", err, proc.ErrGone)
	p := k.attach(otherStart)
	if exit := waitExit(t, p); exit.Failure == "" {
		t.Errorf("exit is %+v, want a failure", exit)
	}
	testkit.Must(t, p.Destroy())
	for _, ref := range []Ref{otherBoot, otherStart} {
		testkit.Must(t, protocol.Dir(k.dir).WriteJSON(protocol.RefFile, ref))
		testkit.Must(t, Reap(k.dir))
	}

	testkit.Must(t, holder.Signal(bounded(t), unix.SIGUSR1))
	equal(t, "the holder's exit code", waitExit(t, holder).Code, 23)
}

func TestDamagedRefIsRefused(t *testing.T) {
	boot, err := proc.ReadBootID()
	testkit.Must(t, err)
	for _, ref := range []Ref{{}, {BootID: boot}, {BootID: boot, PID: -1}, {BootID: boot, PID: 1}} {
		if _, err := Attach(t.TempDir(), ref); err == nil {
			t.Errorf("attached to %+v", ref)
		}
	}
}

func TestStartReplacesWhatRunsFromItsDirectory(t *testing.T) {
	t.Parallel()
	k := newTask(t, detached+idle)
	p, err := forkAndStart(bounded(t), k.dir, k.spec)
	testkit.Must(t, err)
	k.awaitSleepers(3)
	p.Detach()
	k.collectLogs()
	k.spec.Args[1] = idle
	k.start()
	k.awaitSleepers(1)
}

// Kills a real plugin process at moments spread over the length of one start.
func TestCrashDuringAStartLeavesNoOrphan(t *testing.T) {
	t.Parallel()
	const moments = 24
	k := newTask(t, detached+idle)
	k.spec.StdoutPath, k.spec.StderrPath = os.DevNull, os.DevNull
	spec, err := json.Marshal(k.spec)
	testkit.Must(t, err)
	var whole time.Duration
	for moment := moments; moment >= 0; moment-- {
		plugin := exec.CommandContext(t.Context(), "/proc/self/exe", "probe", "start", k.dir)
		plugin.Stdin = bytes.NewReader(spec)
		out, err := plugin.StdoutPipe()
		testkit.Must(t, err)
		testkit.Must(t, plugin.Start())
		lines := bufio.NewScanner(out)
		lines.Scan()
		if began := time.Now(); moment == moments {
			lines.Scan()
			equal(t, "the plugin's output", lines.Text(), "started")
			whole = time.Since(began)
		} else {
			time.Sleep(whole * time.Duration(moment*moment) / (moments * moments))
		}
		testkit.Must(t, plugin.Process.Kill())
		_ = plugin.Wait()

		testkit.Must(t, Reap(k.dir))
		k.requireNothingRuns()
		if _, err := os.Lstat(k.dir); err == nil {
			t.Fatal("the directory is still there")
		}
	}
}

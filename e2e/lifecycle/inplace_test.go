package lifecycle_test

import (
	"maps"
	"os"
	"strings"
	"testing"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// drains leaves on SIGUSR2 once local/go exists, and dies of SIGHUP in its first moments.
const drains = `trap 'echo draining; until rm local/go 2>/dev/null; do sleep 0.05; done; exit 0' USR2; trap 'exit 5' INT
	sleep 0.3; trap 'echo hup' HUP; ` + serving

func (r run) renew(t *testing.T) {
	t.Helper()
	if output, err := r.Client.Command(t, r.c.PluginBinary(t), "renew", "-state-dir", r.Client.StateDir, r.AllocID).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
}

// These have a client of their own, whose issuer can renew on demand.
func TestReloadsInPlace(t *testing.T) {
	t.Parallel()
	c := shared.Get(t)
	c.AddNomad(t, cluster.NomadConfig{Plugin: `issuer = "servers"`, HCL: `datacenter = "renewing"`}).WaitReady(t)
	restarting := map[string]any{"change_mode": "restart", "splay": "0s", "restart_signal": "SIGUSR2", "restart_timeout": "5m"}
	for name, test := range map[string]struct {
		script string
		config map[string]any
		check  func(*testing.T, run)
	}{
		"signal during a restart": {drains, restarting, signalDuringARestart},
		"stop during a restart":   {drains, restarting, stopDuringARestart},
		"restart_timeout ends the process and its sessions": {
			`trap 'echo refused' TERM; ` + serving, map[string]any{"change_mode": "restart", "splay": "0s", "restart_timeout": "1s"}, restartByForce,
		},
		"script that times out": {serving, map[string]any{"change_mode": "script", "change_script": []map[string]any{{
			"command": "/bin/sh", "timeout": "2s",
			"args": []string{"-c", `setsid tail -f /dev/null & (setsid tail -f /dev/null >/dev/null 2>&1 &); touch local/ran; wait`},
		}}}, scriptThatTimesOut},
		"signal waits for a handler": {
			`trap 'trap "echo reloaded" HUP' USR1; trap 'exit 0' INT; while sleep 0.5; do echo tick; done & ` + serving,
			map[string]any{"change_mode": "signal"}, reloadWaitsForAHandler,
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			j := newJob("leaf", test.script)
			j.Datacenters = []string{"renewing"}
			maps.Copy(j.task.Config, test.config)
			test.check(t, j.start(t, c))
		})
	}
}

func signalDuringARestart(t *testing.T, r run) {
	r.renew(t)
	r.WaitLog(t, "draining", 1)
	signalled := make(chan error, 1)
	go func() {
		signalled <- r.c.Nomad.Allocations().Signal(&nomad.Allocation{ID: r.AllocID}, nil, r.Name, "SIGHUP")
	}()
	r.WaitEvent(t, nomad.TaskSignaling)
	testkit.Must(t, os.WriteFile(r.Path("local/go"), nil, 0o644))
	testkit.Must(t, <-signalled)
	r.WaitLog(t, "hup", 1)
	equal(t, "output", r.Stdout(), "ready\ndraining\nready\nhup\n")
	equal(t, "the exit", r.ending(t), "no exit")
}

func stopDuringARestart(t *testing.T, r run) {
	r.renew(t)
	r.WaitLog(t, "draining", 1)
	r.job.Stop(t)
	equal(t, "output", r.Stdout(), "ready\ndraining\n")
	equal(t, "the exit", r.ending(t), "code=5 signal=0 oom=false")
}

func restartByForce(t *testing.T, r run) {
	session := r.c.NomadCommand(t, "alloc", "exec", "-t=false", r.AllocID, "tail", "-f", "/dev/null")
	testkit.Must(t, session.Start())
	r.waitProcesses(t, "tail", 1)
	r.renew(t)
	r.WaitLog(t, "ready", 2)
	_ = session.Wait()
	equal(t, "the session's exit code", session.ProcessState.ExitCode(), 137)
	equal(t, "output", r.Stdout(), "ready\nrefused\nready\n")
	equal(t, "restarts that Nomad saw", r.State(t).Restarts, 0)
}

func scriptThatTimesOut(t *testing.T, r run) {
	r.renew(t)
	first := r.waitProcesses(t, "tail", 2)
	r.WaitEvent(t, "did not finish")
	// A retry has its own, so the number would not tell.
	cluster.Until(t, "the end of what the script detached", func() bool {
		left := r.processes()
		return left[first[0]] == "" && left[first[1]] == ""
	})
	equal(t, "the exit", r.ending(t), "no exit")
}

func reloadWaitsForAHandler(t *testing.T, r run) {
	r.renew(t)
	r.WaitLog(t, "tick", 9) // past the age up to which every process is spared
	r.signal(t, "SIGUSR1")
	r.WaitLog(t, "reloaded", 1)
	equal(t, "the number of starts", strings.Count(r.Stdout(), "ready"), 1)
}

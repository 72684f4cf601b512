package lifecycle_test

import (
	"bytes"
	"crypto/tls"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	nomad "github.com/hashicorp/nomad/api"
	"github.com/prometheus/procfs"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

const responsive = `trap 'echo pong' USR1; trap 'exit 23' USR2; trap 'exit 0' INT; ` + serving

// survivor is a task that must not notice what happens to the client.
type survivor struct {
	run
	pid   int
	pair  tls.Certificate
	pongs int
}

func startSurvivor(t *testing.T, c *cluster.Cluster) *survivor {
	r := newJob("leaf", responsive).start(t, c)
	return &survivor{run: r, pid: r.mainProcess(t), pair: r.Certificate(t)}
}

func (r run) mainProcess(t *testing.T) int {
	t.Helper()
	r.waitProcesses(t, "sleep", 1)
	return r.waitProcesses(t, "sh", 1)[0]
}

// waitReachable waits until the client and the plugin have the task in hand again.
func (r run) waitReachable(t *testing.T) {
	t.Helper()
	alloc := r.Alloc(t)
	cluster.Eventually(t, "the task to be recovered", func() error {
		_, err := r.Client.API.Allocations().Exec(t.Context(), alloc, r.Name, false, []string{"true"}, strings.NewReader(""), io.Discard, io.Discard, nil, nil)
		return err
	})
}

// requireIntact shows that the same process has the same certificate, takes
// signals and still reaches the logs.
func (s *survivor) requireIntact(t *testing.T) {
	t.Helper()
	s.waitReachable(t)
	cluster.Eventually(t, "a signal to be taken", func() error {
		return s.Client.API.Allocations().Signal(&nomad.Allocation{ID: s.AllocID}, nil, s.Name, "SIGUSR1")
	})
	s.pongs++
	s.WaitLog(t, "pong", s.pongs)
	equal(t, "the process", s.processes()[s.pid], "sh")
	equal(t, "the number of starts", strings.Count(s.Stdout(), "ready"), 1)
	equal(t, "whether the certificate is the same", s.Certificate(t).Leaf.Equal(s.pair.Leaf), true)
}

// requireStops shows that a recovered task still ends properly.
func (s *survivor) requireStops(t *testing.T) {
	t.Helper()
	s.job.Stop(t)
	equal(t, "the exit", s.ending(t), "code=0 signal=0 oom=false")
	equal(t, "restarts", s.State(t).Restarts, 0)
	equal(t, "the number of processes left", len(s.processes()), 0)
}

// Consul answers the plugin nothing meanwhile, and one task ends during each absence.
func TestCoreRecovery(t *testing.T) {
	c := shared.Get(t)
	client := c.Client
	absences := []struct {
		name       string
		begin, end func(cluster.TB)
	}{
		{"plugin crash", func(t cluster.TB) { testkit.Must(t, syscall.Kill(client.PluginPID(t), syscall.SIGSTOP)) }, client.KillPlugin},
		{"clean restart", client.Stop, client.Launch},
		{"killed client", client.Kill, client.Launch},
	}
	var leavers []run
	for range absences {
		leavers = append(leavers, newJob("leaf", responsive).submit(t, c))
	}
	s := startSurvivor(t, c)
	for _, leaver := range leavers {
		leaver.WaitRunning(t)
	}
	c.Proxy.Hang()
	defer client.WaitReady(t)
	defer c.Proxy.Restore()

	for i, absence := range absences {
		t.Run(absence.name, func(t *testing.T) {
			leaver := leavers[i]
			pid := leaver.mainProcess(t)
			absence.begin(t)
			testkit.Must(t, syscall.Kill(pid, syscall.SIGUSR2))
			leaver.waitProcesses(t, "sleep", 0)
			absence.end(t)

			s.requireIntact(t)
			leaver.WaitDead(t)
			equal(t, "the exit that happened meanwhile", leaver.ending(t), "code=23 signal=0 oom=false")
		})
	}
	// From our record, and as the same user, whom Nomad has forgotten by now.
	user, _ := s.exec(t, "id -u")
	equal(t, "restarts", s.State(t).Restarts, 0)
	s.Restart(t)
	userNow, _ := s.exec(t, `test -r "$LEAF_KEY_FILE" && id -u`)
	equal(t, "the user after a restart", userNow, user)
}

func TestUpgradeAndRollback(t *testing.T) {
	const otherVersion = "99.0.0"
	other := filepath.Join(t.TempDir(), "nomad-driver-leaf")
	build := exec.CommandContext(t.Context(), "go", "build", "-trimpath", "-o", other,
		"-ldflags", "-s -w -X github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/version.version="+otherVersion, "../../cmd/nomad-driver-leaf")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if output, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	c := shared.Get(t)
	switchTo := func(binary string) {
		c.Client.Config.PluginBinary = binary
		c.Client.Restart(t)
		cluster.Until(t, "the node to show the build", func() bool {
			return (c.Client.Node(t).Attributes["driver.leaf.version"] == otherVersion) == (binary == other)
		})
	}
	old := startSurvivor(t, c)
	switchTo(other)
	old.requireIntact(t)
	young := startSurvivor(t, c)
	switchTo("")
	for _, s := range []*survivor{old, young} {
		s.requireIntact(t)
		s.requireStops(t)
	}
}

// The new settings would not even start this task, and the old state_dir is emptied.
func TestRecoveryUnderChangedSettings(t *testing.T) {
	c := shared.Get(t)
	s := startSurvivor(t, c)
	c.Client.Config.Plugin = "state_dir = \"@DIR@/moved\"\nallow_commands = false\nsandbox = \"none\""
	c.Client.Restart(t)
	s.requireIntact(t)
	refused := newJob("leaf", serving).submit(t, c)
	refused.WaitEvent(t, "allow_commands")

	c.Client.Stop(t)
	testkit.Must(t, os.RemoveAll(c.Client.StateDir))
	c.Client.Config.Plugin = pluginSettings()
	c.Client.Start(t)
	s.requireIntact(t)
	s.requireStops(t)
}

func TestRecoveryFromACrashDuringAStart(t *testing.T) {
	c := shared.Get(t)
	for name, crash := range map[string]func(cluster.TB){
		"plugin": c.Client.KillPlugin,
		"client": func(t cluster.TB) { c.Client.Kill(t); c.Client.Launch(t) },
	} {
		t.Run(name, func(t *testing.T) {
			j := newJob("leaf", responsive)
			j.task.Config["service"] = "crashing-" + name
			c.Proxy.Hang()
			defer c.Proxy.Restore()
			r := j.submit(t, c)
			r.WaitEvent(t, nomad.TaskDriverMessage+": ")
			crash(t)
			c.Proxy.Restore()

			r.WaitRunning(t)
			r.WaitLog(t, "ready", 1)
			r.mainProcess(t)
			r.job.Stop(t)
			equal(t, "the number of processes left", len(r.processes()), 0)
		})
	}
	c.Client.WaitReady(t)
}

func TestRecoveryFromAKilledShim(t *testing.T) {
	t.Parallel()
	r := newJob("leaf", detached+serving).start(t, shared.Get(t))
	r.waitProcesses(t, "sleep", 3)
	testkit.Must(t, syscall.Kill(r.shim(t), syscall.SIGKILL))

	equal(t, "whether the task failed", r.WaitDead(t).Failed, true)
	r.WaitEvent(t, "unknown")
	equal(t, "the number of processes left", len(r.processes()), 0)
}

// Nomad does not mount secrets/ or the task's view of its directories again after a reboot.
func TestRecoveryAfterAReboot(t *testing.T) {
	c := shared.Get(t)
	r := newJob("leaf", `grep -q 'PRIVATE KEY' "$LEAF_KEY_FILE" && touch "$NOMAD_TASK_DIR/a" "$NOMAD_ALLOC_DIR/b" &&
		! ln -s / "$NOMAD_ALLOC_DIR/logs/c" 2>/dev/null || exit 1; `+responsive).start(t, c)
	r.mainProcess(t)

	reboot(t, c)
	equal(t, "the number of processes left", len(r.processes()), 0)
	testkit.Must(t, os.RemoveAll(r.Path("secrets/tls")))
	c.Client.Start(t)

	r.WaitLog(t, "ready", 2)
	r.mainProcess(t)
	r.waitReachable(t)
	equal(t, "whether the task failed", r.State(t).Failed, false)
}

// reboot leaves the client's node with no process, mount or runtime file, and
// makes what Nomad has stored belong to an earlier boot.
func reboot(t *testing.T, c *cluster.Cluster) {
	c.Client.Kill(t)
	doomed := slices.DeleteFunc(c.Processes(t), func(pid int) bool { return pid == c.Server.PID() || pid == c.ConsulAgent.PID() })
	for _, sig := range []syscall.Signal{syscall.SIGSTOP, syscall.SIGKILL} {
		for _, pid := range doomed {
			_ = syscall.Kill(pid, sig) // it may have ended with its parent
		}
	}
	cluster.Until(t, "the node's processes to end", func() bool {
		return !slices.ContainsFunc(c.Processes(t), func(pid int) bool { return slices.Contains(doomed, pid) })
	})
	mounts, err := procfs.GetMounts()
	testkit.Must(t, err)
	for _, mount := range slices.Backward(mounts) {
		if strings.HasPrefix(mount.MountPoint, filepath.Dir(c.Client.DataDir)+"/") {
			_ = syscall.Unmount(mount.MountPoint, syscall.MNT_DETACH) // it may have gone with a peer
		}
	}
	testkit.Must(t, os.RemoveAll(c.Client.StateDir))

	bootID, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	testkit.Must(t, err)
	bootID = bytes.TrimSpace(bootID)
	path := filepath.Join(c.Client.DataDir, "client", "state.db")
	state, err := os.ReadFile(path)
	testkit.Must(t, err)
	if !bytes.Contains(state, bootID) {
		t.Fatal("no handle in Nomad's state holds the boot ID")
	}
	testkit.Must(t, os.WriteFile(path, bytes.ReplaceAll(state, bootID, bytes.Repeat([]byte("0"), len(bootID))), 0o600))
}

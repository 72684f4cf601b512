package shim

import (
	"cmp"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/cgroup"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/rlimit"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestGuestLimitsAreSet(t *testing.T) {
	needGuest(t)
	t.Parallel()
	k := newTask(t, idle)
	r := &k.spec.Resources
	r.MemoryMB, r.MemoryMaxMB, r.CPUShares, r.CPUSet = 32, 64, 2048, "1"
	if cgroup.Detect() == cgroup.V1 {
		r.CgroupPath = "/sys/fs/cgroup/cpuset/nomad/reserve/" + k.spec.AllocID + ".web"
	}
	p := k.start()
	g := p.Ref().Cgroup
	want := map[string]string{g.Unified + "/memory.low": "33554432", g.Unified + "/memory.max": "67108864", g.Unified + "/cpu.weight": "174"}
	want[g.Unified+"/memory.swap.max"] = "0"
	if g.Unified == "" {
		// Not the soft limit: current kernels take it and ignore it.
		want = map[string]string{g.Memory + "/memory.limit_in_bytes": "67108864", g.Memory + "/memory.swappiness": "0", g.CPU + "/cpu.shares": "2048"}
	}
	for path, value := range want {
		got, _ := inside(t, p, "cat "+path)
		equal(t, path, got, value)
	}
	allowed(t, p, `grep -E '^Cpus_allowed_list:.1$' /proc/self/status`)

	testkit.Must(t, p.Destroy())
	for _, dir := range []string{g.Unified, g.Freezer, g.Memory, g.CPU, g.CPUSet} {
		if _, err := os.Stat(dir); err == nil {
			t.Errorf("cgroup %s is left", dir)
		}
	}
}

func TestGuestOOMKillIsReportedAndSparesTheShim(t *testing.T) {
	needGuest(t)
	// As under Nomad's own service unit.
	testkit.Must(t, os.WriteFile("/proc/self/oom_score_adj", []byte("-1000"), 0))
	defer func() { testkit.Must(t, os.WriteFile("/proc/self/oom_score_adj", []byte("0"), 0)) }()
	for _, script := range []string{`exec "$SELF" probe allocate 128`, `"$SELF" probe allocate 128; exit $?`} {
		k := newTask(t, script)
		k.spec.Resources.MemoryMB = 32
		if exit := waitExit(t, k.start()); !exit.OOMKilled || exit.Code != 137 || exit.Failure != "" {
			t.Errorf("%s: exit is %+v, want an OOM kill", script, exit)
		}
	}
}

func TestGuestEarlierOOMKillIsNotBlamedForAStop(t *testing.T) {
	needGuest(t)
	t.Parallel()
	k := newTask(t, `"$SELF" probe allocate 128; echo survived; `+idle)
	k.spec.Resources.MemoryMB = 32
	p := k.start()
	k.stdout.await(t, "survived", 1)
	equal(t, "the number of OOM kills", p.Ref().Cgroup.OOMKills(), 1)
	testkit.Must(t, p.Stop(bounded(t), unix.SIGKILL, 0))
	equal(t, "OOMKilled", waitExit(t, p).OOMKilled, false)
}

func TestGuestMemoryMaxLetsATaskPassItsReservation(t *testing.T) {
	needGuest(t)
	t.Parallel()
	for _, limit := range []int64{128, -1} {
		k := newTask(t, `exec "$SELF" probe allocate 64`)
		k.spec.Resources.MemoryMB, k.spec.Resources.MemoryMaxMB = 16, limit
		testkit.Must(t, k.startReady().Destroy())
	}
}

func TestGuestShimStaysOutsideTheTasksCgroups(t *testing.T) {
	needGuest(t)
	t.Parallel()
	k := newTask(t, idle)
	p := k.start()
	testkit.Must(t, p.Restart(bounded(t), unix.SIGKILL, time.Second))
	allowed(t, p, "grep $TEST_TASK /proc/self/cgroup")
	threads, _ := filepath.Glob("/proc/" + strconv.Itoa(p.Ref().PID) + "/task/*/cgroup")
	for _, path := range threads {
		if membership, _ := os.ReadFile(path); strings.Contains(string(membership), "nomad") {
			t.Errorf("%s:\n%s", path, membership)
		}
	}
	equal(t, "whether any thread was seen", len(threads) > 0, true)
}

// From 1.7 on Nomad makes the cgroups, and keeps them from one start to the next.
func TestGuestNomadsCgroupsAreClearedOfLeftoversAndKept(t *testing.T) {
	needGuest(t)
	t.Parallel()
	k := newTask(t, detached+idle)
	nomads, err := cgroup.Locate(k.spec.AllocID, "web", k.spec.Resources)
	testkit.Must(t, err)
	testkit.Must(t, nomads.Prepare(cgroup.Resources{}))
	first := k.start()
	k.awaitSleepers(3)
	first.Detach()
	testkit.Must(t, unix.Kill(first.Ref().PID, unix.SIGKILL))
	testkit.Must(t, os.RemoveAll(k.dir))

	k.spec.Args[1] = idle
	p := k.start()
	k.awaitSleepers(1)
	testkit.Must(t, p.Destroy())
	for _, dir := range nomads.Ours {
		testkit.Must(t, os.Remove(dir))
	}
}

func TestGuestTemporaryFilesCountAgainstTheLimit(t *testing.T) {
	needGuest(t)
	t.Parallel()
	for _, dir := range []string{"/tmp", "/dev/shm"} {
		k := newTask(t, "head -c 4000000 /dev/zero >"+dir+"/small && echo fits && exec head -c 64000000 /dev/zero >"+dir+"/large")
		k.spec.Resources.MemoryMB = 16
		equal(t, "whether filling "+dir+" ended in an OOM kill", waitExit(t, k.start()).OOMKilled, true)
		k.stdout.await(t, "fits", 1)
	}
}

func TestGuestPidsLimitCountsTheTaskAlone(t *testing.T) {
	needGuest(t)
	t.Parallel()
	// The shell ends at the first fork that fails. It waits for its start to finish,
	// because on cgroup v1 the limit is one higher until then.
	k := newTask(t, `until [ -e local/started ]; do :; done; for i in 1 2 3 4 5 6; do sleep 1000 & echo $i; done`)
	k.spec.Resources.Pids = 4
	p := k.start()
	writeFile(t, k.path("local/started"), "", 0o644)
	waitExit(t, p)
	testkit.Must(t, p.Destroy())
	<-k.stdout.closed
	equal(t, "the children that started", k.stdout.String(), "1\n2\n3\n")

	k = newTask(t, "echo ready; exec sleep 1000")
	k.spec.Resources.Pids = 1
	p = k.startReady()
	if _, err := p.Exec(bounded(t), Session{Command: []string{"true"}}); err == nil || !strings.Contains(err.Error(), "pids_limit") {
		t.Errorf("a session past the limit: got %v, want the cause", err)
	}
	testkit.Must(t, p.Destroy())
	if _, err := os.Stat(cmp.Or(p.Ref().Cgroup.Unified, p.Ref().Cgroup.Pids)); err == nil {
		t.Error("the cgroup is left")
	}
}

// On cgroup v1 a thread of the shim is in the task's cgroup while it starts a process.
func TestGuestPidsLimitLeavesTheTaskItsRoomWhileAProcessStarts(t *testing.T) {
	needGuest(t)
	t.Parallel()
	// There is room for the shell, its child and a session. The shell ends at the first fork that fails.
	k := newTask(t, `echo ready; while :; do (:); done`)
	k.spec.Resources.Pids = 3
	p := k.startReady()
	for range 30 {
		allowed(t, p, ":")
	}
	testkit.Must(t, p.Stop(bounded(t), unix.SIGKILL, 0))
	equal(t, "the signal that ended the task", waitExit(t, p).Signal, int(unix.SIGKILL))
}

func TestGuestUlimitsHoldBesideCgroups(t *testing.T) {
	needGuest(t)
	t.Parallel()
	k := newTask(t, "ulimit -Sn; ulimit -Hn")
	k.spec.Resources.Pids, k.spec.Ulimits = 8, []rlimit.Limit{{Name: "nofile", Soft: 100, Hard: 200}}
	equal(t, "the limits", k.run(), "100\n200\n")
}

func TestGuestTaskReadsItsCgroupWhateverTheAgentsUmask(t *testing.T) {
	needGuest(t)
	k := newTask(t, "")
	g, err := cgroup.Locate(k.spec.AllocID, "web", k.spec.Resources)
	testkit.Must(t, err)
	dir, file := g.Memory, "memory.limit_in_bytes"
	if g.Unified != "" {
		dir, file = g.Unified, "memory.max"
	}
	// As Nomad makes them under umask 077.
	testkit.Must(t, os.MkdirAll(dir, 0o700))
	testkit.Must(t, os.Chmod(filepath.Dir(dir), 0o700))
	k.spec.Args[1] = "cat " + filepath.Join(dir, file)
	equal(t, "the limit that the task reads", k.run(), "268435456\n")
}

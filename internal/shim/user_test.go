package shim

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/rlimit"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/account"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestUserThatTheHostLacksHasAnAccount(t *testing.T) {
	forEachSandbox(t, func(t *testing.T, k withVolume) {
		k.spec.Volumes, k.spec.User.Groups = nil, []uint32{account.SharedGroup("a")}
		p := k.start()
		out, _ := inside(t, p, `whoami; id -Gn; test "$(grep ^nomad-80001: /etc/passwd | cut -d: -f6)" = "$HOME" && id -un root`)
		equal(t, "the names", out, "nomad-80001\nnomad-80001 nomad-alloc\nroot")
		denied(t, p, "echo >>/etc/passwd", "echo >>/etc/group")
		if host, _ := os.ReadFile("/etc/passwd"); strings.Contains(string(host), "nomad-80001") {
			t.Error("the host has the account")
		}
	})
}

// Not parallel, since the umask is the whole process's.
func TestAgentsUmaskDoesNotReachTheTask(t *testing.T) {
	named, dynamic := newTask(t, "umask"), newTask(t, "umask")
	dynamic.spec.DynamicUser = true
	defer unix.Umask(unix.Umask(0o077))
	equal(t, "a named user's umask", named.run(), "0022\n")
	equal(t, "a dynamic user's umask", dynamic.run(), "0002\n")
}

const showLimits = `grep -E '^Max (open files|core file size|address space|cpu time) ' /proc/self/limits | cut -c27-66 | xargs`

func TestUlimitsHoldForEveryProcessOfTheTaskAndNotForItsShim(t *testing.T) {
	forEachUser(t, showLimits+"; "+idle, func(t *testing.T, k *task) {
		// The shim could not live with these.
		k.spec.Ulimits = []rlimit.Limit{
			{Name: "nofile", Soft: 12, Hard: 16}, {Name: "core"}, {Name: "as", Soft: 64 << 20, Hard: 64 << 20}, {Name: "cpu", Soft: 60, Hard: rlimit.Unlimited},
		}
		const want = "60 unlimited 0 0 12 16 67108864 67108864"
		p := k.start()
		k.stdout.await(t, want, 1)
		out, _ := inside(t, p, showLimits)
		equal(t, "a session's limits", out, want)
		testkit.Must(t, p.Restart(bounded(t), unix.SIGKILL, 0))
		k.stdout.await(t, want, 2)
		allowed(t, p, "grep -E '^TracerPid:.0$' /proc/self/status")

		limits, err := os.ReadFile(fmt.Sprintf("/proc/%d/limits", p.Ref().PID))
		testkit.Must(t, err)
		equal(t, "whether the shim has the task's limits", strings.Contains(string(limits), "67108864"), false)
	})
}

func TestUlimitOnTheStackGivesItRoomToGrow(t *testing.T) {
	t.Parallel()
	var own unix.Rlimit
	if testkit.Must(t, unix.Getrlimit(unix.RLIMIT_STACK, &own)); own.Max < 1<<30 || own.Cur >= 1<<30 {
		t.Skip("the limit cannot be raised here")
	}
	// The kernel takes arguments of up to a quarter of the limit that it sees at exec.
	k := newTask(t, "ulimit -s")
	k.spec.Ulimits = []rlimit.Limit{{Name: "stack", Soft: 1 << 30, Hard: 1 << 30}}
	for range 30 {
		k.spec.Args = append(k.spec.Args, strings.Repeat("x", 100_000))
	}
	equal(t, "the limit", k.run(), "1048576\n")
}

func TestUlimitAboveTheAgentsIsRefused(t *testing.T) {
	t.Parallel()
	k := newTask(t, "")
	k.spec.Ulimits = []rlimit.Limit{{Name: "nofile", Soft: 1024, Hard: rlimit.Unlimited}}
	k.requireRefusal("ulimit.nofile: unlimited is above the Nomad agent's hard limit of ", "LimitNOFILE")
}

package lifecycle_test

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestAHungMountFailsOneAttemptAndNamesThePath(t *testing.T) {
	testkit.NeedRoot(t, "to mount")
	t.Parallel()
	c := shared.Get(t)
	hung := c.Dir + "/hung"
	revive := testkit.MountHung(t, hung)
	j := newJob("leaf", serving)
	j.group.RestartPolicy.Attempts = new(5)
	j.task.Config["unveil"] = []string{"r:" + hung + "/data"}
	r := j.submit(t, c)
	r.WaitEvent(t, "open the unveiled path "+hung+"/data: timed out after 30s; check the node for a hung mount")
	revive()
	r.WaitLog(t, "ready", 1)
}

func TestExecIntoAStoppedShimSaysSo(t *testing.T) {
	t.Parallel()
	r := newJob("leaf", serving).start(t, shared.Get(t))
	shim := r.shim(t)
	testkit.Must(t, syscall.Kill(shim, syscall.SIGSTOP))
	output, code := r.exec(t, "true")
	testkit.Must(t, syscall.Kill(shim, syscall.SIGCONT))
	if code != 126 || !strings.Contains(output, fmt.Sprint("kill -CONT ", shim)) {
		t.Errorf("the session ended with %d and %q, want 126 and the fix", code, output)
	}
	r.allowed(t, "true")
}

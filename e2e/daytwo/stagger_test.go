package daytwo_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
)

const slots = 3

func slotLength() time.Duration { return cluster.Scale(3 * time.Second) }

func staggered() string {
	return fmt.Sprintf(`stagger = %q;splay = %q;`, slotLength(), slots*slotLength())
}

const restarting = program + `change_mode = "restart";`

func (w *world) stagger(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ program, group string }{
		"replicas": {"t", leaf(restarting+staggered(), "")},
		"siblings": {"app", sibling("app", "") + leaf(staggered()+deliver("app", `change_mode = "restart"`), supplier)},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			servers := w.Run(t, job(name, "count = 3\n"+c.group)).Tasks(t, c.program, slots)
			for _, server := range servers {
				server.WaitLog(t, "started", 1)
			}
			w.renew(t, w.Client, slots, "-job", name)
			for _, server := range servers {
				wantRestartInSlot(t, server, 2, indexOf(t, server))
			}
		})
	}
}

func indexOf(t *testing.T, task *cluster.Task) (index int) {
	name := task.Alloc(t).Name
	if _, err := fmt.Sscanf(name[strings.LastIndex(name, "["):], "[%d]", &index); err != nil {
		t.Fatal(err)
	}
	return index
}

// wantRestartInSlot waits for a program's nth start, and wants all of that restart within a slot.
func wantRestartInSlot(t *testing.T, server *cluster.Task, n, slot int) {
	t.Helper()
	server.WaitLog(t, "started", n)
	starts, stops := times(t, server, "started"), times(t, server, "stopped")
	slotAt := func(at time.Time) int64 { return at.UnixNano() / int64(slotLength()) }
	if from := slotAt(stops[len(stops)-1]); len(starts) != n || from%slots != int64(slot) || slotAt(starts[n-1]) != from {
		t.Errorf("want start %d of %s in slot %d, and not %d:\n%s", n, server.AllocID, slot, from%slots, server.Stdout())
	}
}

// A system job keeps its turns through renew -all, a crash of the plugin and a reboot.
func (w *world) wholeNode(t *testing.T) {
	running := w.Run(t, fmt.Sprintf("job \"everywhere\" {\ntype = \"system\"\ngroup \"g\" {\n%s}\n}",
		leaf(restarting+staggered()+`stagger_slot = "${meta.slot}";args = ["-listen", "127.0.0.1:844${meta.slot}"];`+
			`reload_check { address = "844${meta.slot}" }`, "")))
	servers := running.Tasks(t, "t", 2)
	if servers[0].Client != w.Client {
		servers[0], servers[1] = servers[1], servers[0]
	}
	for _, server := range servers {
		w.waitCheck(t, server, "ok", "ok")
	}
	cluster.Until(t, "the other jobs to stop", func() bool {
		out, _ := w.run(t, w.Client, "status", "-running", "-json")
		return strings.Count(out, `"alloc_id"`) == 1
	})
	// The first client's slot has then just passed, so its restart has to wait.
	cluster.Until(t, "slot 1", func() bool { return time.Now().UnixNano()/int64(slotLength())%slots == 1 })
	for _, client := range w.Clients {
		w.renew(t, client, 1, "-all")
	}
	pending := w.waitStatus(t, servers[0], "a pending restart", func(s status) bool { return len(s.PendingReloads) == 1 }).PendingReloads[0]
	if pending.Mode != "restart" || pending.Due.UnixNano()%int64(slots*slotLength()) != 0 {
		t.Errorf("the pending reload is %+v, want a restart at the start of a cycle", pending)
	}
	w.Client.KillPlugin(t)
	for slot, server := range servers {
		wantRestartInSlot(t, server, 2, slot)
	}

	t.Log("a reboot")
	w.Client.PowerOff(t)
	w.Client.Start(t)
	servers[0].WaitLog(t, "started", 3)
	w.waitCheck(t, servers[0], "ok", "ok")
	w.renew(t, w.Client, 1, "-job", "everywhere")
	wantRestartInSlot(t, servers[0], 4, 0)
	w.waitCheck(t, servers[0], "ok", "ok")
}

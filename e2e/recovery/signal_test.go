package recovery

import (
	"regexp"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
)

func TestProgramThatItsReloadSignalKillsIsRestartedFromThenOn(t *testing.T) {
	t.Parallel()
	n := addNode(t, cluster.NomadConfig{Plugin: serversIssuer})
	// It catches the signal and then dies of it, as a Go program with no handler does.
	const script = `trap 'echo hangup; trap - HUP; kill -HUP $$' HUP; ` + untilTold
	task := job{id: "dies", script: script, config: "change_mode = \"signal\"\nsplay = \"100ms\""}.start(t, n)

	n.leaf(t, "renew", task.AllocID)
	task.WaitLog(t, "started\n", 2)
	if event := task.WaitEvent(t, "SIGHUP killed the process").DisplayMessage; !strings.Contains(event, `change_mode = "restart"`) {
		t.Errorf("the event %q names no fix", event)
	}
	n.leaf(t, "renew", task.AllocID)
	task.WaitLog(t, "started\n", 3)

	// Neither a new plugin nor a new start of the task forgets it.
	n.KillPlugin(t)
	exitOnce(t, task)
	task.WaitLog(t, "started\n", 4)
	task.WaitRunning(t)
	n.leaf(t, "renew", task.AllocID)
	task.WaitLog(t, "started\n", 5)

	if hangups := strings.Count(task.Stdout(), "hangup"); hangups != 1 {
		t.Errorf("the program got %d signals, want 1", hangups)
	}
	if status := n.leaf(t, "status", task.AllocID); !regexp.MustCompile(`Signal Kills\W+1\n`).MatchString(status) {
		t.Errorf("status does not count one kill:\n%s", status)
	}
}

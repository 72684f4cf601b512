package rotation

import (
	"crypto/tls"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
)

// chatter numbers its lines across restarts, so that a lost one shows, and
// reports its start, its signals and its last words.
const chatter = `
say() { n=$((n+1)); echo "$n $*"; }
serial() { openssl x509 -noout -serial -in "$LEAF_CERT_FILE"; }
n=$(cat "$NOMAD_TASK_DIR/count" 2>/dev/null || echo 0)
trap 'hangup=SIGHUP' HUP
trap 'hangup=SIGUSR1' USR1
trap 'stop=yes' TERM
say "started with $(serial)"
while [ -z "$stop" ]; do
  [ -z "$hangup" ] || { say "$hangup with $(serial)"; hangup=; }
  say tick
  sleep 0.1
done
say "last words"
echo $n >"$NOMAD_TASK_DIR/count"
`

// reloadScript notes the serial that it finds, but fails while local/broken exists.
const reloadScript = `
if [ -e "$NOMAD_TASK_DIR/broken" ]; then echo "cannot reach the admin port" >&2; exit 7; fi
openssl x509 -noout -serial -in "$LEAF_CERT_FILE" >>"$NOMAD_TASK_DIR/reloads"
`

const scriptMode = `
change_mode = "script"
change_script {
  command = "/bin/sh"
  args    = ["@BIN@/reload.sh"]
}`

// runChatter runs a job of one task, which has no restart attempts to spend.
func runChatter(t *testing.T, c *cluster.Cluster, name, reloadHCL string) *cluster.Task {
	t.Helper()
	c.WriteFile(t, "bin/chatter.sh", chatter)
	c.WriteFile(t, "bin/reload.sh", reloadScript)
	task := c.Run(t, fmt.Sprintf(`
job %[1]q {
  group "g" {
    restart { attempts = 0 }
    task %[1]q {
      driver = "leaf"
      config {
        service = %[1]q
        command = "/bin/sh"
        args    = ["@BIN@/chatter.sh"]
        %s
      }
    }
  }
}`, name, reloadHCL)).Task(t, name)
	task.WaitLog(t, "started with", 1)
	task.WaitRunning(t)
	return task
}

// opensslSerial is the line that "openssl x509 -serial" prints.
func opensslSerial(pair tls.Certificate) string {
	return fmt.Sprintf("serial=%X\n", pair.Leaf.SerialNumber.Bytes())
}

// wantStory checks what chatter has said other than ticks, and that no line is lost.
func wantStory(t *testing.T, task *cluster.Task, want string) {
	t.Helper()
	task.WaitLog(t, "tick", strings.Count(task.Stdout(), "tick")+3) // time for anything surplus to show
	var story strings.Builder
	n := 0
	for line := range strings.Lines(task.Stdout()) {
		if !strings.HasSuffix(line, "\n") {
			break // still being written
		}
		n++
		text, numbered := strings.CutPrefix(line, fmt.Sprint(n, " "))
		if !numbered {
			t.Fatalf("line %d of task %s's log is %q", n, task.Name, line)
		}
		if text != "tick\n" {
			story.WriteString(text)
		}
	}
	if story.String() != want {
		t.Errorf("task %s said:\n%swant:\n%s", task.Name, story.String(), want)
	}
	wantUndisturbed(t, task)
}

func TestCoreEachChangeModeTellsTheTaskOnce(t *testing.T) {
	c := cluster.Start(t, cluster.Config{Client: withIssuer("servers")})
	tasks := []*cluster.Task{
		runChatter(t, c, "signal", "change_mode = \"signal\"\nchange_signal = \"SIGUSR1\""),
		runChatter(t, c, "restart", "change_mode = \"restart\"\nsplay = \"100ms\""),
		runChatter(t, c, "script", scriptMode),
		runChatter(t, c, "noop", `change_mode = "noop"`),
		runChatter(t, c, "splayed", "change_mode = \"signal\"\nsplay = \"24h\""),
	}
	signal, restart, script, noop, splayed := tasks[0], tasks[1], tasks[2], tasks[3], tasks[4]
	first, second := map[*cluster.Task]tls.Certificate{}, map[*cluster.Task]string{}
	for _, task := range tasks {
		first[task] = task.Certificate(t)
	}

	c.RotateCA(t)

	for _, task := range tasks {
		second[task] = opensslSerial(task.WaitNewCertificate(t, first[task]))
	}
	started := func(task *cluster.Task) string { return "started with " + opensslSerial(first[task]) }

	signal.WaitLog(t, second[signal], 1)
	wantStory(t, signal, started(signal)+"SIGUSR1 with "+second[signal])

	restart.WaitLog(t, second[restart], 1)
	wantStory(t, restart, started(restart)+"last words\nstarted with "+second[restart])
	restart.WaitEvent(t, "Restarted the process")

	script.ReadFile(t, "local/reloads")
	wantStory(t, script, started(script))
	if got := script.ReadFile(t, "local/reloads"); got != second[script] {
		t.Errorf("the script saw %q, want %q", got, second[script])
	}

	wantStory(t, noop, started(noop))
	wantStory(t, splayed, started(splayed))
}

func TestFailedReloadIsReportedAndStillOwedAfterAPluginCrash(t *testing.T) {
	c := cluster.Start(t, cluster.Config{Client: withIssuer("servers")})
	task := runChatter(t, c, "script", scriptMode)
	first := task.Certificate(t)
	if err := os.WriteFile(task.Path("local/broken"), nil, 0o644); err != nil {
		t.Fatal(err)
	}

	c.RotateCA(t)
	second := task.WaitNewCertificate(t, first)
	if event := task.WaitEvent(t, "Cannot reload"); !strings.Contains(event.DisplayMessage, "code 7") {
		t.Errorf("event %q does not give the script's exit code", event.DisplayMessage)
	}
	task.WaitLog(t, "cannot reach the admin port", 2) // it is tried again
	c.Client.KillPlugin(t)
	if err := os.Remove(task.Path("local/broken")); err != nil {
		t.Fatal(err)
	}

	task.ReadFile(t, "local/reloads")
	wantStory(t, task, "started with "+opensslSerial(first))
	if got := task.ReadFile(t, "local/reloads"); got != opensslSerial(second) {
		t.Errorf("the script saw %q, want %q", got, opensslSerial(second))
	}
}

func TestRotationWhileTheClientIsStoppedIsCaughtUp(t *testing.T) {
	c := cluster.Start(t, cluster.Config{Client: withIssuer("servers")})
	web := runServer(t, c)
	first := web.Certificate(t)
	c.Client.KillPlugin(t) // a recovery with nothing new must reload nothing
	waitForRecovery(t, c, web)

	c.Client.Stop(t)
	c.RotateCA(t)
	c.Client.Start(t)

	second := web.WaitNewCertificate(t, first)
	wantFromActiveRoot(t, c, second)
	wantLoads(t, web, first, second)
	wantUndisturbed(t, web)
}

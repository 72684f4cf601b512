package operate

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestOperatorSeesAndRenewsACertificate(t *testing.T) {
	t.Parallel()
	shared.Get(t)
	job, web := steady.run(t, "shop", "web", reloading)
	alloc, first := web.AllocID[:8], web.Certificate(t)

	steady.want(t, 0, line("status", alloc),
		`^State += ok$`, `^Job += shop$`, `^Issuer += servers$`, `^Other Names += web\.service\.consul, `,
		`^Identity += `+regexp.QuoteMeta(first.Leaf.URIs[0].String()), `^Expires .*\(in 2d23h\)$`, `^Next Renewal .*\(in 1d`)
	steady.awaitMetrics(t,
		series("certificate_expiry_seconds", web, `\} 25\d{4}(\.\d+)?`), series("certificate_told_expiry_seconds", web, `\} 25\d{4}(\.\d+)?`),
		`^nomad_leaf_consul_servers 1$`, `^nomad_leaf_start_duration_seconds_count [1-9]`,
		`^nomad_leaf_issue_duration_seconds_count\{result="ok"\} [1-9]`, `^nomad_leaf_consul_requests_total\{operation="sign",result="ok"\} [1-9]`)

	out := steady.want(t, 0, line("renew", alloc), `^`+alloc+` web: renewed`)
	second := web.Certificate(t)
	if bytes.Equal(first.Leaf.RawSubjectPublicKeyInfo, second.Leaf.RawSubjectPublicKeyInfo) {
		t.Error("renew returned, but the key on disk is the old one")
	}
	var report struct {
		Certificates []struct {
			Serial   string
			NotAfter time.Time `json:"not_after"`
		}
	}
	if err := json.Unmarshal([]byte(steady.want(t, 0, line("status", "-json", alloc))), &report); err != nil || len(report.Certificates) != 1 {
		t.Fatalf("status -json: %+v, %v", report, err)
	}
	shown := report.Certificates[0]
	if strings.ReplaceAll(shown.Serial, ":", "") != fmt.Sprintf("%x", second.Leaf.SerialNumber.Bytes()) ||
		!shown.NotAfter.Equal(second.Leaf.NotAfter) || !strings.Contains(out, shown.Serial) {
		t.Errorf("status shows %+v and renew %q, but on disk is serial %x until %v", shown, out, second.Leaf.SerialNumber, second.Leaf.NotAfter)
	}
	web.WaitLog(t, "reloaded", 1)
	cluster.Eventually(t, "the client to log the renewal", func() error {
		return matches(steady.Log(), `\[INFO\] +client\.driver_mgr\.nomad-driver-leaf: certificate renewed:.*`+web.AllocID)
	})
	steady.awaitMetrics(t, series("renewals_total", web, `,result="ok"\} 1`), series("reloads_total", web, `,result="ok"\} 1`))

	job.Stop(t)
	cluster.Eventually(t, "the task's series to go", func() error {
		text, err := steady.scrape()
		if err == nil && strings.Contains(text, web.AllocID) {
			return errors.New(text)
		}
		return err
	})
	steady.await(t, 0, line("status", alloc), `^State += stopped$`)
	steady.want(t, 1, line("renew", alloc), `has stopped`)
}

func TestFailingReloadFailsTheCheck(t *testing.T) {
	t.Parallel()
	shared.Get(t)
	_, web := steady.run(t, "deaf", "web", `args = ["-c", "echo ready; exec sleep 1000"]
		change_mode = "script"
		change_script {
		  command = "/bin/sh"
		  args    = ["-c", "exit 3"]
		}`)
	steady.want(t, 0, line("renew", web.AllocID, "web"))
	steady.awaitMetrics(t, series("certificate_failing", web, `\} 1`), series("reloads_total", web, `,result="error"\} [1-9]\d*`))
	steady.want(t, 1, line("status"), `^`+web.AllocID[:8]+` +default +deaf +web +web +FAILING `, `^`+web.AllocID[:8]+` web: last error, .*exited with code 3`)
}

func TestProgramThatItsSignalKillsIsCounted(t *testing.T) {
	t.Parallel()
	shared.Get(t)
	_, web := steady.run(t, "fragile", "web", `args = ["-c", "trap 'trap - HUP; kill -HUP $$' HUP; echo ready; while :; do sleep 1 & wait; done"]
		change_mode = "signal"`)
	steady.awaitMetrics(t, series("signal_kills_total", web, `\} 0`))
	steady.want(t, 0, line("renew", web.AllocID))
	steady.awaitMetrics(t, series("signal_kills_total", web, `\} 1`))
	steady.want(t, 0, line("status", web.AllocID), `^Signal Kills += 1$`)
	// Its exit status depends on the other tests' tasks.
	out, _ := steady.try(t, 0, line("status"))
	testkit.Must(t, matches(out, `^`+web.AllocID[:8]+` web: its reload signal has killed the program`))
}

func TestCommandsTellAnotherUserWhoMayRunThem(t *testing.T) {
	t.Parallel()
	testkit.NeedRoot(t, "runs a command as another user")
	c := shared.Get(t)
	program := c.Install(t, c.PluginBinary(t))
	for _, args := range [][]string{{"status"}, {"renew", "0"}} {
		cmd := steady.Command(t, append([]string{program, args[0], "-state-dir", steady.StateDir}, args[1:]...)...)
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
		cmd.Dir = c.Dir
		out, err := cmd.CombinedOutput()
		if cmd.ProcessState.ExitCode() != 1 || !strings.Contains(string(out), "is private: run this as root") {
			t.Errorf("%s as nobody gave %v: %s", args[0], err, out)
		}
	}
}

func TestTextFromAJobStaysText(t *testing.T) {
	t.Parallel()
	shared.Get(t)
	_, task := steady.run(t, "a\"}\x1b[2J\nforged{x=\"\\", "t\"\x1b[31m\u202e", reloading)
	wantOnlyText(t, steady.want(t, 0, line("status", task.AllocID), `^Job += a"\}\\x1b\[2J\\nforged`, `^Task += t"\\x1b\[31m\\u202e$`))
	wantOnlyText(t, steady.want(t, 0, line("status", "-json", task.AllocID)))
	wantOnlyText(t, steady.want(t, 0, line("renew", task.AllocID)))
	wantOnlyText(t, steady.awaitMetrics(t, regexp.QuoteMeta(`job_id="a\"}�[2J\nforged{x=\"\\",task="t\"�[31m�"`)))
}

func wantOnlyText(t *testing.T, out string) {
	t.Helper()
	if strings.ContainsAny(out, "\x1b\u202e") || strings.Contains(out, "\nforged") {
		t.Errorf("a job's text got out: %q", out)
	}
}

func TestOperatingATroubledNode(t *testing.T) {
	t.Parallel()
	shared.Get(t)
	n := troubled

	// The metrics port is taken, which stops no task.
	_, web := n.run(t, "troubled", "web", reloading)
	alloc := web.AllocID[:8]
	n.want(t, 0, line("doctor"), `^warn  metrics .*\n +Fix: free the port`)
	if count := strings.Count(n.Log(), "cannot serve metrics"); count != 1 {
		t.Errorf("the client's log mentions the taken port %d times, want once", count)
	}
	if err := portHolder.Close(); err != nil {
		t.Fatal(err)
	}
	n.awaitMetrics(t, series("certificate_failing", web, `\} 0`))

	const agentWillNot = `^Error: \w+ web: the Consul agent has no newer certificate.*issuer = "servers"`
	n.want(t, 1, line("renew", alloc), agentWillNot)
	n.want(t, 0, line("status"), `\AAlloc .*\n`+alloc+` +default +troubled +web +web +ok +in 2d23h +in 2d23h +in \S+\n\z`)

	// A killed plugin leaves its socket behind, for the next to replace.
	n.KillPlugin(t)
	n.await(t, 1, line("renew", alloc), agentWillNot)

	n.Stop(t)
	n.await(t, 0, line("status"), `^Warning: the plugin is not running`, `^`+alloc+` .* ok `)
	n.want(t, 1, line("renew", alloc), `not running: start the Nomad client`)
	n.want(t, 1, line("doctor"), `^FAIL  driver +no plugin is running`, `^warn  nomad `, `^ok    consul `, `^Failed: driver\.`)

	// doctor and Nomad agree on what a second block, in JSON, means: it replaces
	// the first whole, so the rule and the metrics go.
	n.c.WriteFile(t, n.Name+"/config/3-leaf.json", fmt.Sprintf(
		`{"plugin": {"nomad-driver-leaf": {"config": {"issuer": "servers", "state_dir": %q, "allow_commands": false}}}}`, n.StateDir))
	n.Start(t)
	cluster.Eventually(t, "the node to show the JSON's settings", func() error {
		return matches(n.Node(t).Attributes["driver.leaf.issuer"], `^servers$`)
	})
	n.want(t, 0, line("doctor"), `^warn  plugin block +the config in \S+3-leaf\.json replaces all`, `^skip  metrics `, `^ok    driver `)
	if _, err := n.scrape(); err == nil {
		t.Error("metrics_address of the replaced block is still in force")
	}
}

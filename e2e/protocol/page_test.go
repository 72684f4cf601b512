package protocol

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// shownOutput returns what docs/protocol.md shows for a command.
func shownOutput(t *testing.T, line string) string {
	t.Helper()
	page, err := os.ReadFile("../../docs/protocol.md")
	testkit.Must(t, err)
	shown := regexp.MustCompile(`(?s)\$ nomad-driver-leaf protocol ` + line + "\n(.*?)```").FindSubmatch(page)
	if shown == nil {
		t.Fatalf("the page does not show %q", line)
	}
	return string(shown[1])
}

const standby = `{"Kind":"service-resolver","Name":"api","Failover":{"*":{"Service":"api-standby"}}}`

func TestCommandsPrintWhatThePageShows(t *testing.T) {
	f := emptyMesh(t)
	c, op := f.cluster, f.operator(t)
	c.Server.WaitReady(t)
	f.put(t, allHTTP, standby)
	const set, explain = "set api api-standby tcp", "explain api"
	op.run(0, set, shownOutput(t, set))

	ingress := gatewayJob(t, c, "default", "edge", "http")
	ingress.ID, ingress.Name = new("ingress"), new("ingress")
	ingress.TaskGroups[0].Services[0].Connect.Gateway.Ingress.Listeners[0].Services[0].Name = "api"
	mustRegister(t, c, ingress)
	op.run(0, explain, shownOutput(t, explain))
}

func TestBackupIsPrivateAndSurvivesAnEditor(t *testing.T) {
	f := emptyMesh(t)
	op := f.operator(t)
	f.put(t, allHTTP, standby)
	start := f.entries(t)
	op.run(0, "set -apply api api-standby tcp")
	saved, err := filepath.Glob(op.dir + "/*")
	if err != nil || len(saved) != 1 {
		t.Fatalf("the working directory holds %q (%v), want one backup", saved, err)
	}
	info, err := os.Stat(saved[0])
	testkit.Must(t, err)
	if info.Mode().Perm() != 0o600 {
		t.Errorf("the backup has mode %#o, want 0600", info.Mode().Perm())
	}
	content, err := os.ReadFile(saved[0])
	testkit.Must(t, err)
	switched := f.entries(t)
	write := func(name, text string) {
		testkit.Must(t, os.WriteFile(filepath.Join(op.dir, name), []byte(text), 0o600))
	}

	op.run(1, "set -apply -backup "+saved[0]+" api api-standby http", "never replaces a file")
	write("damaged.json", strings.Replace(string(content), `"Service": "api-standby"`, `"Service": "other"`, 1))
	op.run(1, "restore -apply damaged.json", "checksum")
	write("foreign.json", strings.Replace(string(content), f.cluster.Roots(t).TrustDomain, "other.consul", 1))
	op.run(1, "restore -apply foreign.json", "other.consul")
	write("huge.json", string(content))
	testkit.Must(t, os.Truncate(filepath.Join(op.dir, "huge.json"), 64<<20+1))
	op.run(1, "restore -apply huge.json", "larger than the limit")
	f.wantUntouched(t, "after the refusals", switched)

	// Each guard can be removed, as the page says.
	unguarded := regexp.MustCompile(`"(checksum|trust_domain)": .*`).ReplaceAllString(string(content), "")
	write("unguarded.json", strings.Replace(unguarded, `"Service": "api-standby"`, `"Service": "other"`, 1))
	op.run(0, "restore unguarded.json", `"other"`)

	write("edited.json", "\ufeff"+strings.ReplaceAll(string(content), "\n", "\r\n\t"))
	op.run(0, "restore -apply -backup redo.json edited.json")
	f.wantContent(t, "after the restore", start)
}

package manual

import (
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

const templatesPage = "docs/from-templates.md"

// runBeforeAndAfter runs the page's two tasks, with a script that logs each
// SIGHUP in the place of nginx.
func runBeforeAndAfter(t *testing.T, n node) (before, after *cluster.Task) {
	t.Helper()
	program := writeProgram(t, n.c, "nginx", "trap 'echo hangup' HUP; trap 'exit 0' INT; echo start; "+idle)
	run := func(phrases ...string) *cluster.Task {
		task := n.run(t, inGroup(replace(t, codeBlock(t, templatesPage, phrases...), "/usr/sbin/nginx", program))).Task(t, "web")
		task.WaitRunning(t)
		wantOutput(t, task, "start\n")
		return task
	}
	return run(`driver = "raw_exec"`), run(`task "web"`, `driver = "leaf"`)
}

// describeKey returns the PEM type, owner and mode of a key file.
func describeKey(t *testing.T, task *cluster.Task, name string) string {
	t.Helper()
	block, _ := pem.Decode([]byte(task.ReadFile(t, name)))
	info, err := os.Stat(task.Path(name))
	testkit.Must(t, err)
	stat, _ := info.Sys().(*syscall.Stat_t)
	return fmt.Sprintf("%s, root's: %t, %#o", block.Type, stat.Uid == 0, info.Mode().Perm())
}

func TestJobMovesFromTemplates(t *testing.T) {
	testkit.NeedRoot(t, "to compare the keys' owners")
	n := defaultNode(share(t))
	supplied := n.run(t, inGroup(codeBlock(t, templatesPage, "deliver {"),
		rawExec("web", "stat -L -c '%u:%g %a' secrets/tls/key.pem; env | grep -c '^LEAF_.*_FILE'; "+idle)))
	before, after := runBeforeAndAfter(t, n)

	equal(t, "the key before", describeKey(t, before, "secrets/key.pem"), "EC PRIVATE KEY, root's: true, 0644")
	equal(t, "the key after", describeKey(t, after, "secrets/tls/key.pem"), "PRIVATE KEY, root's: false, 0600")
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM([]byte(before.ReadFile(t, "secrets/ca.pem")))
	_, err := after.Certificate(t).Leaf.Verify(x509.VerifyOptions{Roots: roots})
	testkit.Must(t, err)
	equal(t, "the roots", strings.TrimSpace(after.ReadFile(t, "secrets/tls/ca.pem")), strings.TrimSpace(before.ReadFile(t, "secrets/ca.pem")))
	wantOutput(t, supplied.Task(t, "web"), "101:101 600\n0\n")
}

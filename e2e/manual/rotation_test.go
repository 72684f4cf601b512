package manual

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func serialLine(pair tls.Certificate) string {
	return fmt.Sprintf("serial=%X\n", pair.Leaf.SerialNumber.Bytes())
}

func TestDamagedFilesAreWrittenAgainWithNoReload(t *testing.T) {
	n := serversNode(share(t))
	// A restart is never held back, so one for the repair would show before the renewal's.
	task := job{
		script: `openssl x509 -noout -serial -in "$LEAF_CERT_FILE"; mkdir local/once && rm -r "$LEAF_DIR"; ` + idle,
		config: "change_mode = \"restart\"\nsplay = 0",
	}.start(t, n)
	task.WaitEvent(t, "were changed, removed or mounted over")
	want := serialLine(task.Certificate(t))
	wantOutput(t, task, want)
	n.renew(t, task)
	wantOutput(t, task, want+serialLine(task.Certificate(t)))
}

func TestTaskThatFillsItsSecrets(t *testing.T) {
	testkit.NeedRoot(t, "Nomad mounts secrets/ only as root")
	n := serversNode(share(t))
	task := job{}.start(t, n)
	fill := func() {
		err := os.WriteFile(task.Path("secrets/full"), make([]byte, 2<<20), 0o600)
		equal(t, "whether secrets/ is full", errors.Is(err, syscall.ENOSPC), true)
	}
	fill()
	n.renew(t, task) // into the space that the driver has set aside

	// Repeated, since the driver may write its files again before the space is taken.
	cluster.Eventually(t, "an event", func() error {
		err := os.RemoveAll(task.Path("secrets/tls"))
		fill()
		_ = n.command(t, "renew", task.AllocID).Run() // it may report the trouble too
		if len(task.Events(t, "delete files there or raise resources.secrets")) == 0 {
			return errors.Join(errors.New("there is none"), err)
		}
		return nil
	})
	testkit.Must(t, os.Remove(task.Path("secrets/full")))
	task.WaitEvent(t, "are up to date again")
	wantCertificate(t, task, "web")
}

func TestReloadsAreHeldBackAndPaced(t *testing.T) {
	n := serversNode(share(t))
	task := job{script: idle, config: `
		change_mode = "script"
		change_script {
		  command = "/bin/sh"
		  args    = ["-c", "date +%s%N >>local/reloads"]
		}`}.start(t, n)
	var reloads []time.Time
	for len(reloads) < 4 {
		n.renew(t, task)
		cluster.Eventually(t, "a reload", func() error {
			lines := strings.Fields(task.ReadFile(t, "local/reloads"))
			if len(lines) == len(reloads) {
				return errors.New("there is none")
			}
			var nanoseconds int64
			_, err := fmt.Sscan(lines[len(reloads)], &nanoseconds)
			reloads = append(reloads, time.Unix(0, nanoseconds))
			return err
		})
	}
	// The process starts after this event, and the script's own start takes a moment.
	if age := reloads[0].Sub(time.Unix(0, task.WaitEvent(t, "Task Setup").Time)); age < 3*time.Second {
		t.Errorf("the first script ran after %s, want three seconds", age)
	}
	if gap := reloads[3].Sub(reloads[0]); gap < 4500*time.Millisecond {
		t.Errorf("the fourth reload came %s after the first, want five seconds", gap)
	}
}

func TestNodeOnlyReadsFromConsulAndWatchesOnlyItsRoots(t *testing.T) {
	c := share(t)
	var mu sync.Mutex
	open, methods := map[string]int{}, map[string]string{}
	proxy := cluster.NewHTTPProxy(t, c.ConsulAgent.HTTPAddr)
	proxy.Intercept(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		count := func(change int) {
			mu.Lock()
			defer mu.Unlock()
			if open[r.URL.Path] += change; open[r.URL.Path] == 0 {
				delete(open, r.URL.Path)
			}
			if r.Method != http.MethodGet {
				methods[r.URL.Path] = r.Method
			}
		}
		count(1)
		defer count(-1)
		next.ServeHTTP(w, r)
	})
	n := addNode(t, c, cluster.NomadConfig{Plugin: fmt.Sprintf("consul { address = %q }", proxy.Addr)})
	for range 3 {
		job{service: uniqueName("idle")}.start(t, n)
	}
	cluster.Eventually(t, "one standing request", func() error {
		mu.Lock()
		defer mu.Unlock()
		if len(open) != 1 || open["/v1/connect/ca/roots"] != 1 {
			return fmt.Errorf("these are open: %v", open)
		}
		return nil
	})
	n.client.Stop(t)
	mu.Lock()
	defer mu.Unlock()
	delete(methods, "/v1/internal/acl/authorize") // a question, which takes a body
	equal(t, "the requests that could write", fmt.Sprint(methods), "map[]")
}

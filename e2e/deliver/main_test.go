// Package deliver_test runs suppliers beside tasks of Nomad's own drivers.
package deliver_test

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestMain(m *testing.M) { cluster.Main(m) }

// The servers issuer renews on request, so most tests need no CA rotation and
// can share a cluster.
var shared = cluster.Shared{Config: cluster.Config{Client: cluster.NomadConfig{
	Plugin:  `issuer = "servers"`,
	Drivers: []string{"exec"},
	HCL: `client {
		chroot_env { "@BIN@/reader" = "@BIN@/reader", "@BIN@/spiffe" = "@BIN@/spiffe", "/etc/passwd" = "/etc/passwd", "/etc/group" = "/etc/group" }
	}`,
}}}

func sharedCluster(t *testing.T) *cluster.Cluster {
	t.Helper()
	t.Parallel()
	return prepare(t, shared.Get)
}

// ownCluster is for serial tests, since only one cluster runs at a time.
func ownCluster(t *testing.T, config cluster.Config) *cluster.Cluster {
	t.Helper()
	return prepare(t, func(t cluster.TB) *cluster.Cluster { return cluster.Start(t, config) })
}

func prepare(t *testing.T, get func(cluster.TB) *cluster.Cluster) *cluster.Cluster {
	t.Helper()
	testkit.NeedRoot(t, "delivery mounts a tmpfs")
	c := get(t)
	c.Build(t, "e2e/deliver/reader")
	return c
}

const (
	sidecar = "lifecycle {\n hook = \"prestart\"\n sidecar = true\n}\n"
	batch   = "batch"
	service = "service"
	nobody  = 65534
)

// jobOf allows no restart, so that a single early start fails a test.
func jobOf(id, jobType string, tasks ...string) string {
	return fmt.Sprintf(`job %q {
		type = %q
		group "group" {
			restart {
				attempts = 0
				mode     = "fail"
			}
			reschedule {
				attempts  = 0
				unlimited = false
			}
			%s
		}
	}`, id, jobType, strings.Join(tasks, "\n"))
}

// supplier is a task with no command; more is the rest of its task block.
func supplier(name, more string, config ...string) string {
	return fmt.Sprintf(`task %q {
		driver = "leaf"
		%s
		config {
			service = "db"
			%s
		}
	}`, name, more, strings.Join(config, "\n"))
}

func deliver(task, mode string, more ...string) string {
	return fmt.Sprintf("deliver {\n task = %q\n owner = \"nobody\"\n change_mode = %q\n %s\n}", task, mode, strings.Join(more, "\n"))
}

func sibling(name, driver, more string, argv ...string) string {
	return fmt.Sprintf(`task %q {
		driver = %q
		user   = "nobody"
		%s
		config {
			command = %q
			args    = %s
		}
	}`, name, driver, more, argv[0], strings.ReplaceAll(fmt.Sprintf("%q", argv[1:]), `" "`, `", "`))
}

func reader(name string, args ...string) string {
	return sibling(name, "raw_exec", "", append([]string{"@BIN@/reader"}, args...)...)
}

// gate is a prestart task that holds the main tasks until open is called.
func gate() string {
	return sibling("gate", "raw_exec", `lifecycle { hook = "prestart" }`,
		"/bin/sh", "-c", "until [ -e local/open ]; do sleep 0.2; done")
}

func open(t *testing.T, job *cluster.Job) {
	t.Helper()
	gate := job.Task(t, "gate")
	gate.WaitRunning(t)
	testkit.Must(t, os.WriteFile(gate.Path("local/open"), nil, 0o644))
}

// waitLoaded waits until a reader has loaded, on this occasion, the certificate
// that the supplier now has.
func waitLoaded(t *testing.T, reader *cluster.Task, occasion string, supplier *cluster.Task) {
	t.Helper()
	reader.WaitLog(t, fmt.Sprintf("%s: serial %x as uid %d\n", occasion, supplier.Certificate(t).Leaf.SerialNumber, nobody), 1)
}

func wantLoads(t *testing.T, reader *cluster.Task, want int) {
	t.Helper()
	if got := strings.Count(reader.Stdout(), "serial"); got != want || reader.Stderr() != "" {
		t.Errorf("task %s loaded its files %d times, want %d:\n%s%s", reader.Name, got, want, reader.Stdout(), reader.Stderr())
	}
}

func wantNoDriverEvents(t *testing.T, task *cluster.Task) {
	t.Helper()
	for _, event := range task.Events(t, "Driver") {
		// A loaded machine can take over a second to get the certificate.
		if !strings.Contains(event.DisplayMessage, "Waiting") {
			t.Errorf("task %s has the event %q, want none from the driver", task.Name, event.DisplayMessage)
		}
	}
}

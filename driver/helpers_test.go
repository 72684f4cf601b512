package driver

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/proxy"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/supervisor"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

const deadline = 60 * time.Second

// TestMain lets the test binary be a shim or a proxy.
func TestMain(m *testing.M) {
	if supervisor.IsShim(os.Args) {
		os.Exit(supervisor.Main())
	}
	if proxy.IsProxy(os.Args) {
		os.Exit(proxy.Main())
	}
	os.Exit(m.Run())
}

// block is a plugin block or a task's config, as Nomad sends it.
type block = map[string]any

// client is a driver beside a fake Consul, with what a Nomad client would give it.
type client struct {
	*Driver

	t      testing.TB
	consul *consultest.Agent
	dir    string

	mu     sync.Mutex
	events []Event
}

func newClient(t testing.TB, settings block) *client {
	t.Helper()
	agent := consultest.NewAgent(t)
	agent.AddServer(consultest.ServerOptions{})
	return newClientBeside(t, agent, settings)
}

func newClientBeside(t testing.TB, agent *consultest.Agent, settings block) *client {
	t.Helper()
	// Not t.TempDir, which a task's user could not enter.
	dir, err := os.MkdirTemp("", "leaf-driver-")
	testkit.Must(t, err)
	testkit.Must(t, os.Chmod(dir, 0o755))
	n := &client{t: t, consul: agent, dir: dir}
	t.Cleanup(func() {
		n.Close()
		slots, err := state.Slots(n.config.StateDir)
		testkit.Must(t, err)
		for _, slot := range slots {
			testkit.Must(t, killShims(slot))
		}
		secrets, _ := filepath.Glob(dir + "/alloc/*/*/secrets")
		for _, mount := range secrets {
			_ = syscall.Unmount(mount, syscall.MNT_DETACH) // only root's starts mount it
		}
		testkit.Must(t, os.RemoveAll(dir))
	})
	n.launch(settings)
	return n
}

// launch puts a new plugin in the place of the running one, if any.
func (n *client) launch(settings block) {
	n.t.Helper()
	if n.Driver != nil {
		n.Close()
	}
	raw := block{
		"state_dir": filepath.Join(n.dir, "state"), "rotation_window": "0s",
		"allow_users": []any{"nobody", strconv.Itoa(os.Geteuid())},
	}
	maps.Copy(raw, settings)
	plugin, err := config.DecodePlugin(raw, func(name string) string { return map[string]string{"CONSUL_HTTP_ADDR": n.consul.Addr}[name] })
	testkit.Must(n.t, err)
	n.Driver = New(hclog.NewNullLogger())
	n.Configure(plugin, 1000)

	events := n.Events(n.ctx)
	n.background.Go(func() {
		for event := range events {
			n.mu.Lock()
			n.events = append(n.events, event)
			n.mu.Unlock()
		}
	})
}

// spec lays out a new allocation with one task. Its service is web unless the
// config names another.
func (n *client) spec(taskConfig block) TaskSpec {
	n.t.Helper()
	raw := block{"service": "web"}
	maps.Copy(raw, taskConfig)
	task, err := config.DecodeTask(raw)
	testkit.Must(n.t, err)

	allocID := strings.ToLower(rand.Text())
	allocDir := filepath.Join(n.dir, "alloc", allocID)
	for _, dir := range []string{"alloc/logs", "main/local", "main/secrets", "main/tmp"} {
		testkit.Must(n.t, os.MkdirAll(filepath.Join(allocDir, dir), 0o755))
		testkit.Must(n.t, os.Chmod(filepath.Join(allocDir, dir), 0o777))
	}
	return TaskSpec{
		ID: allocID + "/main/1", AllocID: allocID, Name: "main", Group: "g", Namespace: "default", JobID: "shop", JobName: "shop",
		Config: task, Env: map[string]string{"PATH": "/usr/bin:/bin"},
		AllocDir: allocDir, StdoutPath: os.DevNull, StderrPath: os.DevNull,
	}
}

// script is the config of a task that runs a shell script.
func script(text string, more block) block {
	raw := block{"command": "/bin/sh", "args": []any{"-c", text}, "change_mode": "noop"}
	maps.Copy(raw, more)
	return raw
}

func (n *client) start(spec TaskSpec) Handle {
	n.t.Helper()
	handle, err := n.Start(n.t.Context(), spec)
	testkit.Must(n.t, err)
	return handle
}

func (n *client) messages(spec TaskSpec) []string {
	n.mu.Lock()
	defer n.mu.Unlock()
	var messages []string
	for _, event := range n.events {
		if event.AllocID == spec.AllocID {
			messages = append(messages, event.Message)
		}
	}
	return messages
}

func (n *client) waitEvent(spec TaskSpec, part string) {
	n.t.Helper()
	eventually(n.t, func() error {
		if messages := n.messages(spec); !slices.ContainsFunc(messages, func(m string) bool { return strings.Contains(m, part) }) {
			return fmt.Errorf("no event with %q among %q", part, messages)
		}
		return nil
	})
}

func taskPath(spec TaskSpec, name string) string {
	return filepath.Join(spec.AllocDir, spec.Name, name)
}

// leafOnDisk reads the task's pair in one piece.
func leafOnDisk(t testing.TB, spec TaskSpec) identity.Leaf {
	t.Helper()
	combined, err := os.ReadFile(taskPath(spec, "secrets/tls/combined.pem"))
	testkit.Must(t, err)
	leaf, err := identity.ParseLeaf(combined[strings.Index(string(combined), "-----BEGIN CERT"):], combined)
	testkit.Must(t, err)
	return leaf
}

func waitFile(t testing.TB, path, want string) {
	t.Helper()
	eventually(t, func() error {
		if got, err := os.ReadFile(path); string(got) != want {
			return cmp.Or(err, fmt.Errorf("%s holds %q, want %q", path, got, want))
		}
		return nil
	})
}

func eventually(t testing.TB, check func() error) {
	t.Helper()
	for end := time.Now().Add(deadline); ; time.Sleep(10 * time.Millisecond) {
		if err := check(); err == nil {
			return
		} else if time.Now().After(end) {
			t.Fatalf("after %s: %v", deadline, err)
		}
	}
}

package doctor

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/control"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/cgroup"
)

// A node passes every check, until a test breaks something and calls run.
type fixture struct {
	t    *testing.T
	dir  string
	host Host
	env  map[string]string

	consul *consultest.Agent
	// replies holds, by path, what Nomad says, and Consul beyond consultest.
	replies    map[string]http.HandlerFunc
	pluginDown bool
	// report is what the plugin says of itself. It has the settings of the files
	// unless a test sets others, and is nil for a plugin of the first release.
	report *control.Report
	// clientEnv is the plugin's environment, if it is not the shell's.
	clientEnv map[string]string
}

func newNode(t *testing.T) *fixture {
	n := &fixture{t: t, dir: t.TempDir(), consul: consultest.NewAgent(t), report: &control.Report{Health: control.Health{Ready: true}}}
	n.host = Host{
		UID: os.Geteuid(), Cgroups: cgroup.V2, LandlockABI: 6, CanMount: true, ClockSynchronised: true,
		Getenv: func(name string) string { return n.env[name] }, Now: time.Now, NoExec: func(string) bool { return false },
		NomadVersion:  func(context.Context) (string, error) { return "", exec.ErrNotFound },
		NomadValidate: func(context.Context, []string) (string, error) { return "", exec.ErrNotFound },
	}
	n.replies = map[string]http.HandlerFunc{
		"/v1/status/leader":  reply(200, `"127.0.0.1:8300"`),
		"/v1/acl/token/self": reply(401, "ACL support disabled"),
		"/v1/node/n1":        reply(200, `{"Drivers": {"leaf": {"Healthy": true}}}`),
	}
	n.nomadVersion("1.11.3")
	rest := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: n.consul.Addr})
	rest.ErrorHandler = func(w http.ResponseWriter, _ *http.Request, _ error) { w.WriteHeader(http.StatusBadGateway) }
	agents := n.serve(func(w http.ResponseWriter, r *http.Request) {
		if r.Method != http.MethodGet && r.URL.Path != "/v1/internal/acl/authorize" || strings.Contains(r.URL.Path, "/leaf/") {
			t.Errorf("%s %s may change something", r.Method, r.URL)
		}
		if handler := n.replies[r.URL.Path]; handler != nil {
			handler(w, r)
		} else {
			rest.ServeHTTP(w, r)
		}
	})
	n.env = map[string]string{"CONSUL_HTTP_ADDR": agents.URL, "NOMAD_ADDR": agents.URL}

	n.write("data/plugins/"+nomad.PluginName, "", 0o755)
	n.write("etc/client.hcl", fmt.Sprintf("data_dir = %q\nclient { enabled = true }\nports { http = %d }\n",
		n.path("data"), agents.Listener.Addr().(*net.TCPAddr).Port), 0o644)
	n.plugin("")
	n.must(os.Mkdir(n.path("state"), 0o700))
	return n
}

func reply(status int, body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("X-Nomad-Index", "1")
		w.Header().Set("X-Nomad-LastContact", "0")
		w.WriteHeader(status)
		fmt.Fprint(w, body)
	}
}

func (n *fixture) serve(handler http.HandlerFunc) *httptest.Server {
	server := httptest.NewServer(handler)
	n.t.Cleanup(server.Close)
	return server
}

func (n *fixture) must(err error) {
	n.t.Helper()
	if err != nil {
		n.t.Fatal(err)
	}
}

func (n *fixture) path(name string) string { return filepath.Join(n.dir, name) }

func (n *fixture) write(name, text string, mode os.FileMode) {
	n.t.Helper()
	n.must(os.MkdirAll(filepath.Dir(n.path(name)), 0o755))
	n.must(os.WriteFile(n.path(name), []byte(text), mode))
	n.must(os.Chmod(n.path(name), mode))
}

// plugin writes the plugin block, with body inside its config.
func (n *fixture) plugin(body string) { n.namedPlugin(nomad.PluginName, body) }

func (n *fixture) namedPlugin(name, body string) {
	if !strings.Contains(body, "state_dir") {
		body += fmt.Sprintf("\nstate_dir = %q", n.path("state"))
	}
	if !strings.Contains(body, "allow_users") && os.Geteuid() != 0 {
		body += fmt.Sprintf("\nallow_users = [\"%d\"]", os.Geteuid())
	}
	n.write("etc/leaf.hcl", fmt.Sprintf("plugin %q {\nconfig {\n%s\n}\n}\n", name, body), 0o644)
}

func (n *fixture) nomadVersion(release string) {
	n.replies["/v1/agent/self"] = reply(200, fmt.Sprintf(
		`{"config": {"DataDir": %q, "Version": {"Version": %q}}, "stats": {"client": {"node_id": "n1"}}}`, n.path("data"), release))
}

// maxQuestions is Consul's limit for one request to its authorizer.
const maxQuestions = 64

// tokenMayWrite turns ACLs on, and gives the plugin a token for these services.
func (n *fixture) tokenMayWrite(services ...string) {
	n.env["CONSUL_HTTP_TOKEN"] = "s3cret"
	n.replies["/v1/acl/token/self"] = reply(200, "{}")
	n.replies["/v1/internal/acl/authorize"] = func(w http.ResponseWriter, r *http.Request) {
		var asked []struct {
			Segment string
			Allow   bool
		}
		if err := json.NewDecoder(r.Body).Decode(&asked); err != nil || len(asked) > maxQuestions {
			http.Error(w, "bad request", http.StatusBadRequest)
			return
		}
		for i := range asked {
			asked[i].Allow = r.Header.Get("X-Consul-Token") == "s3cret" && slices.Contains(services, asked[i].Segment)
		}
		_ = json.NewEncoder(w).Encode(asked)
	}
}

func (n *fixture) shiftClock(by time.Duration) {
	n.host.Now = func() time.Time { return time.Now().Add(by) }
}

func (n *fixture) run() []Result {
	if !n.pluginDown {
		n.startPlugin()
	}
	return Run(n.t.Context(), []string{n.path("etc")}, n.host)
}

// applySettings does what a restart of the client would.
func (n *fixture) applySettings() {
	env := n.clientEnv
	if env == nil {
		env = n.env
	}
	if agent, _ := readAgentConfig([]string{n.path("etc")}); agent != nil {
		plugin, _ := agent.block().decode(func(name string) string { return env[name] }) // the check of the block reports an error
		n.report.Settings = plugin.Summary()
	}
}

type reporter struct {
	control.Renewer
	report control.Report
}

func (r reporter) Report() control.Report { return r.report }

func (n *fixture) startPlugin() {
	var plugin control.Renewer
	if n.report != nil {
		if n.report.Settings.Settings == nil {
			n.applySettings()
		}
		plugin = reporter{report: *n.report}
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	var wg sync.WaitGroup
	wg.Go(func() { _ = control.Serve(ctx, n.path("state"), plugin) })
	n.t.Cleanup(func() { cancel(); wg.Wait() })
	for _, err := control.Inspect(ctx, n.path("state")); err != nil; _, err = control.Inspect(ctx, n.path("state")) {
		n.must(ctx.Err())
		time.Sleep(time.Millisecond)
	}
}

func find(t *testing.T, results []Result, check string) Result {
	t.Helper()
	i := slices.IndexFunc(results, func(r Result) bool { return r.Check == check })
	if i < 0 {
		t.Fatalf("no check %q in %+v", check, results)
	}
	return results[i]
}

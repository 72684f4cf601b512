package doctor

import (
	"context"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
)

func TestEachFaultGetsItsAdvice(t *testing.T) {
	faults := slices.Concat(configFaults(), nomadFaults(), consulFaults(), hostFaults())
	for _, r := range newNode(t).run() {
		if !slices.ContainsFunc(faults, func(f fault) bool { return f.check == r.Check }) {
			t.Errorf("no fault breaks the check %q", r.Check)
		}
	}
	for _, f := range faults {
		t.Run(f.check+"/"+f.name, func(t *testing.T) {
			t.Parallel()
			n := newNode(t)
			f.cause(n)
			results := n.run()
			got := find(t, results, f.check)
			if got.Outcome != f.outcome || !strings.Contains(got.Detail, f.detail) || got.Fix == "" || !strings.Contains(advice(got), f.fix) {
				t.Errorf("got %+v\nwant %s with %q, and a fix with %q", got, f.outcome, f.detail, f.fix)
			}
			for _, r := range results {
				if (r.Outcome == Fail || r.Outcome == Warn) && strings.Contains(r.Detail, "; ") {
					t.Errorf("a fix is left in the text of %+v", r)
				}
			}
			if strings.Contains(fmt.Sprint(results), "s3cret") {
				t.Errorf("the token shows in %+v", results)
			}
		})
	}
}

// advice returns a result's fix and its block, with single spaces.
func advice(r Result) string {
	return strings.Join(strings.Fields(r.Fix+" "+strings.Join(r.Block, " ")), " ")
}

// This is no fault of the table, since the checks that follow would look into
// the machine's own state_dir.
func TestMissingBlockGetsItsAdvice(t *testing.T) {
	plugin, got := decodePluginBlock(agentConfig{Plugins: []*pluginBlock{{Name: "docker"}}}, func(string) string { return "" }, nil)
	if plugin == nil || got.Outcome != Fail || got.Fix != `add plugin "nomad-driver-leaf" { config {} }` {
		t.Errorf("got %+v, and the defaults %v", got, plugin)
	}
}

func TestHealthyNodePassesAndIsLeftAlone(t *testing.T) {
	n := newNode(t)
	var services []string
	for i := range 2*maxQuestions + 1 {
		services = append(services, fmt.Sprint("web", i))
	}
	n.tokenMayWrite(services...)
	delete(n.env, "CONSUL_HTTP_TOKEN")
	n.write("token", "s3cret", 0o640)
	n.env["CONSUL_HTTP_TOKEN_FILE"] = n.path("token")
	server := n.consul.AddServer(consultest.ServerOptions{})
	nomadServer, _ := consultest.NewNomadServer(t, consultest.ServerOptions{})
	n.registerNomadServer("rpc", nomadServer)
	metrics := n.serve(reply(200, "nomad_leaf_build_info 1")).Listener.Addr()
	n.plugin(fmt.Sprintf("%s\n%s\n%smetrics_address = %q", servers, rejoin, rule("*", services...), metrics))
	n.startPlugin()
	n.pluginDown = true // so that run starts no second one

	before := snapshot(t, n.dir)
	for _, r := range n.run() {
		if r.Outcome != OK && (r.Check != "cgroups" || os.Geteuid() == 0) {
			t.Errorf("%+v", r)
		}
	}
	if diff := cmp.Diff(before, snapshot(t, n.dir)); diff != "" {
		t.Errorf("files changed:\n%s", diff)
	}
	if signed := len(server.Tokens()); signed > 0 {
		t.Errorf("asked for %d signatures", signed)
	}
}

func snapshot(t *testing.T, dir string) map[string]string {
	files := map[string]string{}
	err := filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		if err == nil {
			files[path] = fmt.Sprint(info.Mode(), info.ModTime())
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	return files
}

func TestOneFailureIsNotRepeatedByTheChecksThatNeedIt(t *testing.T) {
	n := newNode(t)
	n.plugin(servers + "\n" + rejoin)
	n.env["CONSUL_HTTP_ADDR"] = "unix://" + n.path("none")
	for _, r := range n.run() {
		if (r.Outcome == Fail) != (r.Check == "consul") {
			t.Errorf("%+v", r)
		}
	}
}

func TestHungCheckIsAbandoned(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), timeout)
		defer cancel()
		began := time.Now()
		results := new(checker).runAll(ctx, []check{
			{"hung", func(*checker, context.Context) Result { <-t.Context().Done(); return ok("late") }},
			{"quick", func(*checker, context.Context) Result { return ok("fine") }},
		})
		if took := time.Since(began); took > 15*time.Second || results[0].Outcome != Fail || results[1].Outcome != OK {
			t.Errorf("after %v: %+v", took, results)
		}
	})
}

// sudo drops the shell's variables, and a shell may have others than the client.
func TestChecksUseTheRunningPluginsVariables(t *testing.T) {
	n := newNode(t)
	n.plugin(rule("*", "web"))
	n.tokenMayWrite("web")
	n.clientEnv = n.env
	n.env = map[string]string{"CONSUL_HTTP_ADDR": "unix://" + n.path("none"), "NOMAD_ADDR": "unix://" + n.path("none")}
	results := n.run()
	for check, want := range map[string]Outcome{"consul": OK, "nomad": OK, "settings": OK, "token": Skip, "environment": Warn} {
		if got := find(t, results, check); got.Outcome != want {
			t.Errorf("got %+v, want %s", got, want)
		}
	}
}

func TestTokenInTheShellIsTriedAndIsNotTheClients(t *testing.T) {
	n := newNode(t)
	n.clientEnv = maps.Clone(n.env)
	n.plugin(rule("*", "web"))
	n.tokenMayWrite()
	results := n.run()
	for check, want := range map[string]Outcome{"token": Fail, "settings": OK, "environment": OK} {
		if got := find(t, results, check); got.Outcome != want {
			t.Errorf("got %+v, want %s", got, want)
		}
	}
	if got := find(t, results, "plugin block"); !strings.HasSuffix(got.Detail, "this shell's CONSUL_HTTP_TOKEN") {
		t.Errorf("got %+v", got)
	}
}

func TestInstalledNomadOutranksOurListOfKeys(t *testing.T) {
	n := newNode(t)
	n.write("etc/x.hcl", `key_of_a_later_release = true`, 0o644)
	n.host.NomadValidate = func(context.Context, []string) (string, error) { return "", nil }
	if got := find(t, n.run(), "config"); got.Outcome != OK {
		t.Errorf("got %+v", got)
	}
}

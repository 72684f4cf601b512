package doctor

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consultest"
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
			if got.Outcome != f.outcome || !strings.Contains(got.Detail, f.detail) || got.Fix == "" || !strings.Contains(got.Fix, f.fix) {
				t.Errorf("got %+v\nwant %s with %q, and a fix with %q", got, f.outcome, f.detail, f.fix)
			}
			if strings.Contains(fmt.Sprint(results), "s3cret") {
				t.Errorf("the token shows in %+v", results)
			}
		})
	}
}

// This is no fault of the table, since the checks that follow would look into
// the machine's own state_dir.
func TestMissingBlockGetsItsAdvice(t *testing.T) {
	plugin, got := decodePluginBlock(agentConfig{Plugins: []*pluginBlock{{Name: "docker"}}}, func(string) string { return "" })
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
		results := new(exam).runAll(ctx, []check{
			{"hung", func(*exam, context.Context) Result { <-t.Context().Done(); return ok("late") }},
			{"quick", func(*exam, context.Context) Result { return ok("fine") }},
		})
		if took := time.Since(began); took > 15*time.Second || results[0].Outcome != Fail || results[1].Outcome != OK {
			t.Errorf("after %v: %+v", took, results)
		}
	})
}

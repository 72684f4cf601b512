package cli

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestMain(m *testing.M) {
	testscript.Main(m, map[string]func(){
		program: func() { os.Exit(Run(os.Args[1:], os.Stdin, os.Stdout, os.Stderr)) },
	})
}

func TestHelpScripts(t *testing.T) { runScripts(t, "help", testscript.Params{}) }

// runScripts runs testdata/<dir>/*.txtar. In a script,
//
//	exits N ARGS...
//
// runs the program and demands exit status N. $UNREACHABLE is an address that
// refuses connections, and both agents' variables name it until params.Setup or
// the script says otherwise, so no script meets an agent that it did not start.
func runScripts(t *testing.T, dir string, params testscript.Params) {
	t.Helper()
	unreachable, setup := testkit.RefusingAddress(t), params.Setup
	params.Dir = filepath.Join("testdata", dir)
	params.RequireExplicitExec = true
	params.Setup = func(env *testscript.Env) error {
		env.Setenv("GORACE", "atexit_sleep_ms=0") // or each command lingers for a second
		env.Setenv("UNREACHABLE", unreachable)
		env.Setenv("CONSUL_HTTP_ADDR", unreachable)
		env.Setenv("NOMAD_ADDR", "http://"+unreachable)
		if setup == nil {
			return nil
		}
		return setup(env)
	}
	if params.Cmds == nil {
		params.Cmds = map[string]func(*testscript.TestScript, bool, []string){}
	}
	params.Cmds["exits"] = exits
	testscript.Run(t, params)
}

func exits(ts *testscript.TestScript, negated bool, args []string) {
	if negated || len(args) == 0 {
		ts.Fatalf("usage: exits STATUS [ARGS...]")
	}
	got := 0
	err := ts.Exec(program, args[1:]...)
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		got = exit.ExitCode()
	} else {
		ts.Check(err)
	}
	if strconv.Itoa(got) != args[0] {
		ts.Fatalf("exit status %d, want %s", got, args[0])
	}
}

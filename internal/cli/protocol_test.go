package cli

import (
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/cli/meshprotocol/protocoltest"
)

type protocolAgentsKey struct{}

// The scripts show what an operator reads. That Consul accepts the plans is
// shown in e2e/protocol. Their commands are:
//
//	mesh FILE          store the entries in FILE, one a line, and point both agents' variables there
//	dump               print the stored entries
//	answer PATH JSON   set the reply to a path
//	refuse-after N     let N more writes through, and refuse the one after
func TestProtocolScripts(t *testing.T) {
	type command = func(*testscript.TestScript, bool, []string)
	with := func(run func(*testscript.TestScript, *protocoltest.Agents, []string)) command {
		return func(ts *testscript.TestScript, _ bool, args []string) {
			run(ts, ts.Value(protocolAgentsKey{}).(*protocoltest.Agents), args)
		}
	}
	runScripts(t, "protocol", testscript.Params{
		Setup: func(env *testscript.Env) error {
			env.Values[protocolAgentsKey{}] = protocoltest.StartAgents(t)
			return nil
		},
		Cmds: map[string]command{
			"mesh": with(func(ts *testscript.TestScript, agents *protocoltest.Agents, args []string) {
				agents.Put(strings.Split(strings.TrimSpace(ts.ReadFile(args[0])), "\n")...)
				ts.Setenv("CONSUL_HTTP_ADDR", agents.URL)
				ts.Setenv("NOMAD_ADDR", agents.URL)
			}),
			"dump": with(func(ts *testscript.TestScript, agents *protocoltest.Agents, _ []string) {
				_, err := ts.Stdout().Write([]byte(strings.Join(slices.Sorted(maps.Values(agents.Dump())), "\n") + "\n"))
				ts.Check(err)
			}),
			"answer": with(func(_ *testscript.TestScript, agents *protocoltest.Agents, args []string) {
				agents.Answer(args[0], args[1])
			}),
			"refuse-after": with(func(ts *testscript.TestScript, agents *protocoltest.Agents, args []string) {
				allowed, err := strconv.ParseInt(args[0], 10, 64)
				ts.Check(err)
				var writes atomic.Int64
				agents.Intercept(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
					if protocoltest.IsWrite(r) && writes.Add(1) == allowed+1 {
						http.Error(w, "not today", http.StatusInternalServerError)
						return
					}
					next.ServeHTTP(w, r)
				})
			}),
		},
	})
}

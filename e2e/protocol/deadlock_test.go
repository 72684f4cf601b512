package protocol

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/cli/meshprotocol/protocoltest"
)

const (
	allHTTP  = `{"Kind":"proxy-defaults","Name":"global","Config":{"protocol":"http"}}`
	router   = `{"Kind":"service-router","Name":"a","Routes":[{"Match":{"HTTP":{"PathPrefix":"/b"}},"Destination":{"Service":"b"}}]}`
	splitter = `{"Kind":"service-splitter","Name":"a","Splits":[{"Weight":66.67},{"Weight":33.33,"Service":"b"}]}`
	redirect = `{"Kind":"service-resolver","Name":"a","Redirect":{"Service":"b"}}`
	failover = `{"Kind":"service-resolver","Name":"a","ConnectTimeout":"7s","Subsets":{"v1":{"OnlyPassing":true}},"Failover":{"*":{"Service":"b"}}}`
)

func defaults(service, protocol string) string {
	return fmt.Sprintf(`{"Kind":"service-defaults","Name":%q,"Protocol":%q}`, service, protocol)
}

func TestOneCommandResolvesEachDeadlock(t *testing.T) {
	for _, tt := range []struct{ kind, tie, from, to, link string }{
		{"service-router", router, "http", "tcp", "routes to"},
		{"service-router", router, "http", "grpc", "routes to"},
		{"service-router", router, "grpc", "http", "routes to"},
		{"service-splitter", splitter, "http", "tcp", "splits to"},
		{"service-splitter", splitter, "http", "grpc", "splits to"},
		{"service-splitter", splitter, "grpc", "http", "splits to"},
		{"service-resolver", redirect, "http", "tcp", "redirects to"},
		{"service-resolver", redirect, "tcp", "http", "redirects to"},
		{"service-resolver", failover, "http", "tcp", "fails over to"},
		{"service-resolver", failover, "tcp", "http", "fails over to"},
	} {
		t.Run(fmt.Sprintf("a %s b from %s to %s", tt.link, tt.from, tt.to), func(t *testing.T) {
			f := emptyMesh(t)
			op := f.operator(t)
			f.put(t, defaults("a", tt.from), defaults("b", tt.from), tt.tie)
			start := f.entries(t)
			wantError(t, f.tryPut(defaults("a", tt.to)), "inconsistent protocols")
			wantError(t, f.tryPut(defaults("b", tt.to)), "inconsistent protocols")

			reason := fmt.Sprintf(`%s "b"`, tt.link)
			op.run(0, "explain b", "Protocol  = "+tt.from, tt.kind+` "a"`, reason)
			op.run(1, "set -apply b "+tt.to, `without "a"`, reason, "protocol set b a "+tt.to)
			op.run(0, "set a b "+tt.to, "Nothing was written")
			f.wantUntouched(t, "before -apply", start)

			op.run(0, "set -apply -backup saved.json a b "+strings.ToUpper(tt.to), op.dir+"/saved.json")
			f.wantProtocol(t, tt.to, "a", "b")
			switched := f.entries(t)
			want := start.content()[tt.kind+"/a"]
			if tt.to == "tcp" && tt.kind != "service-resolver" {
				want = ""
			}
			if got := switched.content()[tt.kind+"/a"]; got != want {
				t.Errorf("%s after the switch is %q, want %q", tt.kind, got, want)
			}

			op.run(0, "set -apply -backup saved.json a b "+tt.to, "Nothing to change")
			f.wantUntouched(t, "after a second run", switched)

			op.run(0, "restore -apply saved.json")
			f.wantContent(t, "after the restore", start)
		})
	}
}

func TestServiceDefaultsWithoutAProtocolHideProxyDefaults(t *testing.T) {
	f := emptyMesh(t)
	op := f.operator(t)
	f.put(t, allHTTP, `{"Kind":"service-defaults","Name":"a","MeshGateway":{"Mode":"local"}}`)
	f.wantProtocol(t, "tcp", "a")
	op.run(0, "explain a", "Protocol  = tcp", "has no Protocol and so hides the http")
	op.run(0, "set -apply A http")
	f.wantProtocol(t, "http", "a")
	if got := f.entries(t).content()["service-defaults/a"]; !strings.Contains(got, `"Mode":"local"`) {
		t.Errorf("the entry is now %s, without its mesh gateway mode", got)
	}
}

func TestSignalAtEachStepLosesNothing(t *testing.T) {
	f := emptyMesh(t)
	f.put(t, allHTTP, failover, router, gatewayEntry("edge", "http", "b"))
	start := f.entries(t)
	const steps = 7
	f.operator(t).run(0, "set a b tcp", fmt.Sprintf(" %d. update ingress-gateway", steps))

	for step := 1; step <= steps; step++ {
		for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGINT, syscall.SIGHUP} {
			op := f.operator(t)
			cmd, output := op.command("set -apply -backup saved.json a b tcp")
			process := make(chan *os.Process, 1)
			var writes atomic.Int64
			f.Intercept(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
				reply := httptest.NewRecorder()
				defer relay(w, reply)
				next.ServeHTTP(reply, r)
				if protocoltest.IsWrite(r) && writes.Add(1) == int64(step) {
					_ = (<-process).Signal(signal)
				}
			})
			if err := cmd.Start(); err != nil {
				t.Fatal(err)
			}
			process <- cmd.Process
			err := cmd.Wait()
			f.Intercept(nil)

			when := fmt.Sprintf("after %s at step %d, with the output:\n%s", signal, step, output)
			switch {
			case err == nil:
				// A hangup is ignored, and an interrupt can come too late to stop the last step.
				f.wantProtocol(t, "tcp", "a", "b")
				if signal == syscall.SIGKILL || signal == syscall.SIGINT && step <= 2 {
					t.Fatalf("the command finished %s", when)
				}
			case signal == syscall.SIGHUP:
				t.Fatalf("%v %s", err, when)
			case signal == syscall.SIGINT:
				f.wantContent(t, when, start)
				continue
			}
			op.run(0, "restore -apply saved.json")
			f.wantContent(t, "restored "+when, start)
		}
	}
}

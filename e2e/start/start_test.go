package start

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	consul "github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
)

const firstAct = `
openssl pkcs12 -export -in "$LEAF_CERT_FILE" -inkey "$LEAF_KEY_FILE" -passout pass: >/dev/null
openssl pkcs12 -export -in "$LEAF_COMBINED_FILE" -passout pass: >/dev/null
openssl verify -CAfile "$LEAF_CA_FILE" -untrusted "$LEAF_CERT_FILE" "$LEAF_CERT_FILE"
openssl x509 -in "$LEAF_CERT_FILE" -noout -ext subjectAltName
head -n 1 "$LEAF_KEY_FILE"
[ "$LEAF_DIR" = "$NOMAD_SECRETS_DIR/tls" ]
[ "$(stat -L -c '%a %u' "$LEAF_KEY_FILE")" = "600 $(id -u)" ]
echo "I am $LEAF_SPIFFE_ID."
`

func TestCoreFirstActFindsAWholeBundle(t *testing.T) {
	t.Parallel()
	c := shared.Get(t)
	task := batchJob{service: "billing", command: shell(firstAct)}.run(t, firstNode(c))

	wantSuccess(t, task)

	task.WaitLog(t, "I am", 1)
	id := "spiffe://" + c.Roots(t).TrustDomain + "/ns/default/dc/dc1/svc/billing"
	wantPhrases(t, task.Stdout(), "cert.pem: OK", "URI:"+id+"\n", "-----BEGIN PRIVATE KEY-----", "I am "+id+".")
	// The command exits with 0 even when it is refused.
	out, _ := c.NomadCommand(t, "alloc", "fs", task.AllocID, "task/secrets/tls/key.pem").CombinedOutput()
	wantPhrases(t, string(out), "Reading secret file prohibited")
}

// Had the server started without its certificate, check_restart would have
// restarted it twice over during the wait.
const checkedServer = `
job "checked" {
  group "g" {
    network {
      port "https" {}
    }
    task "web" {
      driver = "leaf"
      config {
        service     = "web"
        command     = "@BIN@/mtls"
        args        = ["-listen", "${NOMAD_ADDR_https}", "-peer", "caller"]
        change_mode = "signal"
      }
      service {
        name = "web"
        port = "https"
        check {
          type     = "tcp"
          interval = "1s"
          timeout  = "1s"
          check_restart {
            grace = "6s"
            limit = 3
          }
        }
      }
    }
  }
}`

func TestSlowConsulDelaysOneStartAndCausesNoCrashLoop(t *testing.T) {
	t.Parallel()
	const silence = 20 * time.Second
	n, proxy := addNodeBehindProxy(t, "")
	c := n.cluster
	c.Build(t, "example/mtls")
	proxy.Hang()
	task := n.run(t, checkedServer).Task(t, "web")
	silenceEnds := time.After(silence)

	task.WaitEvent(t, "Waiting")
	wantPhrases(t, c.NomadCLI(t, "alloc", "status", task.AllocID), `Task "web" is "pending"`, `a certificate for service "web"`)
	<-silenceEnds
	if state := task.State(t); state.State != "pending" {
		t.Fatalf("the task is %s before Consul has answered", state.State)
	}
	wantNoFiles(t, task)
	proxy.Restore()

	task.WaitRunning(t)
	cluster.Eventually(t, "the health check to pass", func() error {
		checks, _, err := c.Consul.Health().Checks("web", nil)
		if err == nil && (len(checks) == 0 || checks.AggregatedStatus() != consul.HealthPassing) {
			return errors.New("it does not")
		}
		return err
	})
	task.WaitLog(t, "listening", 1)
	loads, state := strings.Count(task.Stdout(), "loaded "), task.State(t)
	if starts := len(task.Events(t, "Started")); loads != 1 || starts != 1 || state.Restarts != 0 {
		t.Errorf("%d loads, %d starts and %d restarts, want one start", loads, starts, state.Restarts)
	}
}

func TestStartTimeoutIsRecoverableAndNamesTheCause(t *testing.T) {
	t.Parallel()
	n, proxy := addNodeBehindProxy(t, impatient)
	for name, fault := range map[string]func(){"hanging": proxy.Hang, "down": proxy.Down} {
		t.Run(name, func(t *testing.T) {
			task := batchJob{groupHCL: gate, attempts: 10}.run(t, n)
			fault()
			defer proxy.Restore()
			openGate(t, task)

			failure := task.WaitEvent(t, "Driver Failure")
			t.Log(failure.DisplayMessage)
			wantPhrases(t, failure.DisplayMessage, "start_timeout (3s)", proxy.Addr)
			task.WaitEvent(t, "Restarting: Task restarting") // never after an error that is not recoverable
			proxy.Restore()

			if state := task.WaitDead(t); state.Failed {
				t.Fatal("the task failed though Consul came back")
			}
			task.WaitLog(t, "ran", 1)
		})
	}
}

func TestNoStartWaitsForAnOldWatch(t *testing.T) {
	t.Parallel()
	n, agent := addNodeWithFakeConsul(t, "")
	agent.SetFaults(consultest.Faults{HangAfterWatch: true})
	sleeper := batchJob{command: shell("echo ran; exec sleep 600")}
	first := sleeper.run(t, n)
	first.WaitRunning(t)
	provokeHang(t, agent)

	first.Restart(t)
	second := sleeper.run(t, n)
	second.WaitRunning(t)

	first.WaitLog(t, "ran", 2)
	if !second.Certificate(t).Leaf.Equal(first.Certificate(t).Leaf) {
		t.Error("the second task did not get the cached leaf, so it never met the hang")
	}
	var indexless int
	for _, request := range agent.Requests("/leaf/") {
		if request.Query.Get("index") == "" {
			indexless++
		}
	}
	if indexless != 1 { // provokeHang's own
		t.Errorf("the plugin sent %d requests of the kind that hangs", indexless-1)
	}
	for _, task := range []*cluster.Task{first, second} {
		if failures := task.Events(t, "Driver Failure"); len(failures) > 0 {
			t.Errorf("a start failed: %s", failures[0].DisplayMessage)
		}
	}
}

// provokeHang leaves a watch behind as a Connect-native program would, and
// proves that the program's next start would hang.
func provokeHang(t *testing.T, agent *consultest.Agent) {
	t.Helper()
	client, err := consul.NewClient(&consul.Config{Address: agent.Addr, Token: "anonymous"})
	if err != nil {
		t.Fatal(err)
	}
	leaf, _, err := client.Agent().ConnectCALeaf("web", &consul.QueryOptions{WaitIndex: 1})
	if err == nil {
		_, _, err = client.Agent().ConnectCALeaf("web", &consul.QueryOptions{WaitIndex: leaf.ModifyIndex, WaitTime: time.Millisecond})
	}
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second)
	defer cancel()
	if _, _, err := client.Agent().ConnectCALeaf("web", new(consul.QueryOptions).WithContext(ctx)); !errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("a naive request ended with %v, want it to hang", err)
	}
}

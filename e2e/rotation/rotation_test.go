package rotation

import (
	"crypto/tls"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
)

func TestRotationsTearNothingAndLoseNoRequest(t *testing.T) {
	client := cluster.NomadConfig{Plugin: examplePluginConfig(t) + `rotation_window = "200ms"`}
	rotateUnderLoad(t, cluster.Start(t, cluster.Config{Client: client}), 5, func() {})
}

// A restarted agent offers every caller a new key, which is no reason to
// reload. The rotation that follows shows that the watch is back; there is only
// one because an agent takes up to 30 s over each.
func TestConsulAgentRestartDisturbsNoTask(t *testing.T) {
	c := cluster.Start(t, cluster.Config{ConsulClient: true, Client: withIssuer("agent")})
	rotateUnderLoad(t, c, 1, func() {
		c.ConsulAgent.Kill(t)
		c.ConsulAgent.Start(t)
	})
}

// rotateUnderLoad rotates the CA under the example job, whose client calls its
// server without pause, and lets each rotation settle.
func rotateUnderLoad(t *testing.T, c *cluster.Cluster, rotations int, beforehand func()) {
	spec := c.Parse(t, readExample(t, "mtls.nomad.hcl"), "program="+c.Build(t, "example/mtls"))
	callerConfig := spec.TaskGroups[0].Tasks[1].Config
	callerConfig["args"] = []string{"-call", "${NOMAD_ADDR_https}", "-peer", "web", "-every", "20ms"}
	job := c.Submit(t, spec)
	server, caller := job.Task(t, "server"), job.Task(t, "client")
	caller.WaitLog(t, "reply:", 1)
	failedBefore := strings.Count(caller.Stdout(), "call failed") // the server may not have been listening yet

	served, presented := []tls.Certificate{server.Certificate(t)}, []tls.Certificate{caller.Certificate(t)}
	beforehand()
	reader := newReader(server.Path("secrets/tls"))
	for i := range rotations {
		reader.during(t, func() {
			c.RotateCA(t)
			served = append(served, server.WaitNewCertificate(t, served[i]))
		})
		presented = append(presented, caller.WaitNewCertificate(t, presented[i]))
		wantFromActiveRoot(t, c, served[i+1])
		waitForConsulsRoots(t, c, server)
		wantLoads(t, server, served...)
		wantLoads(t, caller, presented...)
		// More than one, so that a whole call follows both reloads.
		reply := "(serial " + serial(served[i+1]) + ")"
		caller.WaitLog(t, reply, strings.Count(caller.Stdout(), reply)+2)
		if t.Failed() {
			t.Fatalf("stopping after rotation %d", i+1)
		}
	}

	log := caller.Stdout()
	if failed := strings.Count(log, "call failed") - failedBefore; failed > 0 {
		t.Errorf("%d calls failed: %q", failed, regexp.MustCompile(`call failed.*`).FindAllString(log, 5))
	}
	if starts := strings.Count(server.Stdout(), "listening"); starts != 1 {
		t.Errorf("the server started %d times, want once", starts)
	}
	wantUndisturbed(t, server)
	wantUndisturbed(t, caller)
	wantEvents(t, server, eventFailing, 0)
	t.Logf("%d rotations, %d reads of the files, %d calls", rotations, reader.reads, strings.Count(log, "reply:"))
}

func readExample(t *testing.T, name string) string {
	t.Helper()
	content, err := os.ReadFile("../../example/" + name)
	if err != nil {
		t.Fatal(err)
	}
	return string(content)
}

// examplePluginConfig returns the body of the example client's config block.
func examplePluginConfig(t *testing.T) string {
	t.Helper()
	block := regexp.MustCompile(`(?s)plugin "nomad-driver-leaf" \{\s+config \{(.*\n)  \}\n\}`)
	match := block.FindStringSubmatch(readExample(t, "client.hcl"))
	if match == nil {
		t.Fatal("example/client.hcl has no plugin block")
	}
	return match[1]
}

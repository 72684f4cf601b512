package rotation

import (
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
)

func TestOutagePastExpiryStopsNoTask(t *testing.T) {
	c := cluster.Start(t, cluster.Config{Client: withIssuer("servers")})
	c.Build(t, "example/mtls") // before the clock starts
	// Consul counts from a minute before the signing, so these leaves live 20 s.
	c.ConfigureCA(t, map[string]any{"LeafCertTTL": "80s", "SkipValidate": true})
	web := runServer(t, c)
	first := web.Certificate(t)
	renewed := web.WaitNewCertificate(t, first) // by its own dates; no watch fires
	roots := web.ReadFile(t, "secrets/tls/ca.pem")

	c.ConsulAgent.Kill(t)

	web.WaitEvent(t, eventFailing)
	web.WaitEvent(t, "Certificate expired")
	if kept := web.Certificate(t); !kept.Leaf.Equal(renewed.Leaf) || web.ReadFile(t, "secrets/tls/ca.pem") != roots {
		t.Errorf("the files changed during the outage: serial %s, then %s", serial(renewed), serial(kept))
	}
	wantLoads(t, web, first, renewed)

	c.ConsulAgent.Start(t)

	recovered := web.WaitNewCertificate(t, renewed)
	if !time.Now().Before(recovered.Leaf.NotAfter) {
		t.Errorf("the new leaf expired at %s", recovered.Leaf.NotAfter)
	}
	wantLoads(t, web, first, renewed, recovered)
	web.WaitEvent(t, eventRecovered)
	wantEvents(t, web, eventFailing, 1)
	wantEvents(t, web, eventRecovered, 1)
	wantEvents(t, web, "Started", 1) // our events have not pushed out Nomad's own
	wantUndisturbed(t, web)
}

func TestTaskRestartsFromTheRecordWithoutConsul(t *testing.T) {
	c := cluster.Start(t, cluster.Config{NoNomad: true})
	tasks := runUnderBothIssuers(t, c, "")
	first := map[*cluster.Task]tls.Certificate{}

	c.ConsulAgent.Signal(t, syscall.SIGSTOP) // it accepts connections, and never answers
	for _, web := range tasks {
		first[web] = web.Certificate(t)
		web.Restart(t)
		wantLoads(t, web, first[web], first[web])
	}

	c.ConsulAgent.Kill(t)
	for _, web := range tasks {
		web.Client.KillPlugin(t) // so that only the record holds the bundle
		waitForRecovery(t, c, web)
		web.Restart(t)
		wantLoads(t, web, first[web], first[web], first[web])
		wantEvents(t, web, "Waiting", 0)
	}
}

// waitForRecovery waits until a new plugin has taken the task over.
func waitForRecovery(t *testing.T, c *cluster.Cluster, task *cluster.Task) {
	t.Helper()
	cluster.Eventually(t, "the plugin to recover the task", func() error {
		// The program ignores this signal.
		return c.Nomad.Allocations().Signal(task.Alloc(t), nil, task.Name, "SIGWINCH")
	})
}

// rollBack returns a function that restores Consul to its present state.
func rollBack(t *testing.T, c *cluster.Cluster) func() {
	t.Helper()
	stream, _, err := c.Consul.Snapshot().Save(nil)
	if err != nil {
		t.Fatal(err)
	}
	snapshot, err := io.ReadAll(stream)
	if err := errors.Join(err, stream.Close()); err != nil {
		t.Fatal(err)
	}
	return func() {
		t.Helper()
		if err := c.Consul.Snapshot().Restore(nil, bytes.NewReader(snapshot)); err != nil {
			t.Fatal(err)
		}
	}
}

func TestSnapshotRestoreIsFollowed(t *testing.T) {
	c := cluster.Start(t, cluster.Config{Client: withIssuer("servers")})
	web := runServer(t, c)
	first := web.Certificate(t)
	restore := rollBack(t, c)
	c.RotateCA(t)
	second := web.WaitNewCertificate(t, first)
	wantLoads(t, web, first, second)

	restore()

	third := web.WaitNewCertificate(t, second)
	wantFromActiveRoot(t, c, third)
	waitForConsulsRoots(t, c, web)
	wantLoads(t, web, first, second, third)
	wantUndisturbed(t, web)
}

// After a restore the agent goes on serving a leaf that the restored roots reject.
func TestSnapshotRestoreBehindAStaleAgentKeepsTheFilesAndSaysWhatToDo(t *testing.T) {
	c := cluster.Start(t, cluster.Config{ConsulClient: true, Client: withIssuer("agent")})
	restore := rollBack(t, c)
	c.RotateCA(t)
	c.RotateCA(t) // after only one, the restored root would have cross-signed the leaf's
	web := runServer(t, c)
	waitForConsulsRoots(t, c, web)
	first, roots := web.Certificate(t), web.ReadFile(t, "secrets/tls/ca.pem")

	restore()

	web.WaitEvent(t, "restart the Consul agent")
	if !web.Certificate(t).Leaf.Equal(first.Leaf) || web.ReadFile(t, "secrets/tls/ca.pem") != roots {
		t.Error("the working files changed, though the agent had no leaf for the restored roots")
	}

	c.ConsulAgent.Restart(t)

	second := web.WaitNewCertificate(t, first)
	wantFromActiveRoot(t, c, second)
	waitForConsulsRoots(t, c, web)
	wantLoads(t, web, first, second)
	web.WaitEvent(t, eventRecovered)
	wantUndisturbed(t, web)
}

func TestDeletedTokenIsReportedAndStopsNoTask(t *testing.T) {
	c := cluster.Start(t, cluster.Config{ConsulACL: true, NoNomad: true})
	token := c.ServiceToken(t, "web")
	tasks := runUnderBothIssuers(t, c, fmt.Sprintf("env { CONSUL_HTTP_TOKEN = %q }", token.SecretID))
	first := map[*cluster.Task]tls.Certificate{}
	for _, web := range tasks {
		first[web] = web.Certificate(t)
	}

	if _, err := c.Consul.ACL().TokenDelete(token.AccessorID, nil); err != nil {
		t.Fatal(err)
	}
	c.RotateCA(t)

	for _, web := range tasks {
		waitForConsulsRoots(t, c, web) // so that it still accepts its peers
		message := web.WaitEvent(t, eventFailing).DisplayMessage
		if !strings.Contains(message, "token") || strings.Contains(message+web.Client.Log(), token.SecretID) {
			t.Errorf("event %q, want it to blame the token, and neither it nor the log to show it", message)
		}
		if kept := web.Certificate(t); !kept.Leaf.Equal(first[web].Leaf) {
			t.Errorf("the leaf changed from serial %s to %s", serial(first[web]), serial(kept))
		}
		wantEvents(t, web, eventFailing, 1)
		wantUndisturbed(t, web)
	}
}

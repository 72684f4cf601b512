//go:build long

package manual

import (
	"errors"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

const (
	bySignal = `change_mode = "signal"`
	// logsSerials prints its certificate's serial at the start and at each SIGHUP.
	logsSerials = `say() { openssl x509 -noout -serial -in "$LEAF_CERT_FILE"; }; trap say HUP; trap 'exit 0' INT; say; ` + idle
)

// Both parts are mostly waiting, so they wait together, each on its own Consul agent.
func TestLongMinutesUnderTheAgentIssuer(t *testing.T) {
	c := cluster.Start(t, cluster.Config{ConsulClient: true})
	// An agent renews a shorter certificate without pause.
	c.ConfigureCA(t, map[string]any{"LeafCertTTL": "10m", "SkipValidate": true})
	undisturbed := addNode(t, c, cluster.NomadConfig{Consul: c.ConsulServers[0]})
	before, after := runBeforeAndAfter(t, defaultNode(c))
	c.RotateCA(t)
	before.WaitLog(t, "hangup", 2)
	wantOutput(t, after, "start\nhangup\n")
	task := job{script: logsHangups, config: bySignal}.start(t, undisturbed)
	first := task.Certificate(t).Leaf
	deaf := job{script: "exec sleep 100000", config: bySignal}.start(t, undisturbed)

	t.Run("Nomad kills a task with templates in an outage", func(t *testing.T) {
		began := time.Now()
		c.ConsulAgent.Kill(t)
		cluster.Within(t, 7*time.Minute, "Nomad to kill the task with templates", func() error {
			if !before.State(t).Failed {
				return errors.New("it is running")
			}
			return nil
		})
		t.Logf("with templates: %d signals, and killed after %s", strings.Count(before.Stdout(), "hangup"), time.Since(began).Round(time.Second))
		before.WaitEvent(t, "Template failed")
		after.Restart(t)
		wantOutput(t, after, "start\nhangup\nstart\n")
	})

	t.Run("a renewal follows the agent's schedule", func(t *testing.T) {
		cluster.Within(t, time.Until(first.NotAfter), "a renewal", func() error {
			if task.Certificate(t).Leaf.Equal(first) {
				return errors.New("it has its first certificate")
			}
			return nil
		})
		written, err := os.Stat(task.Path("secrets/tls/cert.pem"))
		testkit.Must(t, err)
		// The driver asks at every twentieth of the life.
		share := float64(written.ModTime().Sub(first.NotBefore)) / float64(first.NotAfter.Sub(first.NotBefore))
		t.Logf("renewed at %.2f of the life", share)
		equal(t, "whether that is from 0.60 to 0.96", 0.60 <= share && share <= 0.96, true)
		wantOutput(t, task, "start\nhangup\n")
		equal(t, "the driver's events", len(task.Events(t, "Certificate")), 0)
		deaf.WaitEvent(t, "the process has no handler for")
		equal(t, "its restarts", deaf.WaitRunning(t).Restarts, 0)
	})
}

func TestLongLifeOfACertificateUnderTheServersIssuer(t *testing.T) {
	c := cluster.Start(t, cluster.Config{Client: cluster.NomadConfig{Plugin: `issuer = "servers"`}})
	// Consul counts from a minute before the signing, so these leaves live 30 s.
	const life = 30 * time.Second
	c.ConfigureCA(t, map[string]any{"LeafCertTTL": (time.Minute + life).String(), "SkipValidate": true})
	task := job{script: logsSerials, config: bySignal + "\nsplay = \"24h\""}.start(t, defaultNode(c))
	first := task.Certificate(t)
	second := task.WaitNewCertificate(t, first)
	// Certificates' dates are whole seconds.
	if age := second.Leaf.NotBefore.Sub(first.Leaf.NotBefore); age < life*45/100-time.Second || age > life*55/100+2*time.Second {
		t.Errorf("renewed after %s of %s, want about half", age, life)
	}

	wantOutput(t, task, serialLine(first)+serialLine(second))
	equal(t, "whether splay gave way to the expiry", time.Now().Before(first.Leaf.NotAfter), true)

	c.ConsulAgent.Kill(t)
	for _, event := range []string{"Certificate renewal is failing", "Certificate expires in", "Certificate expired at"} {
		task.WaitEvent(t, event)
	}
	c.ConsulAgent.Start(t)
	task.WaitEvent(t, "Certificate renewal works again")
	equal(t, "whether the outage sent at most five events", len(task.Events(t, "Certificate ")) <= 5, true)
	// No splay applies to a program whose certificate has stopped verifying.
	wantOutput(t, task, serialLine(first)+serialLine(second)+serialLine(task.Certificate(t)))
}

func TestLongStartWaitsOutConsulsSigningLimit(t *testing.T) {
	c := cluster.Start(t, cluster.Config{Client: cluster.NomadConfig{Plugin: `issuer = "servers"`}})
	c.ConfigureCA(t, map[string]any{"CSRMaxPerSecond": 0.001})
	job{}.start(t, defaultNode(c)) // takes the one signing that this allows
	task := job{}.run(t, defaultNode(c))
	task.WaitEvent(t, "csr_max_per_second")
	c.ConfigureCA(t, map[string]any{"CSRMaxPerSecond": 50})
	equal(t, "restarts", task.WaitRunning(t).Restarts, 0)
}

func TestLongNoRuleMatchesOnNomad15(t *testing.T) {
	c := cluster.Start(t, cluster.Config{Client: cluster.NomadConfig{
		Binary: cluster.NomadRelease(t, "1.5.0"),
		Plugin: "require_rule = true\n" + `allow { namespace = "*" job = "*" services = ["*"] }`,
	}})
	wantRefusal(t, job{}.run(t, defaultNode(c)), "upgrade the client to Nomad 1.6")
}

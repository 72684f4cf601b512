//go:build long

package manual

import (
	"errors"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
)

// Nomad's templates give up on Consul after about five minutes.
func TestLongOutageKillsATaskWithTemplatesAndNotOurs(t *testing.T) {
	c := cluster.Start(t, cluster.Config{})
	before, after := runBeforeAndAfter(t, defaultNode(c))
	began := time.Now()
	c.ConsulAgent.Kill(t)

	cluster.Within(t, 7*time.Minute, "Nomad to kill the task with templates", func() error {
		if !before.State(t).Failed {
			return errors.New("it is running")
		}
		return nil
	})
	t.Logf("killed after %s", time.Since(began).Round(time.Second))
	before.WaitEvent(t, "Template failed")
	after.Restart(t)
	wantOutput(t, after, "start\nstart\n")
}

func TestLongNoRuleMatchesOnNomad15(t *testing.T) {
	c := cluster.Start(t, cluster.Config{Client: cluster.NomadConfig{
		Binary: cluster.NomadRelease(t, "1.5.0"),
		Plugin: "require_rule = true\n" + `allow { namespace = "*" job = "*" services = ["*"] }`,
	}})
	wantRefusal(t, job{}.run(t, defaultNode(c)), "upgrade the client to Nomad 1.6")
}

//go:build long

package rotation

import (
	"fmt"
	"path"
	"strings"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
)

func TestLongRotationsTearNothingAndLoseNoRequest(t *testing.T) {
	// About four minutes each: reloads have a floor of 5 s, and an agent takes up to 30 s.
	for issuer, rotations := range map[string]int{"servers": 50, "agent": 12} {
		t.Run(issuer, func(t *testing.T) {
			rotateUnderLoad(t, cluster.Start(t, cluster.Config{Client: withIssuer(issuer)}), rotations, func() {})
		})
	}
}

// With templates, Consul's limit of 200 connections stops a node at 97 tasks.
func TestLongManyServicesStartOnOneNodeOverFewConnections(t *testing.T) {
	const tasks, mostConnections = 250, 10
	c := cluster.Start(t, cluster.Config{Proxy: true})
	began := time.Now()
	job := c.Run(t, fmt.Sprintf(`
job "many" {
  group "g" {
    count = %d
    restart { attempts = 0 }
    reschedule {
      attempts  = 0
      unlimited = false
    }
    ephemeral_disk { size = 10 }
    task "t" {
      driver = "leaf"
      config {
        service     = "service-${NOMAD_ALLOC_INDEX}"
        command     = "/bin/sleep"
        args        = ["3600"]
        change_mode = "noop"
      }
      logs {
        disabled      = true
        max_files     = 1
        max_file_size = 1
      }
    }
  }
}`, tasks))
	cluster.Within(t, 5*time.Minute, "every task to run", func() error {
		summary, _, err := c.Nomad.Jobs().Summary(job.ID, nil)
		if err != nil {
			return err
		}
		if group := summary.Summary["g"]; group.Failed > 0 {
			return cluster.GiveUp(fmt.Errorf("%+v", group))
		} else if group.Running < tasks {
			return fmt.Errorf("%+v", group)
		}
		return nil
	})
	t.Logf("%d tasks ran after %s, over at most %d connections", tasks, time.Since(began).Round(time.Second), c.Proxy.PeakConnections())

	for _, task := range job.Tasks(t, "t", tasks) {
		_, index, _ := strings.Cut(strings.TrimSuffix(task.Alloc(t).Name, "]"), "[")
		if id := task.Certificate(t).Leaf.URIs[0]; path.Base(id.Path) != "service-"+index {
			t.Errorf("allocation %s holds %s", index, id)
		}
	}
	if peak := c.Proxy.PeakConnections(); peak > mostConnections {
		t.Errorf("the plugin held %d connections to Consul, want at most %d", peak, mostConnections)
	}
}

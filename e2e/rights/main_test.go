// Package rights tests on real agents that only a token with service:write gets
// a key from the Consul agent's cache.
package rights

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	consul "github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestMain(m *testing.M) { cluster.Main(m) }

// runTask runs a task that asks for the service db and gets one chance to start.
// An empty token means none.
func runTask(t *testing.T, c *cluster.Cluster, client *cluster.NomadAgent, id, token string) *cluster.Task {
	t.Helper()
	return c.Run(t, fmt.Sprintf(`
job %q {
  constraint {
    attribute = "${node.unique.name}"
    value     = %q
  }
  group "group" {
    restart {
      attempts = 0
      mode     = "fail"
    }
    reschedule {
      attempts  = 0
      unlimited = false
    }
    task "task" {
      driver = "leaf"
      config {
        service = "db"
      }
      env {
        CONSUL_HTTP_TOKEN = %q
      }
    }
  }
}`, id, client.Name, token)).Task(t, "task")
}

// wantNoKey waits until the task has started or failed.
func wantNoKey(t *testing.T, task *cluster.Task, reason string) {
	t.Helper()
	cluster.Eventually(t, "the start to end", func() error {
		if state := task.State(t); state.State == "pending" {
			return errors.New("it is pending")
		}
		return nil
	})
	if _, err := os.Stat(task.Path("secrets/tls/key.pem")); !os.IsNotExist(err) {
		t.Fatalf("the task has db's key (%v)", err)
	}
	if len(task.Events(t, reason)) == 0 {
		t.Errorf("no event says %q", reason)
	}
}

func deleteToken(t *testing.T, c *cluster.Cluster, token *consul.ACLToken) {
	t.Helper()
	_, err := c.Consul.ACL().TokenDelete(token.AccessorID, nil)
	testkit.Must(t, err)
}

// forgot returns an error while the agent's cache still holds the token.
func forgot(agent *cluster.ConsulAgent, token *consul.ACLToken) error {
	_, err := agent.API.Raw().Query("/v1/agent/members", new(any), &consul.QueryOptions{Token: token.SecretID})
	if err == nil || !strings.Contains(err.Error(), "ACL not found") {
		return fmt.Errorf("it answered with the error %w", err)
	}
	return nil
}

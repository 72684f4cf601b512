package upgrade

import (
	"fmt"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// stickyJob takes its version, and counts its starts in a private file.
const stickyJob = `job "sticky" {
  group "sticky" {
    ephemeral_disk { sticky = true }
    task "sticky" {
      driver = "leaf"
      meta { version = %d }
      config {
        service     = "web"
        command     = "/bin/sh"
        args        = ["-ec", "umask 077; echo >>local/starts; echo start $(wc -l <local/starts); exec sleep 1000"]
        change_mode = "noop"
      }
    }
  }
}`

// The release left no marker of a sticky disk's owner.
func TestStickyDiskFromTheReleaseIsKept(t *testing.T) {
	testkit.NeedRoot(t, "for dynamic users")
	release := cluster.FirstRelease(t)
	c := cluster.Start(t, cluster.Config{Client: cluster.NomadConfig{PluginBinary: release}})
	job := c.Run(t, fmt.Sprintf(stickyJob, 1))
	old := job.Task(t, "sticky")
	old.WaitRunning(t)
	old.WaitLog(t, "start 1", 1)

	c.Client.Config.PluginBinary = c.PluginBinary(t)
	c.Client.Restart(t)
	c.Run(t, fmt.Sprintf(stickyJob, 2))
	job.Replacement(t, old).WaitLog(t, "start 2", 1)

	t.Run("a rollback must first remove new plugin keys", func(t *testing.T) {
		client := c.AddNomad(t, cluster.NomadConfig{
			PluginBinary: release, Plugin: "allow {\nnamespace = \"*\"\njob = \"*\"\nservices = [\"web\"]\nusers = [\"daemon\"]\n}",
		})
		cluster.Eventually(t, "the agent to stop", func() error {
			if client.Running() || !strings.Contains(client.Log(), `"users"`) {
				return fmt.Errorf("it has logged:\n%s", client.Log())
			}
			return nil
		})
	})
}

package upgrade

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
)

// stickyJob takes its version, and counts its starts in a private file.
const stickyJob = `job "sticky" {
  datacenters = ["servers"]
  group "sticky" {
    ephemeral_disk { sticky = true }
    task "sticky" {
      driver = "leaf"
      meta { version = %d }
      config {
        service     = "ruled"
        command     = "/bin/sh"
        args        = ["-ec", "umask 077; echo >>local/starts; echo start $(wc -l <local/starts); exec sleep 1000"]
        change_mode = "noop"
      }
    }
  }
}`

func (f *fleet) startStickyJob(t *testing.T) *cluster.Task {
	t.Helper()
	task := f.Run(t, fmt.Sprintf(stickyJob, 1)).Task(t, "sticky")
	task.WaitLog(t, "start 1", 1)
	return task
}

// wantStickyDiskKept updates a job that the release started, and so left no marker for.
func (f *fleet) wantStickyDiskKept(t *testing.T, old *cluster.Task) {
	t.Helper()
	job, next := f.Run(t, fmt.Sprintf(stickyJob, 2)), old
	cluster.Eventually(t, "a new allocation", func() error {
		if next = job.Task(t, "sticky"); next.AllocID == old.AllocID {
			return errors.New("there is none")
		}
		return nil
	})
	next.WaitLog(t, "start 2", 1)
	job.Stop(t)
}

// wantReleaseToRefuseNewKeys shows why the first step of a rollback is to remove them.
func (f *fleet) wantReleaseToRefuseNewKeys(t *testing.T) {
	t.Helper()
	client := f.AddNomad(t, cluster.NomadConfig{
		ACL: true, PluginBinary: f.release, Plugin: "allow {\nnamespace = \"*\"\njob = \"*\"\nusers = [\"daemon\"]\n}",
	})
	f.Clients = f.Clients[:len(f.Clients)-1]
	cluster.Eventually(t, "the agent to stop", func() error {
		if client.Running() || !strings.Contains(client.Log(), "users") {
			return fmt.Errorf("it has logged:\n%s", client.Log())
		}
		return nil
	})
}

package deliver_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
)

// renew has the supplier take a new certificate, and returns once it is on disk.
func renew(t *testing.T, c *cluster.Cluster, supplier *cluster.Task) {
	t.Helper()
	renewIn(t, c, supplier.Client.StateDir, supplier)
}

func renewIn(t *testing.T, c *cluster.Cluster, stateDir string, supplier *cluster.Task) {
	t.Helper()
	cluster.Eventually(t, "a renewal", func() error {
		out, err := supplier.Client.Command(t, c.PluginBinary(t), "renew", "-state-dir", stateDir, supplier.AllocID, supplier.Name).CombinedOutput()
		if err != nil {
			return fmt.Errorf("%w: %s", err, out)
		}
		return nil
	})
}

// renewToALaterExpiry renews until status can tell the new certificate from the
// first, whose expiry may fall in the same second.
func renewToALaterExpiry(t *testing.T, c *cluster.Cluster, supplier *cluster.Task) {
	t.Helper()
	first := supplier.Certificate(t).Leaf.NotAfter
	cluster.Eventually(t, "a certificate that expires later", func() error {
		if renew(t, c, supplier); !supplier.Certificate(t).Leaf.NotAfter.After(first) {
			return errors.New("it expires with the first")
		}
		return nil
	})
}

// waitNoReloadIsOwed waits until status shows each sibling as having the files on disk.
func waitNoReloadIsOwed(t *testing.T, c *cluster.Cluster, supplier *cluster.Task) (status state.Status) {
	t.Helper()
	cluster.Eventually(t, "no reload to be owed", func() error {
		out, err := supplier.Client.Command(t, c.PluginBinary(t), "status", "-json", "-state-dir", supplier.Client.StateDir, supplier.AllocID).Output()
		var listed struct{ Certificates []state.Status }
		if err := errors.Join(err, json.Unmarshal(out, &listed)); err != nil || len(listed.Certificates) != 1 {
			return errors.Join(err, fmt.Errorf("status printed %s", out))
		}
		if status = listed.Certificates[0]; !status.NotifiedNotAfter.Equal(supplier.Certificate(t).Leaf.NotAfter) {
			return fmt.Errorf("a sibling counts as holding a certificate that expires at %s", status.NotifiedNotAfter)
		}
		return nil
	})
	return status
}

func waitStatusPasses(t *testing.T, c *cluster.Cluster, client *cluster.NomadAgent, stateDir string) {
	t.Helper()
	cluster.Eventually(t, "status to pass on "+client.Name, func() error {
		if out, err := client.Command(t, c.PluginBinary(t), "status", "-state-dir", stateDir).CombinedOutput(); err != nil {
			return fmt.Errorf("%w:\n%s", err, out)
		}
		return nil
	})
}

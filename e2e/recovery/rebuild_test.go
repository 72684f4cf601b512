package recovery

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestRestartsFollowARebuiltConsul(t *testing.T) {
	// In so long a window, no program that exits at once would see its turn come.
	c := cluster.Start(t, cluster.Config{Client: cluster.NomadConfig{Plugin: serversIssuer + "\nrotation_window = \"10m\""}})
	const announce = `echo "started as $LEAF_SPIFFE_ID"; `
	exiting := job{id: "exiting", script: announce + "exit 1"}.start(t, firstNode(c))
	inPlace := job{id: "in-place", script: announce + "exec sleep 1000", config: `change_mode = "restart"`}.start(t, firstNode(c))
	before := c.Roots(t).TrustDomain

	c.ConsulAgent.Kill(t)
	testkit.Must(t, os.RemoveAll(filepath.Join(c.ConsulAgent.Dir, "data", "raft")))
	c.ConsulAgent.Start(t)
	domain := c.Roots(t).TrustDomain
	if domain == before {
		t.Fatal("the trust domain is as before")
	}

	exiting.WaitLog(t, "started as spiffe://"+domain, 1)
	if id := exiting.Certificate(t).Leaf.URIs[0]; !strings.EqualFold(id.Host, domain) {
		t.Errorf("the certificate is for %s, want the trust domain %s", id, domain)
	}
	firstNode(c).leaf(t, "renew", inPlace.AllocID)
	inPlace.WaitLog(t, "started as spiffe://"+domain, 1)
}

package driver

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestHealthFollowsConsulAndStateDir(t *testing.T) {
	t.Parallel()
	n := newClient(t, nil)
	fingerprints := n.Fingerprint(t.Context())
	await := func(healthy bool, description string) Fingerprint {
		t.Helper()
		timeout := time.After(deadline)
		for {
			select {
			case got := <-fingerprints:
				if got.Flags["driver.leaf.ready"] != got.Healthy {
					t.Errorf("the ready attribute does not mirror health: %+v", got)
				}
				if got.Healthy == healthy && strings.Contains(got.Description, description) {
					return got
				}
			case <-timeout:
				t.Fatalf("no fingerprint that says %q", description)
			}
		}
	}

	await(true, "Healthy")
	n.consul.SetFaults(consultest.Faults{ConnectOff: true})
	if got, want := await(false, "Connect").Labels["driver.leaf.trust_domain"], n.consul.CA.Roots().TrustDomain(); got != want {
		t.Errorf("trust domain %q in an outage, want it to stay %q", got, want)
	}
	n.consul.SetFaults(consultest.Faults{})
	await(true, "Healthy")
	testkit.Must(t, os.Chmod(n.config.StateDir, 0o755))
	await(false, "chmod 0700")
}

func TestFirstFingerprintDoesNotWaitForASilentConsul(t *testing.T) {
	t.Parallel()
	n := newClient(t, nil)
	n.consul.SetFaults(consultest.Faults{Silent: true})
	if got := <-n.Fingerprint(t.Context()); got.Healthy || !strings.Contains(got.Description, "first answer") {
		t.Errorf("first fingerprint %+v, want it to say that Consul has not answered", got)
	}
}

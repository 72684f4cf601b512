package ca

import (
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

const namesRefused = "refused the automatic DNS names"

// The steps share one cluster, since an agent takes up to 30 s over each change
// of root.
func TestVaultAsTheCA(t *testing.T) {
	c := cluster.New(t)
	vault := c.AddVault(t, cluster.Host{})
	primary := c.AddConsul(t, cluster.ConsulConfig{Server: true, WAN: true})
	c.AddNomad(t, cluster.NomadConfig{Server: true})
	primary.WaitReady(t)
	secondary := c.AddConsul(t, cluster.ConsulConfig{Server: true, Secondary: "dc2"})
	c.Server.WaitReady(t)
	waitForPrimarysRoot(t, c, secondary)
	sites := []site{
		addSite(t, c, primary, "dc1", "servers"), addSite(t, c, primary, "dc1", "agent"),
		addSite(t, c, secondary, "dc2", "servers"), addSite(t, c, secondary, "dc2", "agent"),
	}
	moved := runDemos(t, "moved", sites...)
	wantOneLoadOfEachBundle(t, moved)
	spiffe := runSPIFFE(t, "moved", sites[:2]...)
	underscored := sites[0].supply(t, "my_api", "")
	wantNames(t, underscored, "my_api.service.consul", "my_api.service.dc1.consul")

	t.Log("a move from the built-in CA")
	vault.WaitReady(t)
	vault.MoveCA(t)
	followRoot(t, moved)
	wantNoLostCall(t, spiffe)

	t.Log("a start")
	// Vault does the signing in this datacenter too. Its name is no host name.
	third := addVaultSecondary(t, c, vault, "dc_3")
	sites = append(sites, addSite(t, c, third, "dc_3", "servers"), addSite(t, c, third, "dc_3", "agent"))
	started := runDemos(t, "started", sites...)
	all := slices.Concat(moved, started)
	wantUnderVaultsRoot(t, c, all)
	wantOneLoadOfEachBundle(t, all)
	wantAccepted(t, all)
	wantNames(t, started[0].server.Task, "web.service.consul", "web.service.dc1.consul")
	wantNames(t, started[4].server.Task, "web.service.consul")

	t.Log("a rotation")
	renewAndRestart(t, spiffe)
	spiffe = append(spiffe, runSPIFFE(t, "started", sites[:2]...)...)
	vault.MoveCA(t)
	followRoot(t, all)
	wantOneLoadOfEachBundle(t, all)
	wantAccepted(t, started)
	wantNoLostCall(t, spiffe)

	t.Log("names that Vault refuses")
	wantNames(t, underscored)
	underscored.WaitEvent(t, namesRefused)
	wantNames(t, sites[0].supply(t, "new_api", ""))
	bare := supplyWithoutHostNames(t, vault, sites[0])
	wantOneLoadOfEachBundle(t, all) // by now a second reload would have come

	t.Log("a restart without Consul or Vault")
	vault.Kill(t)
	primary.Kill(t)
	addedName := started[1].server.Task
	if len(addedName.Certificate(t).Leaf.DNSNames) == 0 {
		t.Error("Vault added no name to the agent's certificate, so the restart shows nothing")
	}
	for _, task := range []*cluster.Task{started[0].server.Task, addedName, bare} {
		before := task.Certificate(t)
		task.Restart(t)
		if !task.Certificate(t).Leaf.Equal(before.Leaf) {
			t.Errorf("%s has another certificate after a restart", before.Leaf.URIs[0])
		}
	}
}

// supplyWithoutHostNames has Vault refuse every DNS name, and returns a task
// that runs all the same.
func supplyWithoutHostNames(t *testing.T, vault *cluster.Vault, s site) *cluster.Task {
	t.Helper()
	vault.Write(t, vault.IntermediatePath+"roles/leaf-cert", map[string]any{
		"allow_any_name": false, "allowed_uri_sans": "spiffe://*", "key_type": "any", "require_cn": false, "no_store": true,
	})
	bare := s.supply(t, "bare", "")
	wantNames(t, bare)
	bare.WaitEvent(t, namesRefused)

	before := bare.Certificate(t)
	s.renew(t, bare)
	bare.WaitNewCertificate(t, before)

	insistent := s.supply(t, "named", `dns_names = ["named.service.consul"]`)
	insistent.WaitEvent(t, "remove it from dns_names")
	insistent.WaitDead(t)
	if events := bare.Events(t, namesRefused); len(events) != 1 {
		t.Errorf("%d events about the names after a renewal, want one", len(events))
	}
	return bare
}

func wantNames(t *testing.T, task *cluster.Task, want ...string) {
	t.Helper()
	task.WaitRunning(t)
	leaf := task.Certificate(t).Leaf
	if got := slices.Sorted(slices.Values(leaf.DNSNames)); !slices.Equal(got, want) {
		t.Errorf("%s has the names %q, want %q", leaf.URIs[0], got, want)
	}
}

// addVaultSecondary starts a secondary datacenter whose provider is Vault.
// Consul 1.7 needs its mounts to hold a CA already, and predates Vault's
// keeping several issuers in a mount.
func addVaultSecondary(t *testing.T, c *cluster.Cluster, vault *cluster.Vault, datacenter string) *cluster.ConsulAgent {
	t.Helper()
	vault.Write(t, "sys/mounts/"+datacenter, map[string]any{"type": "pki", "config": map[string]any{"max_lease_ttl": "2160h"}})
	vault.Write(t, datacenter+"/root/generate/internal", map[string]any{"common_name": "placeholder", "issuer_name": "first", "key_type": "ec"})
	vault.Write(t, datacenter+"/config/issuers", map[string]any{"default": "first", "default_follows_latest_issuer": true})
	agent := c.AddConsul(t, cluster.ConsulConfig{Server: true, Secondary: datacenter, HCL: fmt.Sprintf(`
connect {
  ca_provider = "vault"
  ca_config {
    address               = %q
    token                 = %q
    root_pki_path         = %q
    intermediate_pki_path = %q
  }
}`, vault.Address, vault.Token, vault.RootPath, datacenter)})
	waitForPrimarysRoot(t, c, agent)
	return agent
}

func waitForPrimarysRoot(t *testing.T, c *cluster.Cluster, secondary *cluster.ConsulAgent) {
	t.Helper()
	secondary.WaitReady(t)
	want := c.Roots(t).ActiveRootID
	cluster.Eventually(t, secondary.Name+" to take the primary's root", func() error {
		roots, _, err := secondary.API.Connect().CARoots(nil)
		if err == nil && roots.ActiveRootID != want {
			return errors.New("another is active")
		}
		return err
	})
}

func activeRoot(t *testing.T, c *cluster.Cluster) *x509.Certificate {
	t.Helper()
	for _, root := range c.Roots(t).Roots {
		if root.Active {
			certs, err := identity.ParseCertificates([]byte(root.RootCertPEM))
			testkit.Must(t, err)
			return certs[0]
		}
	}
	t.Fatal("no root is active")
	return nil
}

func wantUnderVaultsRoot(t *testing.T, c *cluster.Cluster, demos []demo) {
	t.Helper()
	root := activeRoot(t, c)
	if !strings.Contains(root.Subject.CommonName, "vault") {
		t.Fatalf("the active root is %s, not Vault's", root.Subject)
	}
	for _, d := range demos {
		for _, p := range d.programs() {
			if chain := p.chain(t); len(chain) < 2 || chain[1].CheckSignatureFrom(root) != nil {
				t.Errorf("%s: the issuer of %s, %s, is no intermediate of the active root", d.name, p.Name, chain[0].Issuer)
			}
		}
	}
}

package start

import (
	"path"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
)

// native makes Nomad obtain a Consul token for the service "web".
const native = `
network {
  port "https" {}
}
service {
  name = "web"
  port = "https"
  task = "task"
  connect { native = true }
}`

// wantOwnServiceOnly runs jobs under default-deny ACLs, with no token in the plugin.
func wantOwnServiceOnly(t *testing.T, c *cluster.Cluster) {
	t.Helper()
	own := batchJob{groupHCL: native}.run(t, firstNode(c))
	other := batchJob{groupHCL: native, service: "db", attempts: 2}.run(t, firstNode(c))
	tokenless := batchJob{attempts: 2}.run(t, firstNode(c))

	wantSuccess(t, own)
	if id := own.Certificate(t).Leaf.URIs[0]; path.Base(id.Path) != "web" {
		t.Errorf("the task holds %s, want web", id)
	}
	wantRefusal(t, other, "permission denied", `service "db" { policy = "write" }`)
	wantRefusal(t, tokenless, "no Consul token", `service "web" { policy = "write" }`)
	for _, task := range []*cluster.Task{own, other} {
		wantNoSecret(t, task, task.ReadFile(t, "secrets/si_token"))
	}
}

func TestTaskUsesTheServiceTokenFromNomadsServers(t *testing.T) {
	old := cluster.NomadConfig{Binary: cluster.NomadRelease(t, "1.6.3")}
	wantOwnServiceOnly(t, cluster.Start(t, cluster.Config{ConsulACL: true, Client: old}))
}

func TestTaskUsesTheTokenFromItsWorkloadIdentity(t *testing.T) {
	if version := cluster.VersionOf(t, cluster.NomadBinary(t)); !version.AtLeast(1, 7) {
		t.Skipf("Nomad %s has no workload identity for Consul", version)
	}
	c := cluster.Start(t, cluster.Config{ConsulACL: true, NoNomad: true})
	hcl := c.ConsulAgent.ConnectHCL(t)
	c.AddNomad(t, cluster.NomadConfig{Server: true, HCL: hcl}).WaitReady(t)
	c.AddNomad(t, cluster.NomadConfig{HCL: hcl}).WaitReady(t)

	wantOwnServiceOnly(t, c)
}

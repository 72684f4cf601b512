package start

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"path"
	"strings"
	"testing"

	consul "github.com/hashicorp/consul/api"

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
	login := cluster.NewHTTPProxy(t, c.ConsulAgent.HTTPAddr)
	login.Intercept(standInForLogin(c.Consul))
	hcl := fmt.Sprintf(`
consul {
  address = %q
  service_identity {
    aud = ["consul.io"]
    ttl = "1h"
  }
}`, login.Addr)
	c.AddNomad(t, cluster.NomadConfig{Server: true, HCL: hcl}).WaitReady(t)
	c.AddNomad(t, cluster.NomadConfig{HCL: hcl}).WaitReady(t)

	wantOwnServiceOnly(t, c)
}

// standInForLogin answers the JWT login, which Consul 1.7 lacks, with a real
// token for the service that the JWT names, as Nomad's usual binding rule would.
func standInForLogin(client *consul.Client) cluster.Interceptor {
	return func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if r.URL.Path != "/v1/acl/login" {
			next.ServeHTTP(w, r)
			return
		}
		token, err := mintServiceToken(client, r)
		if err != nil {
			http.Error(w, err.Error(), http.StatusForbidden)
			return
		}
		_ = json.NewEncoder(w).Encode(token) // Nomad reports a broken reply
	}
}

func mintServiceToken(client *consul.Client, r *http.Request) (*consul.ACLToken, error) {
	var login consul.ACLLoginParams
	if err := json.NewDecoder(r.Body).Decode(&login); err != nil {
		return nil, err
	}
	parts := strings.Split(login.BearerToken, ".")
	if len(parts) != 3 {
		return nil, errors.New("the bearer token is not a JWT")
	}
	var claims struct {
		Service string `json:"nomad_service"`
	}
	if err := json.NewDecoder(base64.NewDecoder(base64.RawURLEncoding, strings.NewReader(parts[1]))).Decode(&claims); err != nil {
		return nil, err
	}
	identities := []*consul.ACLServiceIdentity{{ServiceName: claims.Service}}
	token, _, err := client.ACL().TokenCreate(&consul.ACLToken{ServiceIdentities: identities}, nil)
	return token, err
}

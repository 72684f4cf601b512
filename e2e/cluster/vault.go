package cluster

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"

	consul "github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// Vault is a Vault server in dev mode. It keeps nothing when it stops.
type Vault struct {
	*Process
	Address string // a URL
	Token   string // the root token

	// RootPath and IntermediatePath are the PKI mounts of the latest MoveCA.
	RootPath, IntermediatePath string

	moves int
}

// VaultBinary returns the path in VAULT_BIN, else the vault on PATH.
func VaultBinary(t TB) string {
	t.Helper()
	return agentBinary(t, "vault", "VAULT_BIN")
}

// AddVault launches Vault. It does not wait: call WaitReady.
func (c *Cluster) AddVault(t TB, host Host) *Vault {
	t.Helper()
	listen := hostPort(host.ip(), FreePort(t))
	v := &Vault{Address: "http://" + listen, Token: newUUID()}
	// Vault would otherwise also listen on the next port, which may be an agent's.
	config := c.WriteFile(t, "vault/config.hcl", "disable_clustering = true\n")
	v.Process = c.newProcess("vault", host, []string{"HOME=" + c.Dir + "/vault"}, VaultBinary(t), "server", "-config", config,
		"-dev", "-dev-no-store-token", "-dev-listen-address", listen, "-dev-root-token-id", v.Token)
	v.Launch(t)
	return v
}

// WaitReady waits until Vault is unsealed and knows its root token.
func (v *Vault) WaitReady(t TB) {
	t.Helper()
	v.await(t, "to be ready", func() error { return v.request(http.MethodGet, "sys/mounts", nil) })
}

// Write is "vault write".
func (v *Vault) Write(t TB, path string, data map[string]any) {
	t.Helper()
	testkit.Must(t, v.request(http.MethodPut, path, data))
}

func (v *Vault) request(method, path string, data map[string]any) error {
	body, err := json.Marshal(data)
	if err != nil {
		return err
	}
	request, err := http.NewRequest(method, v.Address+"/v1/"+path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	request.Header.Set("X-Vault-Token", v.Token)
	request.Close = true
	response, err := v.Host.httpClient().Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode >= http.StatusMultipleChoices {
		reply, _ := io.ReadAll(response.Body) // the status is the error either way
		return fmt.Errorf("%s %s in Vault: %s: %s", method, path, response.Status, reply)
	}
	return nil
}

// MoveCA gives Consul a new root in Vault, cross-signed by the old one. From the
// second call on, that is a rotation within Vault.
func (v *Vault) MoveCA(t TB) {
	t.Helper()
	c := v.cluster
	v.moves++
	v.RootPath, v.IntermediatePath = fmt.Sprintf("root-%d/", v.moves), fmt.Sprintf("intermediate-%d/", v.moves)
	before := c.Roots(t).ActiveRootID
	_, err := c.Consul.Connect().CASetConfig(&consul.CAConfig{Provider: "vault", Config: map[string]any{
		"Address": v.Address, "Token": v.Token, "RootPKIPath": v.RootPath, "IntermediatePKIPath": v.IntermediatePath,
	}}, nil)
	testkit.Must(t, err)
	if c.Roots(t).ActiveRootID == before {
		t.Fatalf("the active root is still %s after a move to Vault", before)
	}
}

package examples_test

import (
	"crypto/tls"
	"crypto/x509"
	"os"
	"regexp"
	"testing"

	consul "github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestReadmesJobRunsUnderItsPluginBlock(t *testing.T) {
	readme, err := os.ReadFile("../../README.md")
	testkit.Must(t, err)
	blocks := regexp.MustCompile("(?s)```hcl\n(.*?)```").FindAllSubmatch(readme, -1)
	if len(blocks) != 2 {
		t.Fatalf("README.md has %d blocks of HCL, want a plugin block and a job", len(blocks))
	}
	c := cluster.Start(t, cluster.Config{Client: cluster.NomadConfig{Plugin: pluginSettings(t, blocks[0][1])}})
	// The README says that a certificate does not enforce intentions.
	_, _, err = c.Consul.Connect().IntentionCreate(&consul.Intention{ //nolint:staticcheck // Consul 1.7 has no other way
		SourceName: "*", DestinationName: "*", Action: consul.IntentionActionDeny,
	}, nil)
	testkit.Must(t, err)
	task, caller := c.Run(t, string(blocks[1][1])).Task(t, "haproxy"), mesh.NewPeer(t, c, "caller")
	task.WaitRunning(t)
	address := task.Addr(t, "https")
	as := func(peer mesh.Peer) mesh.Call {
		return func() (mesh.Reply, error) { return mesh.Get(address, chainOnly(peer.TLS(t, "web")), "") }
	}

	before := mesh.WaitFor(t, "200 hello", as(caller))
	if path := before.Served.URIs[0].Path; path != "/ns/default/dc/dc1/svc/web" {
		t.Errorf("the server is %s, want the service web", path)
	}
	mesh.WantRefused(t, "a client without a certificate", "", as(caller.WithoutCertificate()))

	c.RotateCA(t)
	mesh.WaitForRenewal(t, task, before.Served, "200 hello", as(caller))
	wantNoRestart(t, task)
}

// chainOnly drops the check of the server's name, which the agent issuer does not give.
func chainOnly(config *tls.Config) *tls.Config {
	config.InsecureSkipVerify = true
	config.VerifyConnection = func(state tls.ConnectionState) error {
		options := x509.VerifyOptions{Roots: config.RootCAs, Intermediates: x509.NewCertPool()}
		for _, cert := range state.PeerCertificates[1:] {
			options.Intermediates.AddCert(cert)
		}
		if _, err := state.PeerCertificates[0].Verify(options); err != nil {
			return &tls.CertificateVerificationError{Err: err}
		}
		return nil
	}
	return config
}

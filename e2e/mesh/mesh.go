// Package mesh calls the example jobs from outside, as other services would.
package mesh

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"time"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
)

// Timeout bounds one call.
func Timeout() time.Duration { return cluster.Scale(20 * time.Second) }

// Peer is a service whose certificate a test presents.
type Peer struct {
	// Task supplies the files.
	Task *cluster.Task
	// Anonymous peers present no certificate.
	Anonymous bool
}

// NewPeer runs a task that only supplies the certificate of a service.
func NewPeer(t cluster.TB, c *cluster.Cluster, service string) Peer {
	t.Helper()
	job := c.Run(t, fmt.Sprintf(`job "peer-%s" {
		group "peer" {
			task "peer" {
				driver = "leaf"
				logs { disabled = true }
				config { service = %[1]q }
			}
		}
	}`, service))
	return Peer{Task: job.Task(t, "peer")}
}

// WithoutCertificate returns a peer that still verifies servers.
func (p Peer) WithoutCertificate() Peer { return Peer{Task: p.Task, Anonymous: true} }

// TLS verifies the named service as any stock client would, by its DNS name.
func (p Peer) TLS(t cluster.TB, service string) *tls.Config {
	t.Helper()
	config := &tls.Config{ServerName: service + ".service.consul", RootCAs: x509.NewCertPool()}
	if !p.Anonymous {
		pair := p.Task.Certificate(t)
		// Present it whichever roots the server names.
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &pair, nil }
	}
	config.RootCAs.AppendCertsFromPEM([]byte(p.Task.ReadFile(t, "secrets/tls/ca.pem")))
	return config
}

// Reply is what a server answered.
type Reply struct {
	// Text is the status and the body, such as "200 hello".
	Text string
	// Served is the server's certificate.
	Served *x509.Certificate
}

// Get makes one request on a new connection: HTTPS, or HTTP if config is nil.
func Get(address string, config *tls.Config, authorization string) (Reply, error) {
	scheme := "https"
	if config == nil {
		scheme = "http"
	}
	request, err := http.NewRequest(http.MethodGet, scheme+"://"+address, nil)
	if err != nil {
		return Reply{}, err
	}
	request.Header.Set("Authorization", authorization)
	client := &http.Client{Timeout: Timeout(), Transport: &http.Transport{TLSClientConfig: config, DisableKeepAlives: true}}
	response, err := client.Do(request)
	if err != nil {
		return Reply{}, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	reply := Reply{Text: fmt.Sprint(response.StatusCode, " ", string(body))}
	if response.TLS != nil {
		reply.Served = response.TLS.PeerCertificates[0]
	}
	return reply, err
}

// Call is one attempt to talk to a server.
type Call func() (Reply, error)

// WaitFor repeats a call until its reply holds want.
func WaitFor(t cluster.TB, want string, call Call) (reply Reply) {
	t.Helper()
	cluster.Eventually(t, fmt.Sprintf("the reply %q", want), func() (err error) {
		if reply, err = call(); err == nil && !strings.Contains(reply.Text, want) {
			return fmt.Errorf("it is %q", reply.Text)
		}
		return err
	})
	return reply
}

// WaitForRenewal waits until the task has another certificate than old, and a
// call is answered with that one and with want.
func WaitForRenewal(t cluster.TB, task *cluster.Task, old *x509.Certificate, want string, call Call) {
	t.Helper()
	renewed := task.WaitNewCertificate(t, tls.Certificate{Leaf: old}).Leaf
	WaitFor(t, want, func() (Reply, error) {
		reply, err := call()
		if err == nil && !reply.Served.Equal(renewed) {
			err = fmt.Errorf("serial %x is served, want %x", reply.Served.SerialNumber, renewed.SerialNumber)
		}
		return reply, err
	})
}

// WantRefused fails unless a server that is up ends the connection, or gives a
// reply that holds refusal.
func WantRefused(t cluster.TB, who, refusal string, call Call) {
	t.Helper()
	reply, err := call()
	operation, _ := errors.AsType[*net.OpError](err)
	_, unverified := errors.AsType[*tls.CertificateVerificationError](err)
	slow, _ := errors.AsType[net.Error](err)
	switch {
	case unverified, operation != nil && operation.Op == "dial", slow != nil && slow.Timeout():
		t.Errorf("%s: %v, which is no refusal by the server", who, err)
	case err == nil && (refusal == "" || !strings.Contains(reply.Text, refusal)):
		t.Errorf("%s got %q, want a refusal", who, reply.Text)
	}
}

// PutVariable stores the one secret that a job's templates read.
func PutVariable(t cluster.TB, c *cluster.Cluster, job, key, value string) {
	t.Helper()
	variable := &nomad.Variable{Path: "nomad/jobs/" + job, Items: nomad.VariableItems{key: value}}
	if _, _, err := c.Nomad.Variables().Create(variable, nil); err != nil {
		t.Fatalf("put variable %s: %v", variable.Path, err)
	}
}

package main

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"path"
	"strconv"
	"strings"

	"github.com/hashicorp/consul/api"
)

// mesh asks Consul where services are and who may call, and never for a
// certificate.
type mesh struct {
	consul *api.Client
	// idPrefix is a SPIFFE ID in this datacenter, less the service's name.
	idPrefix, service string
}

func joinMesh() (*mesh, error) {
	consul, err := api.NewClient(api.DefaultConfig())
	idPrefix, service := path.Split(os.Getenv("LEAF_SPIFFE_ID"))
	return &mesh{consul: consul, idPrefix: idPrefix, service: service}, err
}

// loadFiles takes the key and chain from combined.pem, where one read cannot
// mix two bundles. It reads the roots second, so they are never the older.
func loadFiles() (tls.Certificate, *x509.CertPool, error) {
	combined, err := os.ReadFile(os.Getenv("LEAF_COMBINED_FILE"))
	if err != nil {
		return tls.Certificate{}, nil, err
	}
	bundle, err := os.ReadFile(os.Getenv("LEAF_CA_FILE"))
	if err != nil {
		return tls.Certificate{}, nil, err
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(bundle)
	pair, err := tls.X509KeyPair(combined, combined)
	return pair, roots, err
}

func (m *mesh) serverConfig(*tls.ClientHelloInfo) (*tls.Config, error) {
	pair, roots, err := loadFiles()
	return &tls.Config{
		Certificates:     []tls.Certificate{pair},
		ClientCAs:        roots,
		ClientAuth:       tls.RequireAndVerifyClientCert,
		VerifyConnection: m.authorize,
	}, err
}

// authorize applies intentions, of which a certificate alone says nothing.
func (m *mesh) authorize(state tls.ConnectionState) error {
	peer := state.PeerCertificates[0]
	if len(peer.URIs) != 1 {
		return errors.New("the caller has no SPIFFE ID")
	}
	verdict, err := m.consul.Agent().ConnectAuthorize(&api.AgentAuthorizeParams{
		Target:           m.service,
		ClientCertURI:    peer.URIs[0].String(),
		ClientCertSerial: strings.ReplaceAll(fmt.Sprintf("% x", peer.SerialNumber.Bytes()), " ", ":"),
	})
	if err == nil && !verdict.Authorized {
		return fmt.Errorf("%s may not call: %s", peer.URIs[0], verdict.Reason)
	}
	return err
}

// dial connects to a healthy instance of the service that the host part names.
func (m *mesh) dial(ctx context.Context, network, address string) (net.Conn, error) {
	service, _, _ := strings.Cut(address, ":")
	instances, _, err := m.consul.Health().Connect(service, "", true, (&api.QueryOptions{}).WithContext(ctx))
	if err != nil || len(instances) == 0 {
		return nil, cmp.Or(err, fmt.Errorf("service %s has no healthy instance", service))
	}
	pair, roots, err := loadFiles()
	if err != nil {
		return nil, err
	}
	dialer := &tls.Dialer{Config: &tls.Config{
		Certificates: []tls.Certificate{pair},
		// A proxy's certificate has no host name for Go's own check to match.
		InsecureSkipVerify: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			return verifyServer(state.PeerCertificates, roots, m.idPrefix+service)
		},
	}}
	instance := instances[rand.IntN(len(instances))]
	host := cmp.Or(instance.Service.Address, instance.Node.Address)
	return dialer.DialContext(ctx, network, net.JoinHostPort(host, strconv.Itoa(instance.Service.Port)))
}

func verifyServer(chain []*x509.Certificate, roots *x509.CertPool, id string) error {
	if uris := chain[0].URIs; len(uris) != 1 || uris[0].String() != id {
		return fmt.Errorf("the server is %v, not %s", uris, id)
	}
	intermediates := x509.NewCertPool()
	for _, certificate := range chain[1:] {
		intermediates.AddCert(certificate)
	}
	_, err := chain[0].Verify(x509.VerifyOptions{Roots: roots, Intermediates: intermediates})
	return err
}

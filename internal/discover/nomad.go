package discover

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"

	"github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/discover/serverrpc"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/endpoint"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/neterr"
)

// Nomad finds the servers of a Nomad region in Consul's catalog. It needs no
// Nomad token.
type Nomad struct {
	Consul *api.Client
	// Service is the name under which the servers register.
	Service string
	Region  string
	// TLS holds the files for Nomad's agents, which serve HTTP and RPC alike.
	TLS endpoint.TLS
}

// Find lists the candidates and probes them.
func (n Nomad) Find(ctx context.Context) ([]Server, error) {
	addresses, err := n.List(ctx)
	return Probe(ctx, addresses, n.Probe), err
}

// List returns the candidates' addresses, of which there is at least one.
func (n Nomad) List(ctx context.Context) ([]string, error) {
	// A stale read works while Consul has no leader; the probes make up for it.
	entries, meta, err := n.Consul.Catalog().Service(n.Service, "rpc", (&api.QueryOptions{AllowStale: true}).WithContext(ctx))
	if err != nil {
		return nil, fmt.Errorf("look up service %q in Consul: %w", n.Service, neterr.Plain(err))
	}
	var addresses []string
	for _, entry := range entries {
		host := cmp.Or(entry.ServiceAddress, entry.Address)
		if host != "" && entry.ServicePort > 0 && slices.Contains(entry.ServiceTags, "rpc") && !registeredByJob(entry.ServiceID) {
			addresses = append(addresses, net.JoinHostPort(strings.Trim(host, "[]"), strconv.Itoa(entry.ServicePort)))
		}
	}
	if len(addresses) > 0 {
		return addresses, nil
	}
	rights := fmt.Sprintf(`service %q { policy = "read" } and node_prefix "" { policy = "read" }`, n.Service)
	if meta.ResultsFilteredByACLs {
		return nil, errfix.With(errors.New("ACLs hide Nomad's servers from this Consul token"), "grant it "+rights)
	}
	return nil, errfix.With(fmt.Errorf("no Nomad server is listed in Consul as service %q with the tag rpc", n.Service),
		"check server_service_name on the servers, and under ACLs that the Consul token has "+rights)
}

// registeredByJob knows the prefixes that Nomad gives to the IDs of jobs'
// services, which a job cannot choose.
func registeredByJob(serviceID string) bool {
	return strings.HasPrefix(serviceID, "_nomad-task-") || strings.HasPrefix(serviceID, "_nomad-executor-")
}

// Probe checks that a server of the region answers at address.
func (n Nomad) Probe(ctx context.Context, address string) error {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	err := n.probe(ctx, address)
	switch {
	case err == nil:
		return nil
	case errors.Is(err, errElsewhere):
		return fmt.Errorf("%w of region %q", err, n.Region)
	case neterr.Unverified(err):
		return neterr.WithFix(err, "check Nomad's CA file (ca_file, or NOMAD_CACERT)")
	case hungUp(err):
		return neterr.WithFix(err, "if Nomad uses TLS, give its CA file and this client's certificate and key "+
			"(ca_file, cert_file and key_file, or NOMAD_CACERT, NOMAD_CLIENT_CERT and NOMAD_CLIENT_KEY)")
	}
	return neterr.Plain(err)
}

func (n Nomad) probe(ctx context.Context, address string) error {
	if n.TLS == (endpoint.TLS{}) {
		return n.ask(ctx, address, nil)
	}
	tlsConfig, err := n.TLS.ClientConfig()
	if err != nil {
		return err
	}
	// Servers carry a name of their region only under verify_server_hostname,
	// so the chain is verified here and the region settled by asking.
	var server *x509.Certificate
	tlsConfig.InsecureSkipVerify = true // VerifyConnection takes over
	tlsConfig.VerifyConnection = func(state tls.ConnectionState) error {
		server = state.PeerCertificates[0]
		return verifyChain(state.PeerCertificates, tlsConfig.RootCAs)
	}
	switch err = n.ask(ctx, address, tlsConfig); {
	case !hungUp(err):
		return err
	case server == nil:
		return n.ask(ctx, address, nil) // TLS is on for the HTTP API alone
	case server.VerifyHostname("server."+n.Region+".nomad") == nil:
		// It requires an agent's client certificate, but its own certificate proves its region.
		return nil
	}
	return err
}

func (n Nomad) ask(ctx context.Context, address string, tlsConfig *tls.Config) error {
	conn, err := serverrpc.Dial(ctx, serverrpc.Nomad, address, tlsConfig)
	if err != nil {
		return err
	}
	defer conn.Close()
	return checkMembership(ctx, conn, peersRequest{Region: n.Region})
}

func verifyChain(chain []*x509.Certificate, roots *x509.CertPool) error {
	options := x509.VerifyOptions{Roots: roots, Intermediates: x509.NewCertPool()}
	for _, cert := range chain[1:] {
		options.Intermediates.AddCert(cert)
	}
	if _, err := chain[0].Verify(options); err != nil {
		return &tls.CertificateVerificationError{UnverifiedCertificates: chain, Err: err}
	}
	return nil
}

// Package identity defines a checked bundle of key, chain and roots, and decides
// when one bundle may replace another. It does no I/O and reads no clock.
package identity

import (
	"crypto/sha256"
	"crypto/x509"
	"encoding/hex"
	"fmt"
	"net/netip"
	"net/url"
	"strings"
)

// Spec is what a certificate was asked to name. Only the servers issuer can
// honour names and addresses.
type Spec struct {
	Service  string
	DNSNames []string
	// OptionalNames are those of DNSNames that the job did not ask for. A
	// certificate may lack them.
	OptionalNames []string
	IPAddresses   []netip.Addr
	// KeyType is empty where any type will do.
	KeyType KeyType
}

// ID is the SPIFFE identity of a Consul service.
type ID struct {
	TrustDomain string
	// Partition is empty for the default partition.
	Partition  string
	Namespace  string
	Datacenter string
	Service    string
}

// ServiceID returns the identity of a service in the default namespace.
func ServiceID(trustDomain, datacenter, service string) ID {
	return ID{TrustDomain: trustDomain, Namespace: "default", Datacenter: datacenter, Service: service}
}

// ParseID reads a URI of the form
// spiffe://DOMAIN[/ap/PARTITION]/ns/NAMESPACE/dc/DATACENTER/svc/SERVICE.
func ParseID(uri *url.URL) (ID, error) {
	id := ID{TrustDomain: uri.Host}
	parts := strings.Split(strings.TrimPrefix(uri.Path, "/"), "/")
	if len(parts) > 2 && parts[0] == "ap" {
		id.Partition, parts = parts[1], parts[2:]
	}
	if uri.Scheme != "spiffe" || uri.Host == "" || len(parts) != 6 ||
		parts[0] != "ns" || parts[2] != "dc" || parts[4] != "svc" {
		return ID{}, fmt.Errorf("%q is not the SPIFFE ID of a Consul service", uri)
	}
	id.Namespace, id.Datacenter, id.Service = parts[1], parts[3], parts[5]
	return id, nil
}

// URI returns the identity as it stands in a certificate.
func (id ID) URI() *url.URL {
	path := "/ns/" + id.Namespace + "/dc/" + id.Datacenter + "/svc/" + id.Service
	if id.Partition != "" {
		path = "/ap/" + id.Partition + path
	}
	return &url.URL{Scheme: "spiffe", Host: id.TrustDomain, Path: path}
}

func (id ID) String() string { return id.URI().String() }

// Fingerprint identifies certificates by content. Serials cannot: Consul
// reuses them after a snapshot restore.
type Fingerprint string

func fingerprint(certs ...*x509.Certificate) Fingerprint {
	hash := sha256.New()
	for _, cert := range certs {
		hash.Write(cert.Raw)
	}
	return Fingerprint(hex.EncodeToString(hash.Sum(nil)))
}

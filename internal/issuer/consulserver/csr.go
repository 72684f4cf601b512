package consulserver

import (
	"crypto"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"encoding/pem"
	"errors"
	"fmt"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
)

// The tags of a GeneralName (RFC 5280, 4.2.1.6).
const (
	tagDNSName   = 2
	tagURI       = 6
	tagIPAddress = 7
)

var errNameConstraint = errors.New("the CA's name constraints exclude a name")

// signingRequest is one request for a signature, and what its answer must match.
type signingRequest struct {
	issuer.Request
	id      identity.ID
	roots   *identity.Roots
	key     crypto.Signer
	encoded string
}

// prepare makes a new key and the request to sign it, once. It waits for the
// signing's turn, so that a long queue costs no work.
func (csr *signingRequest) prepare() (err error) {
	if csr.encoded != "" {
		return nil
	}
	if csr.key, err = csr.Spec.KeyType.Generate(); err != nil {
		return err
	}
	sans, err := csr.sanExtension()
	if err != nil {
		return fmt.Errorf("encode the names of the signing request: %w", err)
	}
	der, err := x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{ExtraExtensions: []pkix.Extension{sans}}, csr.key)
	if err != nil {
		return fmt.Errorf("make the signing request: %w", err)
	}
	csr.encoded = string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: der}))
	return nil
}

// sanExtension encodes the names as a critical extension. AWS Private CA
// requires that of a request with no subject, and crypto/x509 does not do it.
func (csr *signingRequest) sanExtension() (pkix.Extension, error) {
	var names []asn1.RawValue
	add := func(tag int, value []byte) {
		names = append(names, asn1.RawValue{Class: asn1.ClassContextSpecific, Tag: tag, Bytes: value})
	}
	for _, name := range csr.Spec.DNSNames {
		add(tagDNSName, []byte(name))
	}
	for _, address := range csr.Spec.IPAddresses {
		add(tagIPAddress, address.Unmap().AsSlice())
	}
	add(tagURI, []byte(csr.id.String()))
	value, err := asn1.Marshal(names)
	return pkix.Extension{Id: asn1.ObjectIdentifier{2, 5, 29, 17}, Critical: true, Value: value}, err
}

// check holds the answer against the request. Dates and chain are left to the
// caller, whose roots may be newer by now.
func (csr *signingRequest) check(chainPEM string) (identity.Leaf, error) {
	chain, err := identity.ParseCertificates([]byte(chainPEM))
	if err != nil {
		return identity.Leaf{}, err
	}
	leaf := identity.Leaf{Key: csr.key, Chain: chain}
	bundle, err := identity.Assemble(leaf, csr.roots)
	switch {
	case err != nil:
		return identity.Leaf{}, err
	case bundle.ID() != csr.id:
		return identity.Leaf{}, fmt.Errorf("the certificate names %q, not %q", bundle.ID(), csr.id)
	case chain[0].IsCA:
		return identity.Leaf{}, errors.New("the certificate is that of a CA")
	}
	// Consul's built-in CA signs names that its own certificate excludes.
	invalid, ok := errors.AsType[x509.CertificateInvalidError](bundle.ValidAt(time.Now()))
	if ok && invalid.Reason == x509.CANotAuthorizedForThisName {
		return identity.Leaf{}, fmt.Errorf("%w: %s", errNameConstraint, invalid.Detail)
	}
	return leaf, bundle.Covers(csr.Spec)
}

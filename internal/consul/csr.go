package consul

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
)

// The tags of a GeneralName (RFC 5280, 4.2.1.6).
const (
	tagDNSName   = 2
	tagURI       = 6
	tagIPAddress = 7
)

var errNameConstraint = errors.New("the CA's name constraints exclude a name")

// signing is one request for a signature, and what its answer must match.
type signing struct {
	Request
	id    identity.ID
	roots *identity.Roots
	key   crypto.Signer
	csr   string
}

// prepare makes a new key and the request to sign it, once. It waits for the
// signing's turn, so that a long queue costs no work.
func (s *signing) prepare() (err error) {
	if s.csr != "" {
		return nil
	}
	if s.key, err = s.Spec.KeyType.Generate(); err != nil {
		return err
	}
	sans, err := s.sanExtension()
	if err != nil {
		return fmt.Errorf("encode the names of the signing request: %w", err)
	}
	der, err := x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{ExtraExtensions: []pkix.Extension{sans}}, s.key)
	if err != nil {
		return fmt.Errorf("make the signing request: %w", err)
	}
	s.csr = string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: der}))
	return nil
}

// sanExtension encodes the names as a critical extension. AWS Private CA
// requires that of a request with no subject, and crypto/x509 does not do it.
func (s *signing) sanExtension() (pkix.Extension, error) {
	var names []asn1.RawValue
	add := func(tag int, value []byte) {
		names = append(names, asn1.RawValue{Class: asn1.ClassContextSpecific, Tag: tag, Bytes: value})
	}
	for _, name := range s.Spec.DNSNames {
		add(tagDNSName, []byte(name))
	}
	for _, address := range s.Spec.IPAddresses {
		add(tagIPAddress, address.Unmap().AsSlice())
	}
	add(tagURI, []byte(s.id.String()))
	value, err := asn1.Marshal(names)
	return pkix.Extension{Id: asn1.ObjectIdentifier{2, 5, 29, 17}, Critical: true, Value: value}, err
}

// check holds the answer against the request. Dates and chain are left to the
// caller, whose roots may be newer by now.
func (s *signing) check(chainPEM string) (identity.Leaf, error) {
	chain, err := identity.ParseCertificates([]byte(chainPEM))
	if err != nil {
		return identity.Leaf{}, err
	}
	leaf := identity.Leaf{Key: s.key, Chain: chain}
	bundle, err := identity.Assemble(leaf, s.roots)
	switch {
	case err != nil:
		return identity.Leaf{}, err
	case bundle.ID() != s.id:
		return identity.Leaf{}, fmt.Errorf("the certificate names %q, not %q", bundle.ID(), s.id)
	case chain[0].IsCA:
		return identity.Leaf{}, errors.New("the certificate is that of a CA")
	}
	// Consul's built-in CA signs names that its own certificate excludes.
	invalid, ok := errors.AsType[x509.CertificateInvalidError](bundle.ValidAt(time.Now()))
	if ok && invalid.Reason == x509.CANotAuthorizedForThisName {
		return identity.Leaf{}, fmt.Errorf("%w: %s", errNameConstraint, invalid.Detail)
	}
	return leaf, bundle.Covers(s.Spec)
}

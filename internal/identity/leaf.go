package identity

import (
	"crypto"
	"crypto/x509"
	"fmt"
)

// Leaf is a key and its certificate chain as an issuer gave them, not yet
// checked.
type Leaf struct {
	Key crypto.Signer
	// Chain is the leaf certificate, then its intermediates and cross-signed
	// certificates.
	Chain []*x509.Certificate
	// Requested is set by Check and stored with the leaf. It is nil in records
	// of the first release, whose certificates name exactly what was requested.
	Requested *SANs
}

// ParseLeaf reads a chain and its key from PEM.
func ParseLeaf(chainPEM, keyPEM []byte) (Leaf, error) {
	chain, err := ParseCertificates(chainPEM)
	if err != nil {
		return Leaf{}, fmt.Errorf("read the certificate: %w", err)
	}
	key, err := ParseKey(keyPEM)
	if err != nil {
		return Leaf{}, err
	}
	return Leaf{Key: key, Chain: chain}, nil
}

// Certificate returns the first certificate of the chain.
func (l Leaf) Certificate() *x509.Certificate { return l.Chain[0] }

// Fingerprint identifies the leaf certificate.
func (l Leaf) Fingerprint() Fingerprint { return fingerprint(l.Certificate()) }

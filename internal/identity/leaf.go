package identity

import (
	"cmp"
	"crypto"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/pemtext"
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

// ParseCertificates reads one or more PEM certificates.
func ParseCertificates(text []byte) ([]*x509.Certificate, error) {
	_, blocks, err := pemtext.Normalize(text)
	if len(blocks) == 0 {
		return nil, cmp.Or(err, errors.New("no PEM certificate"))
	}
	certs := make([]*x509.Certificate, len(blocks))
	for i, block := range blocks {
		if certs[i], err = x509.ParseCertificate(block.Bytes); err != nil {
			return nil, fmt.Errorf("certificate %d: %w", i+1, err)
		}
	}
	return certs, nil
}

// EncodeCertificates writes certificates as PEM, in order.
func EncodeCertificates(certs ...*x509.Certificate) []byte {
	var text []byte
	for _, cert := range certs {
		text = append(text, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert.Raw})...)
	}
	return text
}

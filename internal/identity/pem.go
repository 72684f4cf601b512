package identity

import (
	"bytes"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
)

// ParseCertificates reads one or more PEM certificates. It refuses a block
// that is cut short, where encoding/pem would skip it.
func ParseCertificates(text []byte) ([]*x509.Certificate, error) {
	// Consul before 1.9.8 joins blocks that lack a final newline.
	text = bytes.ReplaceAll(text, []byte("----------BEGIN"), []byte("-----\n-----BEGIN"))
	begun := bytes.Count(text, []byte("-----BEGIN"))

	var certs []*x509.Certificate
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		cert, err := x509.ParseCertificate(block.Bytes)
		if err != nil {
			return nil, fmt.Errorf("certificate %d: %w", len(certs)+1, err)
		}
		certs = append(certs, cert)
	}
	switch {
	case len(certs) != begun:
		return nil, errors.New("a PEM block is damaged or cut short")
	case len(certs) == 0:
		return nil, errors.New("no PEM certificate")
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

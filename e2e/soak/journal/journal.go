// Package journal is what the soak's peers tell its checker: lines of JSON, in
// one file for each task. It shares no code with the driver.
package journal

import (
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/hex"
	"slices"
	"time"
)

// Kind is what happened.
type Kind string

// The kinds of entry.
const (
	// Started is a process's first act: it loaded its files.
	Started Kind = "started"
	// Loaded is any later reading of the files.
	Loaded Kind = "loaded"
	// Alive comes once a second, with the handshakes since the last.
	Alive Kind = "alive"
	// Rejected means that this peer did not accept another's certificate.
	Rejected Kind = "rejected"
)

// Entry is one line.
type Entry struct {
	At   time.Time `json:"at"`
	Kind Kind      `json:"kind"`
	// Set is the Digest of what was loaded.
	Set        string `json:"set,omitempty"`
	Problem    string `json:"problem,omitempty"`
	Handshakes int64  `json:"handshakes,omitempty"`
	// ExpiredOn is the IP address of a peer that presented an expired certificate.
	ExpiredOn string `json:"expired_on,omitempty"`
}

// Digest identifies a set by the content of combined.pem and ca.pem.
func Digest(combined, roots []byte) string {
	hash := sha256.New()
	hash.Write(combined)
	hash.Write(roots)
	return hex.EncodeToString(hash.Sum(nil)[:8])
}

// Verify checks a chain, whose leaf comes first.
func Verify(chain [][]byte, options x509.VerifyOptions) error {
	certs, err := x509.ParseCertificates(slices.Concat(chain...))
	if err != nil {
		return err
	}
	options.Intermediates = x509.NewCertPool()
	for _, cert := range certs[1:] {
		options.Intermediates.AddCert(cert)
	}
	if _, err := certs[0].Verify(options); err != nil {
		return &tls.CertificateVerificationError{UnverifiedCertificates: certs, Err: err}
	}
	return nil
}

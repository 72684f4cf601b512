package identity

import (
	"bytes"
	"cmp"
	"crypto/x509"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
)

// ErrNoRoots means that Consul listed no root, as it does until its CA exists.
var ErrNoRoots = errors.New("the list of CA roots is empty")

// Root is one entry of Consul's list of roots.
type Root struct {
	PEM    string `json:"pem"`
	Active bool   `json:"active,omitempty"`
	// SigningKeyID identifies, in hex, the key that signs leaves under this
	// root. It changes with the intermediate under Vault and in secondary
	// datacenters.
	SigningKeyID string `json:"signing_key_id,omitempty"`
	// Intermediates is Consul's IntermediateCerts, in PEM. It holds the root's
	// cross-signed form, where there is one.
	Intermediates []string `json:"intermediates,omitempty"`
}

// Roots is a non-empty list of CA roots with one active. It is immutable.
type Roots struct {
	trustDomain string
	// entries holds each root, followed by the issuers that Consul lists with
	// it. A root has issuers if an external CA signed it.
	entries [][]*x509.Certificate
	// certs is every certificate of the entries, once.
	certs        []*x509.Certificate
	encoded      []byte
	active       *x509.Certificate
	signingKeyID []byte
	// intermediates are those of the active root.
	intermediates []*x509.Certificate
}

// NewRoots checks and parses Consul's list of roots.
func NewRoots(trustDomain string, listed []Root) (*Roots, error) {
	if len(listed) == 0 {
		return nil, ErrNoRoots
	}
	if trustDomain == "" {
		return nil, errors.New("the list of CA roots names no trust domain")
	}
	roots := &Roots{trustDomain: strings.ToLower(trustDomain)}
	for i, root := range listed {
		certs, err := ParseCertificates([]byte(root.PEM))
		if err != nil {
			return nil, fmt.Errorf("read CA root %d: %w", i+1, err)
		}
		roots.entries = append(roots.entries, certs)
		if !root.Active {
			continue
		}
		roots.active, roots.signingKeyID, roots.intermediates = certs[0], parseKeyID(root.SigningKeyID), nil
		for _, text := range root.Intermediates {
			intermediates, err := ParseCertificates([]byte(text))
			if err != nil {
				return nil, fmt.Errorf("read an intermediate of the active CA root: %w", err)
			}
			roots.intermediates = append(roots.intermediates, intermediates...)
		}
	}
	if roots.active == nil {
		return nil, errors.New("no CA root is marked active")
	}
	// Sorted by content, since Consul's order varies.
	roots.certs = slices.Concat(roots.entries...)
	slices.SortFunc(roots.certs, oldestFirst)
	roots.certs = slices.CompactFunc(roots.certs, (*x509.Certificate).Equal)
	compare := func(a, b []*x509.Certificate) int { return slices.CompareFunc(a, b, oldestFirst) }
	slices.SortFunc(roots.entries, compare)
	roots.entries = slices.CompactFunc(roots.entries, func(a, b []*x509.Certificate) bool { return compare(a, b) == 0 })
	var err error
	if roots.encoded, err = encodeRoots(roots.certs); err != nil {
		return nil, err
	}
	return roots, nil
}

func oldestFirst(a, b *x509.Certificate) int {
	return cmp.Or(a.NotBefore.Compare(b.NotBefore), bytes.Compare(a.Raw, b.Raw))
}

// parseKeyID returns nil for an ID that is absent or not hex.
func parseKeyID(text string) []byte {
	id, err := hex.DecodeString(strings.ReplaceAll(text, ":", ""))
	if err != nil || len(id) == 0 {
		return nil
	}
	return id
}

// TrustDomain returns the cluster's SPIFFE trust domain, in lower case.
func (r *Roots) TrustDomain() string { return r.trustDomain }

// Count returns how many roots Consul lists. A root and its issuers count as one.
func (r *Roots) Count() int { return len(r.entries) }

// Certificates returns all that tasks trust, oldest first: every root, and the
// issuers that Consul lists with it. Callers must not change it.
func (r *Roots) Certificates() []*x509.Certificate { return r.certs }

// Active returns the root under which Consul signs now.
func (r *Roots) Active() *x509.Certificate { return r.active }

// PEM returns the bundle that tasks trust. A certificate whose issuer is not
// among the roots is in its self-issued form.
func (r *Roots) PEM() []byte { return bytes.Clone(r.encoded) }

// List returns entries from which NewRoots builds an equal value.
func (r *Roots) List() []Root {
	listed := make([]Root, len(r.entries))
	for i, entry := range r.entries {
		listed[i].PEM = string(EncodeCertificates(entry...))
		if entry[0].Equal(r.active) {
			listed[i].Active, listed[i].SigningKeyID = true, hex.EncodeToString(r.signingKeyID)
			for _, intermediate := range r.intermediates {
				listed[i].Intermediates = append(listed[i].Intermediates, string(EncodeCertificates(intermediate)))
			}
		}
	}
	return listed
}

// Equal reports whether both hold the same roots and sign with the same key.
// Either may be nil.
func (r *Roots) Equal(other *Roots) bool {
	if r == other || r == nil || other == nil {
		return r == other
	}
	return r.trustDomain == other.trustDomain &&
		r.active.Equal(other.active) &&
		bytes.Equal(r.signingKeyID, other.signingKeyID) &&
		slices.EqualFunc(r.certs, other.certs, (*x509.Certificate).Equal)
}

// Contains reports whether cert is one of the roots.
func (r *Roots) Contains(cert *x509.Certificate) bool {
	return slices.ContainsFunc(r.certs, cert.Equal)
}

// BridgedFrom reports whether a peer that holds only the older roots accepts
// leaves signed under the active one: it has that root, or a root that
// cross-signed it.
func (r *Roots) BridgedFrom(older *Roots, now time.Time) bool {
	if older.Contains(r.active) {
		return true
	}
	for _, cross := range r.intermediates {
		if !bytes.Equal(cross.RawSubjectPublicKeyInfo, r.active.RawSubjectPublicKeyInfo) || now.After(cross.NotAfter) {
			continue
		}
		if slices.ContainsFunc(older.certs, func(root *x509.Certificate) bool { return cross.CheckSignatureFrom(root) == nil }) {
			return true
		}
	}
	return false
}

// Verify returns an error unless a chain, leaf first, leads to the roots.
func (r *Roots) Verify(chain []*x509.Certificate, now time.Time) error {
	options := x509.VerifyOptions{
		Roots:         x509.NewCertPool(),
		Intermediates: x509.NewCertPool(),
		CurrentTime:   now,
		KeyUsages:     []x509.ExtKeyUsage{x509.ExtKeyUsageAny},
	}
	for _, root := range r.certs {
		options.Roots.AddCert(root)
	}
	for _, cert := range chain[1:] {
		options.Intermediates.AddCert(cert)
	}
	for _, cert := range slices.Concat(r.certs, chain[1:]) {
		if start := cert.NotBefore; start.After(options.CurrentTime) && start.Sub(now) <= ClockSkew && start.Before(chain[0].NotAfter) {
			options.CurrentTime = start
		}
	}
	if _, err := chain[0].Verify(options); err != nil {
		return &ChainError{err}
	}
	return nil
}

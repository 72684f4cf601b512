package identity

import (
	"bytes"
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"hash/fnv"
	"math"
	"net/netip"
	"slices"
	"strings"
	"time"
)

// ClockSkew is how far Consul's clock may run ahead of this node's before a
// new root counts as not yet valid. Consul backdates leaves by as much, but
// not roots.
const ClockSkew = time.Minute

// Bundle is a key, its chain and the roots that go with it, known to fit
// together. Only Check and Assemble make one. It is immutable.
type Bundle struct {
	leaf   Leaf
	roots  *Roots
	id     ID
	keyPEM []byte
}

// Check returns a bundle if the key matches the certificate, the certificate
// names what was wanted, its dates hold at now, and it chains to the roots.
// The bundle's chain is put in order.
func Check(leaf Leaf, roots *Roots, want Spec, now time.Time) (*Bundle, error) {
	bundle, err := Assemble(leaf, roots)
	if err != nil {
		return nil, err
	}
	if err := bundle.Covers(want); err != nil {
		return nil, err
	}
	bundle.leaf.Requested = new(sortedSANs(want.DNSNames, want.IPAddresses))
	bundle.leaf.Chain = orderChain(leaf.Chain, roots, now)
	if err := bundle.ValidAt(now); err != nil {
		return nil, err
	}
	return bundle, nil
}

// Assemble rebuilds a bundle that was checked before it was stored. It accepts an
// expired one, because a running task keeps its last bundle through any outage.
// It leaves the chain as it is, since any change to the files costs a reload.
func Assemble(leaf Leaf, roots *Roots) (*Bundle, error) {
	if roots == nil {
		return nil, ErrNoRoots
	}
	if len(leaf.Chain) == 0 || leaf.Key == nil {
		return nil, errors.New("the certificate or its key is missing")
	}
	cert := leaf.Certificate()
	public, ok := leaf.Key.Public().(interface{ Equal(crypto.PublicKey) bool })
	if !ok || !public.Equal(cert.PublicKey) {
		return nil, errors.New("the private key does not match the certificate")
	}
	if len(cert.URIs) != 1 {
		return nil, fmt.Errorf("the certificate has %d URIs, want one SPIFFE ID", len(cert.URIs))
	}
	id, err := ParseID(cert.URIs[0])
	if err != nil {
		return nil, err
	}
	if !strings.EqualFold(id.TrustDomain, roots.trustDomain) {
		return nil, &ChainError{fmt.Errorf("its trust domain is %q, theirs %q", id.TrustDomain, roots.trustDomain)}
	}
	keyPEM, err := encodeKey(leaf.Key)
	if err != nil {
		return nil, err
	}
	return &Bundle{leaf: leaf, roots: roots, id: id, keyPEM: keyPEM}, nil
}

// ChainError means that a certificate does not lead to the roots beside it.
// Either of the two may be the stale one.
type ChainError struct{ cause error }

func (e *ChainError) Error() string {
	return "the certificate's chain does not verify against Consul's CA roots: " + e.cause.Error()
}

func (e *ChainError) Unwrap() error { return e.cause }

// ValidAt returns an error unless the dates hold and the chain verifies at now.
func (b *Bundle) ValidAt(now time.Time) error {
	cert := b.Certificate()
	if !now.Before(cert.NotAfter) {
		return fmt.Errorf("the certificate expired at %s", cert.NotAfter.UTC().Format(time.RFC3339))
	}
	if now.Before(cert.NotBefore) {
		return fmt.Errorf("the certificate is not valid until %s; check the clocks of this node and Consul's servers",
			cert.NotBefore.UTC().Format(time.RFC3339))
	}
	return b.roots.Verify(b.leaf.Chain, now)
}

// TrustedBy reports whether a peer that holds these roots accepts the chain.
func (b *Bundle) TrustedBy(roots *Roots, now time.Time) bool {
	return roots.Verify(b.leaf.Chain, now) == nil
}

// Lifetime returns the length of the leaf's validity.
func (b *Bundle) Lifetime() time.Duration { return b.NotAfter().Sub(b.Certificate().NotBefore) }

// LifePoint returns the time at which a fraction of that has passed.
func (b *Bundle) LifePoint(fraction float64) time.Time {
	return b.Certificate().NotBefore.Add(time.Duration(fraction * float64(b.Lifetime())))
}

// Jitter returns a number from 0 to 1 that depends only on the leaf. So it
// survives restarts, and tasks that share a leaf renew together.
func (b *Bundle) Jitter() float64 {
	hash := fnv.New32a()
	_, _ = hash.Write([]byte(b.leaf.Fingerprint()))
	return float64(hash.Sum32()) / math.MaxUint32
}

// Leaf returns the key and chain.
func (b *Bundle) Leaf() Leaf { return b.leaf }

// Roots returns the roots that the chain verifies against.
func (b *Bundle) Roots() *Roots { return b.roots }

// ID returns the identity that the certificate proves.
func (b *Bundle) ID() ID { return b.id }

// Certificate returns the leaf certificate.
func (b *Bundle) Certificate() *x509.Certificate { return b.leaf.Certificate() }

// NotAfter returns when the leaf certificate expires.
func (b *Bundle) NotAfter() time.Time { return b.Certificate().NotAfter }

// IPAddresses returns the addresses that the certificate names.
func (b *Bundle) IPAddresses() []netip.Addr {
	var addresses []netip.Addr
	for _, ip := range b.Certificate().IPAddresses {
		if address, ok := netip.AddrFromSlice(ip); ok {
			addresses = append(addresses, address.Unmap())
		}
	}
	return addresses
}

// Serial returns the leaf's serial number as Consul prints it, such as 03:2a.
func (b *Bundle) Serial() string { return Serial(b.Certificate()) }

// Serial does so for any certificate, and cuts short one that is longer than X.509 allows.
func Serial(cert *x509.Certificate) string {
	return strings.ReplaceAll(fmt.Sprintf("% .20x", cert.SerialNumber.Bytes()), " ", ":")
}

// TLS returns the key and chain for a handshake.
func (b *Bundle) TLS() *tls.Certificate {
	pair := &tls.Certificate{PrivateKey: b.leaf.Key, Leaf: b.Certificate()}
	for _, cert := range b.leaf.Chain {
		pair.Certificate = append(pair.Certificate, cert.Raw)
	}
	return pair
}

// ChainPEM returns the leaf, then its intermediates and cross-signed certificates.
func (b *Bundle) ChainPEM() []byte { return EncodeCertificates(b.leaf.Chain...) }

// KeyPEM returns the key as PKCS#8.
func (b *Bundle) KeyPEM() []byte { return bytes.Clone(b.keyPEM) }

// Fingerprint is equal for two bundles exactly when their files are.
func (b *Bundle) Fingerprint() Fingerprint {
	return fingerprint(slices.Concat(b.leaf.Chain, b.roots.certs)...)
}

// String keeps the key out of anything that formats a bundle.
func (b *Bundle) String() string { return fmt.Sprintf("%s (serial %s)", b.id, b.Serial()) }

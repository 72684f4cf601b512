package identity

import (
	"bytes"
	"crypto/x509"
	"slices"
	"strings"
	"time"
)

// orderChain returns the leaf, then each of its issuers once and in order, with
// cross-signed roots last. Consul repeats intermediates and appends those of
// other datacenters, and Java refuses to store such a chain.
func orderChain(chain []*x509.Certificate, roots *Roots, now time.Time) []*x509.Certificate {
	var intermediates, crossSigned []*x509.Certificate
	for _, cert := range withIssuers(chain[0], chain[1:])[1:] {
		switch {
		case signedBy(cert, cert):
			// OpenSSL would stop at a self-signed root, and never try the cross-signed form.
		case !roots.isCrossSigned(cert):
			intermediates = append(intermediates, cert)
		case now.Before(cert.NotAfter):
			// Consul goes on appending one after it has expired.
			crossSigned = append(crossSigned, cert)
		}
	}
	return slices.Concat(chain[:1], intermediates, crossSigned)
}

// withIssuers returns cert and, nearest first, each certificate of pool that
// signed it or one of its issuers.
func withIssuers(cert *x509.Certificate, pool []*x509.Certificate) []*x509.Certificate {
	found := []*x509.Certificate{cert}
	for i := 0; i < len(found); i++ {
		for _, candidate := range pool {
			if !slices.ContainsFunc(found, candidate.Equal) && signedBy(found[i], candidate) {
				found = append(found, candidate)
			}
		}
	}
	return found
}

func signedBy(cert, issuer *x509.Certificate) bool {
	return bytes.Equal(cert.RawIssuer, issuer.RawSubject) && cert.CheckSignatureFrom(issuer) == nil
}

// isCrossSigned reports whether cert is another certificate for a root's key.
func (r *Roots) isCrossSigned(cert *x509.Certificate) bool {
	return !r.Contains(cert) && slices.ContainsFunc(r.certs, func(root *x509.Certificate) bool {
		return bytes.Equal(root.RawSubjectPublicKeyInfo, cert.RawSubjectPublicKeyInfo)
	})
}

// FromActiveKey reports whether the key that signed the leaf is the one that
// Consul signs with now, by Consul's own test where the roots allow it.
func (b *Bundle) FromActiveKey() bool {
	cert := b.Certificate()
	if b.roots.signingKeyID != nil && len(cert.AuthorityKeyId) > 0 {
		return bytes.Equal(cert.AuthorityKeyId, b.roots.signingKeyID) || b.fromUnlistedVaultKey()
	}
	return slices.ContainsFunc(b.leaf.Chain, func(cert *x509.Certificate) bool {
		return cert.CheckSignatureFrom(b.roots.active) == nil
	})
}

// fromUnlistedVaultKey reports whether the leaf's issuer is a Vault intermediate
// of the active root that Consul's SigningKeyID does not name yet. Before 1.11,
// Consul leaves that ID at the root's key, or at an earlier intermediate's.
//
// Only the name that Consul gives such an intermediate tells it from a
// cross-signed root that a snapshot restore has withdrawn.
func (b *Bundle) fromUnlistedVaultKey() bool {
	cert, roots := b.Certificate(), b.roots
	if !strings.Contains(strings.ToLower(cert.Issuer.CommonName), "vault") {
		return false
	}
	i := slices.IndexFunc(b.leaf.Chain, func(issuer *x509.Certificate) bool { return signedBy(cert, issuer) })
	if i < 0 || !signedBy(b.leaf.Chain[i], roots.active) {
		return false
	}
	return bytes.Equal(roots.signingKeyID, roots.active.SubjectKeyId) ||
		slices.ContainsFunc(roots.intermediates, func(listed *x509.Certificate) bool {
			return bytes.Equal(roots.signingKeyID, listed.SubjectKeyId) && listed.NotBefore.Before(b.leaf.Chain[i].NotBefore)
		})
}

package consultest

import (
	"crypto"
	"crypto/rand"
	"crypto/sha256"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"math/big"
	"net/url"
	"slices"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
)

const (
	backdate        = time.Minute
	rootTTL         = 10 * 365 * 24 * time.Hour
	intermediateTTL = 365 * 24 * time.Hour
	crossSignedTTL  = 7 * 24 * time.Hour
)

// authority is one root and what signs leaves under it.
type authority struct {
	cert *x509.Certificate
	key  crypto.Signer
	// signer is the root itself, or its current intermediate.
	signer    *x509.Certificate
	signerKey crypto.Signer
	// chain follows every leaf.
	chain []*x509.Certificate
	// issuers are listed with the root, in the same PEM text.
	issuers []*x509.Certificate
	// vault selects the behaviour that MoveToVault describes.
	vault bool
}

func (ca *CA) newRoot(s *Snapshot) authority {
	key := ca.newKey()
	template := ca.authorityTemplate(s, "Consul CA", key.Public(), time.Now(), rootTTL)
	cert := ca.create(template, template, key.Public(), key)
	return authority{cert: cert, key: key, signer: cert, signerKey: key}
}

func (ca *CA) crossSign(s *Snapshot, root, by authority) *x509.Certificate {
	template := ca.authorityTemplate(s, "", root.key.Public(), time.Now().Add(-backdate), crossSignedTTL)
	template.Subject = root.cert.Subject
	return ca.create(template, by.cert, root.key.Public(), by.key)
}

func (ca *CA) withNewIntermediate(s *Snapshot, root authority) authority {
	key := ca.newKey()
	template := ca.authorityTemplate(s, "Consul intermediate", key.Public(), time.Now().Add(-backdate), intermediateTTL)
	if root.vault {
		template.Subject.CommonName = fmt.Sprintf("pri-%d.vault.ca.%.8s.consul", s.serial, s.trustDomain)
	}
	intermediate := ca.create(template, root.cert, key.Public(), root.key)
	crossSigned := slices.DeleteFunc(slices.Clone(root.chain), root.signer.Equal)
	root.signer, root.signerKey = intermediate, key
	root.chain = append([]*x509.Certificate{intermediate}, crossSigned...)
	return root
}

func (ca *CA) authorityTemplate(s *Snapshot, name string, key crypto.PublicKey, from time.Time, ttl time.Duration) *x509.Certificate {
	s.serial++
	return &x509.Certificate{
		SerialNumber:          big.NewInt(s.serial),
		Subject:               pkix.Name{CommonName: fmt.Sprintf("%s %d", name, s.serial)},
		URIs:                  []*url.URL{{Scheme: "spiffe", Host: s.trustDomain}},
		SubjectKeyId:          ca.keyID(key),
		IsCA:                  true,
		BasicConstraintsValid: true,
		KeyUsage:              x509.KeyUsageCertSign | x509.KeyUsageCRLSign | x509.KeyUsageDigitalSignature,
		NotBefore:             from,
		NotAfter:              from.Add(ttl),
	}
}

// sign returns the chain of a leaf as if signed age ago, and the Raft index of
// the signing. The subject is empty, as from Consul 1.11.
func (ca *CA) sign(key crypto.PublicKey, want identity.Spec, age time.Duration) ([]*x509.Certificate, uint64) {
	ca.mu.Lock()
	defer ca.mu.Unlock()
	s := &ca.state
	s.serial++
	s.raftIndex++
	from := time.Now().Add(-backdate - age)
	template := &x509.Certificate{
		SerialNumber:          big.NewInt(s.serial),
		URIs:                  []*url.URL{identity.ServiceID(s.trustDomain, Datacenter, want.Service).URI()},
		DNSNames:              want.DNSNames,
		SubjectKeyId:          ca.keyID(key),
		BasicConstraintsValid: true,
		KeyUsage: x509.KeyUsageDataEncipherment | x509.KeyUsageKeyAgreement |
			x509.KeyUsageDigitalSignature | x509.KeyUsageKeyEncipherment,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth, x509.ExtKeyUsageServerAuth},
		NotBefore:   from,
		NotAfter:    from.Add(s.leafTTL),
	}
	for _, address := range want.IPAddresses {
		template.IPAddresses = append(template.IPAddresses, address.AsSlice())
	}
	root := s.active()
	leaf := ca.create(template, root.signer, key, root.signerKey)
	if root.vault {
		return slices.Concat([]*x509.Certificate{leaf, root.signer}, root.chain, []*x509.Certificate{root.signer}), s.raftIndex
	}
	return append([]*x509.Certificate{leaf}, root.chain...), s.raftIndex
}

func (ca *CA) create(template, parent *x509.Certificate, key crypto.PublicKey, signer crypto.Signer) *x509.Certificate {
	der, err := x509.CreateCertificate(rand.Reader, template, parent, key, signer)
	ca.must(err)
	cert, err := x509.ParseCertificate(der)
	ca.must(err)
	return cert
}

func (ca *CA) keyID(key crypto.PublicKey) []byte {
	der, err := x509.MarshalPKIXPublicKey(key)
	ca.must(err)
	sum := sha256.Sum256(der)
	return sum[:]
}

func randomBytes(n int) []byte {
	data := make([]byte, n)
	_, _ = rand.Read(data) // never fails
	return data
}

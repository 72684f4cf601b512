package identity

import (
	"bytes"
	"crypto/sha256"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"fmt"
	"math/big"
	"slices"
)

var oidAuthorityKeyID = asn1.ObjectIdentifier{2, 5, 29, 35}

// signatureAlgorithms holds an algorithm that fits each type of key. OpenSSL
// counts a certificate as self-signed only if the two agree.
var signatureAlgorithms = map[x509.PublicKeyAlgorithm]pkix.AlgorithmIdentifier{
	x509.RSA:     {Algorithm: asn1.ObjectIdentifier{1, 2, 840, 113549, 1, 1, 11}, Parameters: asn1.NullRawValue},
	x509.ECDSA:   {Algorithm: asn1.ObjectIdentifier{1, 2, 840, 10045, 4, 3, 2}},
	x509.Ed25519: {Algorithm: asn1.ObjectIdentifier{1, 3, 101, 112}},
}

// certificate is the ASN.1 structure of RFC 5280, section 4.1.
type certificate struct {
	TBS struct {
		Version            int `asn1:"optional,explicit,default:0,tag:0"`
		SerialNumber       *big.Int
		SignatureAlgorithm pkix.AlgorithmIdentifier
		Issuer             asn1.RawValue
		Validity           asn1.RawValue
		Subject            asn1.RawValue
		PublicKey          asn1.RawValue
		IssuerUniqueID     asn1.BitString   `asn1:"optional,tag:1"`
		SubjectUniqueID    asn1.BitString   `asn1:"optional,tag:2"`
		Extensions         []pkix.Extension `asn1:"optional,omitempty,explicit,tag:3"`
	}
	SignatureAlgorithm pkix.AlgorithmIdentifier
	Signature          asn1.BitString
}

// encodeRoots returns the roots as PEM that OpenSSL trusts as far as Go does.
//
// Go and Java end a chain at any certificate that they trust, but OpenSSL only at
// a self-signed one. Adding the root's issuer would trust all else that it has
// signed, and Java cannot read OpenSSL's TRUSTED CERTIFICATE block.
func encodeRoots(roots []*x509.Certificate) ([]byte, error) {
	anchors := slices.Clone(roots)
	for i, root := range roots {
		if slices.ContainsFunc(roots, func(issuer *x509.Certificate) bool { return namesAsIssuer(root, issuer) }) {
			continue
		}
		var err error
		if anchors[i], err = selfIssued(root); err != nil {
			return nil, fmt.Errorf("make a trust anchor of CA root %q, which is not self-signed: %w", root.Subject.CommonName, err)
		}
	}
	return EncodeCertificates(anchors...), nil
}

// namesAsIssuer goes by names and key IDs, as OpenSSL does. Checking the
// signature would fail for an old root that uses SHA-1.
func namesAsIssuer(cert, issuer *x509.Certificate) bool {
	return bytes.Equal(cert.RawIssuer, issuer.RawSubject) &&
		(len(cert.AuthorityKeyId) == 0 || len(issuer.SubjectKeyId) == 0 || bytes.Equal(cert.AuthorityKeyId, issuer.SubjectKeyId))
}

// selfIssued returns a copy of root that names itself as its issuer, with the
// same subject, key, dates and constraints. Its signature is no longer valid,
// which is harmless: a trust anchor's is not checked (RFC 5280, section 6.1).
func selfIssued(root *x509.Certificate) (*x509.Certificate, error) {
	var c certificate
	if _, err := asn1.Unmarshal(root.Raw, &c); err != nil {
		return nil, err
	}
	// The old serial number may be that of a certificate which root has issued.
	digest := sha256.Sum256(root.Raw)
	c.TBS.Issuer, c.TBS.SerialNumber = c.TBS.Subject, new(big.Int).SetBytes(digest[:16])
	c.TBS.Extensions = slices.DeleteFunc(c.TBS.Extensions, func(e pkix.Extension) bool { return e.Id.Equal(oidAuthorityKeyID) })
	if algorithm, known := signatureAlgorithms[root.PublicKeyAlgorithm]; known {
		c.TBS.SignatureAlgorithm, c.SignatureAlgorithm = algorithm, algorithm
	}
	der, err := asn1.Marshal(c)
	if err != nil {
		return nil, err
	}
	return x509.ParseCertificate(der)
}

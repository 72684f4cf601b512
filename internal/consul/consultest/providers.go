package consultest

import (
	"crypto/x509"
	"encoding/asn1"
	"errors"
	"fmt"
	"slices"
	"time"
)

// MoveToVault rotates to a cross-signed root that signs through an intermediate,
// as Vault does under Consul 1.7: SigningKeyID names the root, and each chain
// repeats the intermediate.
func (ca *CA) MoveToVault() {
	ca.changeRoots(func(s *Snapshot) {
		root := ca.newRoot(s)
		root.vault = true
		root.chain = append(root.chain, ca.crossSign(s, root, s.active()))
		s.roots = append(s.roots, ca.withNewIntermediate(s, root))
	})
}

// RotateToExternalRoot rotates to a cross-signed root that a company's CA has
// issued. With listIssuer, its PEM text holds that CA too, as under Vault from
// Consul 1.12.
func (ca *CA) RotateToExternalRoot(listIssuer bool) {
	ca.changeRoots(func(s *Snapshot) {
		company, key := ca.newRoot(s), ca.newKey()
		template := ca.authorityTemplate(s, "Consul CA", key.Public(), time.Now(), rootTTL)
		cert := ca.create(template, company.cert, key.Public(), company.key)
		root := authority{cert: cert, key: key, signer: cert, signerKey: key}
		if listIssuer {
			root.issuers = []*x509.Certificate{company.cert}
		}
		root.chain = append(root.chain, ca.crossSign(s, root, s.active()))
		s.roots = append(s.roots, root)
	})
}

// SetReview has the CA refuse each signing request for which review returns an
// error. The error's text should be that of the Consul provider.
func (ca *CA) SetReview(review func(*x509.CertificateRequest) error) {
	ca.mu.Lock()
	defer ca.mu.Unlock()
	ca.review = review
}

// Review returns the CA's reason to refuse a signing request, if it has one.
func (ca *CA) Review(csr *x509.CertificateRequest) error {
	ca.mu.Lock()
	review := ca.review
	ca.mu.Unlock()
	if review == nil {
		return nil
	}
	return review(csr)
}

// VaultRole reviews as a Vault role that allows only these DNS names.
func VaultRole(allowed ...string) func(*x509.CertificateRequest) error {
	return func(csr *x509.CertificateRequest) error {
		for _, name := range csr.DNSNames {
			if !slices.Contains(allowed, name) {
				return fmt.Errorf("error issuing cert: Error making API request.\n\n"+
					"URL: PUT https://vault.invalid/v1/intermediate/sign/leaf-cert\nCode: 400. Errors:\n\n"+
					"* subject alternate name %s not allowed by this role", name)
			}
		}
		return nil
	}
}

// AWSPrivateCA reviews as AWS does: a request with no subject needs a critical
// SAN extension.
func AWSPrivateCA(csr *x509.CertificateRequest) error {
	for _, extension := range csr.Extensions {
		if extension.Id.Equal(asn1.ObjectIdentifier{2, 5, 29, 17}) && !extension.Critical && len(csr.Subject.Names) == 0 {
			return errors.New("error issuing certificate from PCA: MalformedCSRException")
		}
	}
	return nil
}

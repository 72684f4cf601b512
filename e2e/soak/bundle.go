package main

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/soak/journal"
)

// bundle is what the checker keeps of a task's files.
type bundle struct {
	digest     string
	serial     string
	expires    time.Time
	newestRoot time.Time
	// signers has the key ID of each issuer in the chain.
	signers   []string
	rootCount int
	chain     [][]byte
	roots     *x509.CertPool
}

// readSet reads the files through the links that programs use. It starts again
// if ..data was switched meanwhile, and checks the content unless it is known's.
func readSet(dir string, known bundle) (bundle, error) {
	for {
		before, _ := os.Readlink(filepath.Join(dir, "..data")) // with no link, the reads fail
		cert, certErr := os.ReadFile(filepath.Join(dir, "cert.pem"))
		key, keyErr := os.ReadFile(filepath.Join(dir, "key.pem"))
		roots, rootsErr := os.ReadFile(filepath.Join(dir, "ca.pem"))
		combined, combinedErr := os.ReadFile(filepath.Join(dir, "combined.pem"))
		if after, _ := os.Readlink(filepath.Join(dir, "..data")); after != before {
			continue
		}
		if err := errors.Join(certErr, keyErr, rootsErr, combinedErr); err != nil {
			return bundle{}, err
		}
		if !bytes.Equal(combined, slices.Concat(key, cert)) {
			return bundle{}, errors.New("combined.pem is not key.pem and cert.pem")
		}
		if journal.Digest(combined, roots) == known.digest {
			return known, nil
		}
		return parseSet(combined, roots)
	}
}

func parseSet(combined, roots []byte) (bundle, error) {
	pair, err := tls.X509KeyPair(combined, combined)
	if err != nil {
		return bundle{}, err
	}
	found := bundle{digest: journal.Digest(combined, roots), serial: pair.Leaf.SerialNumber.String(), expires: pair.Leaf.NotAfter}
	found.chain, found.roots = pair.Certificate, x509.NewCertPool()
	for _, der := range found.chain {
		if cert, err := x509.ParseCertificate(der); err == nil { // Verify reports one that is damaged
			found.signers = append(found.signers, string(cert.AuthorityKeyId))
		}
	}
	for block, rest := pem.Decode(roots); block != nil; block, rest = pem.Decode(rest) {
		root, err := x509.ParseCertificate(block.Bytes)
		if err != nil {
			return bundle{}, fmt.Errorf("ca.pem: %w", err)
		}
		found.roots.AddCert(root)
		found.rootCount++
		if root.NotBefore.After(found.newestRoot) {
			found.newestRoot = root.NotBefore
		}
	}
	// An expired set is not a torn one, so the chain is judged within its life.
	if err := journal.Verify(found.chain, x509.VerifyOptions{Roots: found.roots, CurrentTime: found.expires}); err != nil {
		return bundle{}, fmt.Errorf("cert.pem against ca.pem: %w", err)
	}
	return found, nil
}

func (s bundle) mayFollow(earlier bundle) error {
	if s.expires.Before(earlier.expires) {
		return fmt.Errorf("a leaf that expires at %s replaced one that expires at %s", s.expires, earlier.expires)
	}
	if s.newestRoot.Before(earlier.newestRoot) {
		return fmt.Errorf("ca.pem lost the root made at %s", earlier.newestRoot)
	}
	return nil
}

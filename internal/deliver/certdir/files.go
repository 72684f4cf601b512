package certdir

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"maps"
	"math/rand/v2"
	"path/filepath"
	"slices"

	"software.sslmate.com/src/go-pkcs12"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
)

const (
	dirName        = "tls"
	certFile       = "cert.pem"
	keyFile        = "key.pem"
	caFile         = "ca.pem"
	combinedFile   = "combined.pem"
	keystoreFile   = "keystore.p12"
	truststoreFile = "truststore.p12"

	publicPerms     fs.FileMode = 0o644
	defaultKeyPerms fs.FileMode = 0o600
	dirPerms        fs.FileMode = 0o755
)

// Env returns the LEAF_* variables, given the task's own view of its secrets
// directory.
func Env(secretsDir string, bundle *identity.Bundle, pkcs12 bool) map[string]string {
	dir := filepath.Join(secretsDir, dirName)
	env := map[string]string{
		"LEAF_DIR":           dir,
		"LEAF_CERT_FILE":     filepath.Join(dir, certFile),
		"LEAF_KEY_FILE":      filepath.Join(dir, keyFile),
		"LEAF_CA_FILE":       filepath.Join(dir, caFile),
		"LEAF_COMBINED_FILE": filepath.Join(dir, combinedFile),
	}
	if pkcs12 {
		env["LEAF_KEYSTORE_FILE"] = filepath.Join(dir, keystoreFile)
		env["LEAF_TRUSTSTORE_FILE"] = filepath.Join(dir, truststoreFile)
	}
	maps.Copy(env, IdentityEnv(bundle))
	return env
}

// IdentityEnv is the part of Env that depends on the bundle.
func IdentityEnv(bundle *identity.Bundle) map[string]string {
	return map[string]string{"LEAF_SPIFFE_ID": bundle.ID().String()}
}

type file struct {
	name string
	data []byte
	perm fs.FileMode
}

// render gives the same bytes for the same bundle and options, so that a plugin
// which has just started can tell that a directory is intact.
func render(bundle *identity.Bundle, o Options) ([]file, error) {
	chain, key := bundle.ChainPEM(), bundle.KeyPEM()
	files := []file{
		{certFile, chain, publicPerms},
		{keyFile, key, o.KeyPerms},
		{caFile, bundle.Roots().PEM(), publicPerms},
		{combinedFile, slices.Concat(key, chain), o.KeyPerms},
	}
	if o.PKCS12 == nil {
		return files, nil
	}
	stores, err := renderStores(bundle, o.PKCS12.Password, o.KeyPerms)
	return append(files, stores...), err
}

func renderStores(bundle *identity.Bundle, password string, keyPerms fs.FileMode) ([]file, error) {
	// Salts and IVs derive from the private key and the content: they cannot be
	// predicted, and they repeat only where the whole store does.
	seed := sha256.Sum256(slices.Concat([]byte("pkcs12"), bundle.KeyPEM(), []byte(bundle.Fingerprint()), []byte(password)))
	encoder := pkcs12.Modern2023.WithRand(rand.NewChaCha8(seed))

	leaf := bundle.Leaf()
	keystore, err := encoder.Encode(leaf.Key, leaf.Certificate(), leaf.Chain[1:], password)
	if err != nil {
		return nil, fmt.Errorf("encode %s: %w", keystoreFile, err)
	}

	// Java keeps one entry per alias, and two roots can share a subject.
	var entries []pkcs12.TrustStoreEntry
	for _, root := range bundle.Roots().Certificates() {
		digest := sha256.Sum256(root.Raw)
		entries = append(entries, pkcs12.TrustStoreEntry{Cert: root, FriendlyName: fmt.Sprintf("consul-ca-%x", digest[:8])})
	}
	truststore, err := encoder.EncodeTrustStoreEntries(entries, password)
	if err != nil {
		return nil, fmt.Errorf("encode %s: %w", truststoreFile, err)
	}
	return []file{{keystoreFile, keystore, keyPerms}, {truststoreFile, truststore, publicPerms}}, nil
}

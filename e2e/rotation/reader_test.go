package rotation

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"testing"
)

// reader reads a task's files in a tight loop, as the least lucky program would.
type reader struct {
	dir string

	reads int
	sound map[string]bool // contents already checked, so that the loop stays tight
}

func newReader(dir string) *reader { return &reader{dir: dir, sound: map[string]bool{}} }

// during reads for as long as change runs.
func (r *reader) during(t *testing.T, change func()) {
	var wg sync.WaitGroup
	defer wg.Wait()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	wg.Go(func() {
		for ; ctx.Err() == nil; r.reads++ {
			if err := errors.Join(r.readCombined(), r.readBundle()); err != nil {
				t.Errorf("read %d: %v", r.reads, err)
				return
			}
		}
	})
	change()
}

func (r *reader) readCombined() error {
	combined, err := os.ReadFile(filepath.Join(r.dir, "combined.pem"))
	if err != nil || r.sound[string(combined)] {
		return err
	}
	if _, err := tls.X509KeyPair(combined, combined); err != nil {
		return fmt.Errorf("combined.pem (%d bytes): %w", len(combined), err)
	}
	r.sound[string(combined)] = true
	return nil
}

// readBundle reads the files of one bundle, by resolving the link once.
func (r *reader) readBundle() error {
	link := filepath.Join(r.dir, "..data")
	set, err := os.Readlink(link)
	if err != nil {
		return err
	}
	cert, certErr := os.ReadFile(filepath.Join(r.dir, set, "cert.pem"))
	key, keyErr := os.ReadFile(filepath.Join(r.dir, set, "key.pem"))
	roots, rootsErr := os.ReadFile(filepath.Join(r.dir, set, "ca.pem"))
	if err := errors.Join(certErr, keyErr, rootsErr); err != nil {
		if now, _ := os.Readlink(link); errors.Is(err, fs.ErrNotExist) && now != set {
			return nil // that bundle was replaced, then removed
		}
		return err
	}
	contents := string(bytes.Join([][]byte{cert, key, roots}, []byte{0}))
	if r.sound[contents] {
		return nil
	}
	r.sound[contents] = true
	return checkSet(cert, key, roots)
}

func checkSet(cert, key, roots []byte) error {
	pair, err := tls.X509KeyPair(cert, key)
	if err != nil {
		return err
	}
	options := x509.VerifyOptions{Roots: x509.NewCertPool(), Intermediates: x509.NewCertPool()}
	options.Roots.AppendCertsFromPEM(roots)
	options.Intermediates.AppendCertsFromPEM(cert)
	if _, err := pair.Leaf.Verify(options); err != nil {
		return fmt.Errorf("the chain of leaf %s against the ca.pem of its bundle: %w", serial(pair), err)
	}
	return nil
}

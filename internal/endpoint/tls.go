package endpoint

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync/atomic"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/pemtext"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/textfile"
)

// maxPEMFile is several times the size of a system's whole CA bundle.
const maxPEMFile = 4 << 20

// ClientConfig reads the files and returns settings that always verify the
// server. With no CAFile they trust the system's roots.
//
// The client certificate is read again at each handshake. While its files do
// not make a pair, as in the middle of a renewal, the last good pair is used.
func (t TLS) ClientConfig() (*tls.Config, error) {
	config := &tls.Config{MinVersion: tls.VersionTLS12, ServerName: t.ServerName}
	if t.CAFile != "" {
		roots, err := readRoots(t.CAFile)
		if err != nil {
			return nil, fmt.Errorf("read ca_file: %w", err)
		}
		config.RootCAs = roots
	}
	if t.CertFile == "" {
		return config, nil
	}
	pair, err := t.readKeyPair()
	if err != nil {
		return nil, err
	}
	var lastGood atomic.Pointer[tls.Certificate]
	lastGood.Store(pair)
	config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
		if pair, err := t.readKeyPair(); err == nil {
			lastGood.Store(pair)
		}
		return lastGood.Load(), nil
	}
	return config, nil
}

func (t TLS) readKeyPair() (*tls.Certificate, error) {
	chain, err := readPEM(t.CertFile)
	if err != nil {
		return nil, fmt.Errorf("read cert_file: %w", err)
	}
	key, err := readPEM(t.KeyFile)
	if err != nil {
		return nil, fmt.Errorf("read key_file: %w", err)
	}
	if bytes.Contains(key, []byte("ENCRYPTED PRIVATE KEY")) || bytes.Contains(key, []byte("4,ENCRYPTED")) {
		return nil, errfix.With(fmt.Errorf("read key_file: %s has a passphrase", t.KeyFile), "remove it with openssl pkey")
	}
	pair, err := tls.X509KeyPair(chain, key)
	if err != nil {
		return nil, fmt.Errorf("cert_file %s and key_file %s are not a certificate and its key: %w", t.CertFile, t.KeyFile, err)
	}
	return &pair, nil
}

// readRoots takes a file or, as CONSUL_CAPATH and NOMAD_CAPATH name, a
// directory. Files there that hold no certificate are skipped.
func readRoots(path string) (*x509.CertPool, error) {
	roots := x509.NewCertPool()
	found := false
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		entries, err := os.ReadDir(path)
		if err != nil {
			return nil, err
		}
		for _, entry := range entries {
			text, err := readPEM(filepath.Join(path, entry.Name()))
			if errors.Is(err, os.ErrPermission) {
				return nil, err
			}
			found = roots.AppendCertsFromPEM(text) || found
		}
	} else {
		text, err := readPEM(path)
		if err != nil {
			return nil, err
		}
		found = roots.AppendCertsFromPEM(text)
	}
	if !found {
		return nil, errfix.With(fmt.Errorf("%s holds no certificate", path), "give the CA's certificate in PEM form")
	}
	return roots, nil
}

func readPEM(path string) ([]byte, error) {
	text, err := textfile.Read(path, maxPEMFile)
	if err != nil {
		return nil, err
	}
	switch text, blocks, err := pemtext.Normalize(text); {
	case err != nil:
		return nil, errfix.With(fmt.Errorf("%s has a PEM block that is damaged or cut short", path), "copy the file again")
	case len(blocks) == 0:
		return nil, fmt.Errorf(`%s is not in PEM form, which starts with "-----BEGIN"`, path)
	default:
		return text, nil
	}
}

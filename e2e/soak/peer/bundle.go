package main

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/spiffe/go-spiffe/v2/workloadapi"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/soak/journal"
)

// load reads the roots last, since a change between the two reads only adds to them.
func (p *peer) load(kind journal.Kind) {
	dir := filepath.Join(os.Getenv("NOMAD_SECRETS_DIR"), "tls")
	combined, combinedErr := os.ReadFile(filepath.Join(dir, "combined.pem"))
	roots, rootsErr := os.ReadFile(filepath.Join(dir, "ca.pem"))
	p.use(kind, combined, roots, cmp.Or(combinedErr, rootsErr))
}

// use puts a bundle to use if it parses, and then notes whether it is valid.
func (p *peer) use(kind journal.Kind, combined, roots []byte, readErr error) {
	pair, err := tls.X509KeyPair(combined, combined)
	if err = cmp.Or(readErr, err); err != nil {
		p.note(journal.Entry{Kind: kind, Problem: err.Error()})
		return
	}
	options := x509.VerifyOptions{Roots: x509.NewCertPool(), DNSName: p.name}
	options.Roots.AppendCertsFromPEM(roots)
	p.settings.Store(&tls.Config{
		Certificates: []tls.Certificate{pair}, ClientCAs: options.Roots, ClientAuth: tls.RequireAndVerifyClientCert, SessionTicketsDisabled: true,
		InsecureSkipVerify:    true, // it would insist on a name
		VerifyPeerCertificate: func(chain [][]byte, _ [][]*x509.Certificate) error { return journal.Verify(chain, options) },
	})
	p.note(journal.Entry{Kind: kind, Set: journal.Digest(combined, roots), Problem: describe(journal.Verify(pair.Certificate, options))})
}

// followSocket returns after the first message, or the first failure.
func (p *peer) followSocket() {
	first := make(chan struct{})
	w := &socketWatcher{peer: p, kind: journal.Started, started: sync.OnceFunc(func() { close(first) })}
	go func() { must(workloadapi.WatchX509Context(context.Background(), w)) }()
	<-first
}

type socketWatcher struct {
	peer    *peer
	kind    journal.Kind
	started func()
}

// OnX509ContextUpdate makes the files' content again, so that the checker can compare the two.
func (w *socketWatcher) OnX509ContextUpdate(update *workloadapi.X509Context) {
	chain, key, svidErr := update.DefaultSVID().Marshal()
	roots, rootsErr := update.Bundles.Bundles()[0].Marshal()
	w.peer.use(w.kind, slices.Concat(key, chain), roots, cmp.Or(svidErr, rootsErr))
	w.kind = journal.Loaded
	w.started()
}

func (w *socketWatcher) OnX509ContextWatchError(err error) {
	w.peer.note(journal.Entry{Kind: w.kind, Problem: err.Error()})
	w.started()
}

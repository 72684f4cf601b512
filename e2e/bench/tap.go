package main

import (
	"bytes"
	"crypto/x509"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

const pemLineLength = 64

// A tap relays connections to Consul and notes when each byte of a reply
// passed. It needs no knowledge of HTTP or RPC, so it times both alike.
type tap struct {
	mu     sync.Mutex
	pieces []piece
}

type piece struct {
	at   time.Time
	data []byte
}

// before returns an address that leads through the tap to target.
func (p *tap) before(t cluster.TB, target string) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	testkit.Must(t, err)
	t.Cleanup(func() { listener.Close() })
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			go p.relay(client, target)
		}
	}()
	return listener.Addr().String()
}

func (p *tap) relay(client net.Conn, target string) {
	defer client.Close()
	server, err := net.Dial("tcp", target)
	if err != nil {
		return
	}
	go func() {
		defer server.Close()
		_, _ = io.Copy(server, client) // either side's end ends the relay
	}()
	_, _ = io.Copy(client, io.TeeReader(server, &recorder{tap: p}))
}

// recorder begins each piece with the end of the last, so that a line of PEM
// is whole in one of them.
type recorder struct {
	tap  *tap
	last []byte
}

func (r *recorder) Write(data []byte) (int, error) {
	r.last = slices.Concat(r.last[max(0, len(r.last)-pemLineLength):], data)
	r.tap.mu.Lock()
	defer r.tap.mu.Unlock()
	r.tap.pieces = append(r.tap.pieces, piece{time.Now(), r.last})
	return len(data), nil
}

// firstSight returns when the certificate first passed.
func (p *tap) firstSight(cert *x509.Certificate) (time.Time, error) {
	// The last full line lies within the signature, so no other has it.
	lines := bytes.Split(bytes.TrimSpace(identity.EncodeCertificates(cert)), []byte("\n"))
	line := lines[len(lines)-3]

	p.mu.Lock()
	defer p.mu.Unlock()
	for _, piece := range p.pieces {
		if bytes.Contains(piece.data, line) {
			return piece.at, nil
		}
	}
	return time.Time{}, fmt.Errorf("the certificate for %s did not pass the tap", cert.URIs)
}

// Package handshake makes one TLS handshake with a server that is not trusted, and
// reports what it served. It verifies nothing, sends no data, and bounds both its time
// and what it reads.
package handshake

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/neterr"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/netns"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/printable"
)

const (
	// Timeout is for the connection and the handshake together.
	Timeout = 5 * time.Second
	// maxRead is twice the most that crypto/tls takes as a chain.
	maxRead = 512 << 10
)

// Request says whom to call, and as whom.
type Request struct {
	// NetNS is the path of the network namespace to call from, or empty.
	NetNS      string
	Address    netip.AddrPort
	ServerName string
	// Certificate is presented if the server asks for one. It may be nil.
	Certificate *tls.Certificate
	// Linger is how long to wait afterwards for the server to object. In TLS 1.3 it
	// judges a caller's certificate only then.
	Linger time.Duration
}

// Result says how far a handshake got.
type Result struct {
	Connected bool
	// Chain is what the server sent, leaf first.
	Chain []*x509.Certificate
	// AskedForCertificate is set if the server did, and OtherCAs if it named the CAs that
	// it takes, and none of them leads to the request's certificate.
	AskedForCertificate, OtherCAs bool
	// Finished means that our side of the handshake was, so Err is from after it.
	Finished bool
	// Err is nil if the server did not object. Its text is short and printable.
	Err error
}

// Do never takes longer than Timeout and the request's Linger.
func Do(ctx context.Context, request Request) (result Result) {
	ctx, cancel := context.WithTimeout(ctx, Timeout+request.Linger)
	defer cancel()
	if err := result.run(ctx, request); err != nil {
		// An error from crypto/x509 can quote a certificate.
		result.Err = errfix.Reword(err, printable.Line(fmt.Sprintf("%.200s", neterr.Plain(err))))
	}
	return result
}

func (r *Result) run(ctx context.Context, request Request) error {
	limited, cancel := context.WithTimeout(ctx, Timeout)
	defer cancel()
	raw, err := netns.Dial(limited, request.NetNS, "tcp", request.Address.String())
	if r.Connected = err == nil; !r.Connected {
		return err
	}
	conn := tls.Client(boundedConn{raw, io.LimitReader(raw, maxRead)}, r.config(request))
	defer context.AfterFunc(ctx, func() { _ = raw.Close() })()
	defer conn.Close()
	err = conn.HandshakeContext(limited)
	if r.Finished = err == nil; !r.Finished || request.Linger == 0 {
		return err
	}
	if err = conn.SetReadDeadline(time.Now().Add(request.Linger)); err == nil {
		_, err = conn.Read(make([]byte, 1))
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return nil
	}
	return err
}

func (r *Result) config(request Request) *tls.Config {
	return &tls.Config{
		ServerName: request.ServerName, InsecureSkipVerify: true, // the caller judges the chain
		VerifyConnection: func(state tls.ConnectionState) error {
			r.Chain = state.PeerCertificates
			return nil
		},
		GetClientCertificate: func(asked *tls.CertificateRequestInfo) (*tls.Certificate, error) {
			if r.AskedForCertificate = true; request.Certificate == nil {
				return &tls.Certificate{}, nil
			}
			r.OtherCAs = len(asked.AcceptableCAs) > 0 && asked.SupportsCertificate(request.Certificate) != nil
			return request.Certificate, nil
		},
	}
}

type boundedConn struct {
	net.Conn

	reader io.Reader
}

func (c boundedConn) Read(p []byte) (int, error) { return c.reader.Read(p) }

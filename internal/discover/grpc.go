package discover

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/discover/serverrpc"
)

// DialGRPC connects to a gRPC port, and verifies the server if there is a TLS
// configuration. Left to gRPC, the cause of a failure would survive only as text.
func DialGRPC(ctx context.Context, address string, tlsConfig *tls.Config) (net.Conn, error) {
	dialer := &net.Dialer{Timeout: serverrpc.ConnectTimeout}
	if tlsConfig == nil {
		return dialer.DialContext(ctx, "tcp", address)
	}
	tlsConfig = tlsConfig.Clone()
	tlsConfig.NextProtos = []string{"h2"}
	return (&tls.Dialer{NetDialer: dialer, Config: tlsConfig}).DialContext(ctx, "tcp", address)
}

// probeGRPC opens HTTP/2 and awaits the server's first frame. Every method of
// Consul's gRPC API wants a token, which a probe does not carry.
func probeGRPC(ctx context.Context, address string, tlsConfig *tls.Config) error {
	const (
		settingsFrame = 0x04
		clientPreface = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + "\x00\x00\x00\x04\x00\x00\x00\x00\x00"
	)
	conn, err := DialGRPC(ctx, address, tlsConfig)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	defer context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Unix(1, 0)) })()

	var header [9]byte
	if _, err = io.WriteString(conn, clientPreface); err == nil {
		_, err = io.ReadFull(conn, header[:])
	}
	switch {
	case errors.Is(err, io.EOF):
		return serverrpc.ErrClosed
	case err == nil && header[3] != settingsFrame:
		return fmt.Errorf("%s is not a gRPC port", address)
	}
	return err
}

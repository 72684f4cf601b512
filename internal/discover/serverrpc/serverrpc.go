// Package serverrpc calls the RPC port of a Consul or Nomad server. Both speak
// net/rpc over msgpack after one byte that selects it. The protocol is internal
// to those products, which promise no compatibility for it.
package serverrpc

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/hashicorp/go-msgpack/v2/codec"
)

const (
	// MaxReply is the size limit of one reply, in bytes.
	MaxReply = 1 << 20

	// ConnectTimeout bounds a connection's setup, TLS included, so that a
	// silent host costs little.
	ConnectTimeout = 3 * time.Second
)

// Product holds the first bytes by which a server tells its protocols apart.
type Product struct{ rpc, tls byte }

// The two products.
var (
	Consul = Product{rpc: 0x00, tls: 0x03}
	Nomad  = Product{rpc: 0x01, tls: 0x04}
)

// ServerError is an error that the server sent, as opposed to one on the way.
type ServerError string

func (e ServerError) Error() string { return string(e) }

// Conn carries one call at a time.
type Conn struct {
	conn   net.Conn
	reader *bufio.Reader
	seq    uint64
}

// Dial connects to a server. With a TLS configuration, nothing but the byte
// that asks for TLS is sent until the server's certificate has been verified.
func Dial(ctx context.Context, product Product, address string, tlsConfig *tls.Config) (*Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, ConnectTimeout)
	defer cancel()
	raw, err := (&net.Dialer{}).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	conn, err := selectRPC(ctx, raw, product, tlsConfig)
	if err != nil {
		_ = raw.Close()
		return nil, err
	}
	return &Conn{conn: conn, reader: bufio.NewReader(conn)}, nil
}

func selectRPC(ctx context.Context, conn net.Conn, product Product, tlsConfig *tls.Config) (net.Conn, error) {
	if tlsConfig != nil {
		if _, err := conn.Write([]byte{product.tls}); err != nil {
			return nil, err
		}
		secured := tls.Client(conn, tlsConfig)
		if err := secured.HandshakeContext(ctx); err != nil {
			return nil, fmt.Errorf("TLS handshake: %w", err)
		}
		conn = secured
	}
	_, err := conn.Write([]byte{product.rpc})
	return conn, err
}

// Close closes the connection.
func (c *Conn) Close() { _ = c.conn.Close() }

type requestHeader struct {
	ServiceMethod string
	Seq           uint64
}

type replyHeader struct {
	Seq   uint64
	Error string
}

// Call sends args and decodes the answer into reply. After any error but a
// ServerError the connection is of no more use.
func (c *Conn) Call(ctx context.Context, method string, args, reply any) error {
	defer context.AfterFunc(ctx, func() { _ = c.conn.SetDeadline(time.Unix(1, 0)) })()

	c.seq++
	var request []byte
	encoder := codec.NewEncoderBytes(&request, newHandle())
	if err := errors.Join(encoder.Encode(requestHeader{method, c.seq}), encoder.Encode(args)); err != nil {
		return fmt.Errorf("encode %s: %w", method, err)
	}
	_, err := c.conn.Write(request)
	if err == nil {
		err = readReply(c.reader, c.seq, reply)
	}
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

func newHandle() *codec.MsgpackHandle {
	handle := new(codec.MsgpackHandle)
	handle.RawToString = true
	// A declared length reserves no more than this before its data arrives.
	// A long string is copied once for each such step, so it is not smaller.
	handle.MaxInitLen = 16 << 10
	handle.MaxDepth = 16
	return handle
}

// readReply reads a header and then a body, which follows also after an error.
func readReply(source io.Reader, seq uint64, reply any) error {
	reader := &replyReader{source: source}
	decoder := codec.NewDecoder(reader, newHandle())
	var header replyHeader
	if err := decoder.Decode(&header); err != nil {
		return reader.explain()
	}
	if header.Seq != seq {
		return errNotRPC
	}
	if header.Error != "" {
		reply = new(struct{})
	}
	if err := decoder.Decode(reply); err != nil {
		return reader.explain()
	}
	if header.Error != "" {
		return ServerError(header.Error)
	}
	return nil
}

var (
	// ErrClosed means that the server closed the connection without a reply, as one does
	// that wanted TLS or a client certificate.
	ErrClosed = errors.New("the server closed the connection without answering")

	errNotRPC   = errors.New("the reply is not that of a server's RPC port")
	errTooLarge = errors.New("the reply is too large, over the limit of 1 MiB")
)

// replyReader enforces MaxReply and keeps the cause of a failed read, which
// the decoder would flatten into text.
type replyReader struct {
	source io.Reader
	count  int
	err    error
}

func (r *replyReader) Read(p []byte) (int, error) {
	if r.count >= MaxReply {
		r.err = errTooLarge
		return 0, r.err
	}
	n, err := r.source.Read(p[:min(len(p), MaxReply-r.count)])
	r.count, r.err = r.count+n, err
	return n, err
}

func (r *replyReader) explain() error {
	ended := errors.Is(r.err, io.EOF) || errors.Is(r.err, io.ErrUnexpectedEOF)
	switch {
	case r.err == nil:
		return errNotRPC
	case ended && r.count == 0:
		return ErrClosed
	case ended:
		return fmt.Errorf("the reply was cut short after %d bytes", r.count)
	}
	return r.err
}

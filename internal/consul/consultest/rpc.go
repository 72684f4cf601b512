package consultest

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"sync"
	"testing"

	"github.com/hashicorp/go-msgpack/v2/codec"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// rpcArgs holds the fields of every request that the fakes answer.
type rpcArgs struct{ Region, Datacenter, CSR, Token string }

// rpcPort is the RPC listener of a Consul or Nomad server.
type rpcPort struct {
	rpcByte, tlsByte byte
	tls              *tls.Config // if set, plain text is refused
	answer           func(ctx context.Context, method string, args rpcArgs) (any, error)
	count            func(change int)
}

// start serves until stop is called or t ends.
func (p rpcPort) start(t testing.TB) (address string, stop func()) {
	listener := testkit.Listen(t)
	ctx, cancel := context.WithCancel(context.Background())
	stop = func() {
		_ = listener.Close()
		cancel()
	}
	serve(t, func() {
		var wg sync.WaitGroup
		defer wg.Wait()
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			wg.Go(func() {
				defer func() { _ = conn.Close() }()
				defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
				p.serveConn(ctx, conn)
			})
		}
	}, stop)
	return listener.Addr().String(), stop
}

func (p rpcPort) serveConn(ctx context.Context, conn net.Conn) {
	if p.tls != nil {
		if !nextByteIs(conn, p.tlsByte) {
			return
		}
		conn = tls.Server(conn, p.tls)
	}
	if !nextByteIs(conn, p.rpcByte) {
		return
	}
	handle := new(codec.MsgpackHandle)
	decoder, writer := codec.NewDecoder(bufio.NewReader(conn), handle), bufio.NewWriter(conn)
	for {
		var args rpcArgs
		var header struct {
			ServiceMethod, Error string
			Seq                  uint64
		}
		if decoder.Decode(&header) != nil || decoder.Decode(&args) != nil {
			return
		}
		p.count(1)
		body, err := p.answer(ctx, header.ServiceMethod, args)
		p.count(-1)
		if err != nil {
			header.Error, body = err.Error(), struct{}{}
		}
		encoder := codec.NewEncoder(writer, handle)
		if errors.Join(encoder.Encode(header), encoder.Encode(body), writer.Flush()) != nil {
			return
		}
	}
}

func nextByteIs(r io.Reader, want byte) bool {
	var got [1]byte
	_, err := io.ReadFull(r, got[:])
	return err == nil && got[0] == want
}

// ServerOptions describe a Consul or Nomad server.
type ServerOptions struct {
	// Home is its datacenter or region; by default dc1 or global.
	Home string
	// Federated servers answer for other datacenters or regions too.
	Federated bool
	// TLS, if set, is required on its ports.
	TLS *tls.Config
}

// peers answers Status.Peers, with addresses that nobody can dial.
func (o ServerOptions) peers(home, asked, noPath string) ([]string, error) {
	switch {
	case asked == "" || asked == home:
		return []string{"raft." + home + ".invalid:1"}, nil
	case o.Federated:
		return []string{"raft." + asked + ".invalid:1"}, nil
	}
	return nil, errors.New(noPath)
}

// NewNomadServer starts the RPC port of a Nomad server, which answers only
// Status.Peers. It ends when stop is called, or with t.
func NewNomadServer(t testing.TB, options ServerOptions) (address string, stop func()) {
	if options.Home == "" {
		options.Home = "global"
	}
	return rpcPort{
		rpcByte: 0x01, tlsByte: 0x04, tls: options.TLS, count: func(int) {},
		answer: func(_ context.Context, method string, args rpcArgs) (any, error) {
			if method != "Status.Peers" {
				return nil, errors.New("rpc: can't find method " + method)
			}
			return options.peers(options.Home, args.Region, "No path to region")
		},
	}.start(t)
}

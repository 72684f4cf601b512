package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/meshtest"
)

// A duplex is the caller's end of a stream of bytes: a connection, a request or a gRPC call.
type duplex interface {
	io.ReadWriter
	CloseWrite() error
}

// An opener makes streams, which end with their context.
type opener func(context.Context) (duplex, error)

// A protocol has a service of its own name.
type protocol struct {
	name   string
	serve  func(net.Listener, func(io.ReadWriter))
	client func(ctx context.Context, from cluster.Host, address string) opener
}

var protocols = []protocol{{"tcp", serveTCP, tcpClient}, {"http", serveHTTP, httpClient}, {"grpc", serveGRPC, grpcClient}}

func serveTCP(listener net.Listener, handle func(io.ReadWriter)) {
	meshtest.Serve(listener, func(conn net.Conn) { handle(conn) })
}

func tcpClient(_ context.Context, from cluster.Host, address string) opener {
	return func(ctx context.Context) (duplex, error) {
		conn, err := from.Dial(ctx, "tcp", address)
		if err != nil {
			return nil, err
		}
		context.AfterFunc(ctx, func() { _ = conn.Close() })
		return conn.(*net.TCPConn), nil
	}
}

// httpServerEnd flushes each write.
type httpServerEnd struct {
	io.Reader

	w http.ResponseWriter
}

func (e httpServerEnd) Write(data []byte) (int, error) {
	if n, err := e.w.Write(data); err != nil {
		return n, err
	}
	return len(data), http.NewResponseController(e.w).Flush()
}

func serveHTTP(listener net.Listener, handle func(io.ReadWriter)) {
	server := &http.Server{ErrorLog: log.New(io.Discard, "", 0), ReadHeaderTimeout: stepTimeout, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_ = http.NewResponseController(w).EnableFullDuplex() // HTTP/1 has it
		handle(httpServerEnd{r.Body, w})
	})}
	go server.Serve(listener) //nolint:errcheck // it ends with the listener
}

type httpClientEnd struct {
	io.Reader
	*io.PipeWriter
}

func (e httpClientEnd) CloseWrite() error { return e.Close() }

// httpClient does without http.Transport, which reports a broken connection only once the body has ended.
func httpClient(ctx context.Context, from cluster.Host, address string) opener {
	dial := tcpClient(ctx, from, address)
	return func(ctx context.Context) (duplex, error) {
		conn, err := dial(ctx)
		if err != nil {
			return nil, err
		}
		body, upload := io.Pipe()
		reply, download := io.Pipe()
		request, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+address, body)
		if err != nil {
			return nil, err
		}
		context.AfterFunc(ctx, func() { _, _ = upload.CloseWithError(ctx.Err()), download.CloseWithError(ctx.Err()) })
		go request.Write(conn) //nolint:errcheck // the response shows a failure too
		go func() { download.CloseWithError(copyResponse(download, conn, request)) }()
		return httpClientEnd{reply, upload}, nil
	}
}

func copyResponse(to io.Writer, from io.Reader, request *http.Request) error {
	response, err := http.ReadResponse(bufio.NewReader(from), request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		reason, _ := io.ReadAll(response.Body) // the status is the error either way
		return fmt.Errorf("%s: %s", response.Status, reason)
	}
	_, err = io.Copy(to, response.Body)
	return err
}

// messages is either end of a gRPC call, as a stream of bytes.
type messages struct {
	stream interface {
		SendMsg(any) error
		RecvMsg(any) error
	}
	unread wrapperspb.BytesValue
}

func (m *messages) Read(data []byte) (int, error) {
	if len(m.unread.Value) == 0 {
		if err := m.stream.RecvMsg(&m.unread); err != nil {
			return 0, err
		}
	}
	n := copy(data, m.unread.Value)
	m.unread.Value = m.unread.Value[n:]
	return n, nil
}

func (m *messages) Write(data []byte) (int, error) {
	return len(data), m.stream.SendMsg(wrapperspb.Bytes(data))
}

func (m *messages) CloseWrite() error { return m.stream.(grpc.ClientStream).CloseSend() }

func serveGRPC(listener net.Listener, handle func(io.ReadWriter)) {
	server := grpc.NewServer(grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error {
		handle(&messages{stream: stream})
		return nil
	}))
	go server.Serve(listener) //nolint:errcheck // it ends with the listener
}

func grpcClient(ctx context.Context, from cluster.Host, address string) opener {
	// Its own backoff would fail calls after the proxy is back.
	conn, err := grpc.NewClient("passthrough:///"+address, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: backoff.Config{BaseDelay: callGap, MaxDelay: callGap}, MinConnectTimeout: stepTimeout}),
		grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) { return from.Dial(ctx, "tcp", address) }))
	if err != nil {
		return func(context.Context) (duplex, error) { return nil, err }
	}
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	return func(ctx context.Context) (duplex, error) {
		stream, err := conn.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, "/soak.Echo/Echo")
		return &messages{stream: stream}, err
	}
}

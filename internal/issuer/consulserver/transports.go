package consulserver

import (
	"context"
	"crypto/tls"
	"errors"
	"net"

	"github.com/hashicorp/consul/proto-public/pbconnectca"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consulapi"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/discover"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/discover/serverrpc"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

// Each signing has a connection of its own. That costs a few milliseconds, and
// an idle node holds nothing open on the servers.

func (s *signer) signOverRPC(ctx context.Context, address string, tlsConfig *tls.Config, csr *signingRequest) (chainPEM string, err error) {
	conn, err := serverrpc.Dial(ctx, serverrpc.Consul, address, tlsConfig)
	if err != nil {
		return "", s.finder().Explain(err)
	}
	defer conn.Close()

	args := struct{ Datacenter, CSR, Token string }{csr.id.Datacenter, csr.encoded, csr.Token}
	var reply struct{ CertPEM string }
	err = conn.Call(ctx, "ConnectCA.Sign", args, &reply)
	if refusal, ok := errors.AsType[serverrpc.ServerError](err); ok {
		return "", consul.ExplainRefusal(consulapi.ErrorText(string(refusal), csr.Token))
	}
	return reply.CertPEM, s.finder().Explain(err)
}

func (s *signer) signOverGRPC(ctx context.Context, address string, tlsConfig *tls.Config, csr *signingRequest) (chainPEM string, err error) {
	conn, err := discover.DialGRPC(ctx, address, tlsConfig)
	if err != nil {
		return "", s.finder().Explain(err)
	}
	defer func() { _ = conn.Close() }()

	// gRPC gets this connection, already verified, and can make no other.
	unused := make(chan net.Conn, 1)
	unused <- conn
	close(unused)
	client, err := grpc.NewClient("passthrough:///"+address,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) {
			if conn, ok := <-unused; ok {
				return conn, nil
			}
			return nil, serverrpc.ErrClosed
		}),
		grpc.WithMaxHeaderListSize(64<<10),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(serverrpc.MaxReply)))
	if err != nil {
		return "", err
	}
	defer func() { _ = client.Close() }()

	ctx = metadata.AppendToOutgoingContext(ctx, "x-consul-token", csr.Token)
	reply, err := pbconnectca.NewConnectCAServiceClient(client).Sign(ctx, &pbconnectca.SignRequest{Csr: csr.encoded})
	if err != nil {
		return "", s.explainGRPC(status.Convert(err), csr.Token)
	}
	return reply.GetCertPem(), nil
}

func (s *signer) explainGRPC(failed *status.Status, token string) error {
	text := consulapi.ErrorText(failed.Message(), token)
	switch failed.Code() {
	case codes.Unauthenticated:
		return consul.ExplainRefusal("ACL not found")
	case codes.PermissionDenied:
		return consul.ErrDenied
	case codes.Unimplemented:
		return errfix.With(errors.New("it does not sign over gRPC"), `use servers of Consul 1.13 or later; otherwise set transport = "rpc"`)
	case codes.DeadlineExceeded:
		return s.finder().Explain(context.DeadlineExceeded)
	case codes.Internal:
		return errfix.With(consul.ExplainRefusal(text), "see the log of Consul's leader for the cause")
	default:
		return consul.ExplainRefusal(text)
	}
}

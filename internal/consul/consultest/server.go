package consultest

import (
	"cmp"
	"context"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/consul/api"
	"github.com/hashicorp/consul/proto-public/pbconnectca"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// Server signs over its RPC port and over Consul's public gRPC API, with its
// agent's CA, ACLs and faults.
type Server struct {
	RPCAddr, GRPCAddr string

	agent   *Agent
	options ServerOptions
	stop    func()
	silent  atomic.Bool

	mu     sync.Mutex
	tokens []string
}

// AddServer starts a server and lists it among the agent's members.
func (a *Agent) AddServer(options ServerOptions) *Server {
	options.Home = cmp.Or(options.Home, Datacenter)
	s := &Server{agent: a, options: options}
	var stopRPC func()
	s.RPCAddr, stopRPC = rpcPort{rpcByte: 0x00, tlsByte: 0x03, tls: options.TLS, answer: s.answerRPC, count: a.countConnection}.start(a.t)

	var grpcOptions []grpc.ServerOption
	tags, grpcTag := map[string]string{"role": "consul", "dc": options.Home, "port": portOf(s.RPCAddr)}, "grpc_port"
	if options.TLS != nil {
		grpcOptions = append(grpcOptions, grpc.Creds(credentials.NewTLS(options.TLS)))
		tags["use_tls"], grpcTag = "1", "grpc_tls_port"
	}
	server, listener := grpc.NewServer(grpcOptions...), testkit.Listen(a.t)
	pbconnectca.RegisterConnectCAServiceServer(server, &grpcCA{server: s})
	serve(a.t, func() { _ = server.Serve(listener) }, server.Stop)
	s.GRPCAddr = listener.Addr().String()
	tags[grpcTag] = portOf(s.GRPCAddr)

	s.stop = func() {
		stopRPC()
		server.Stop()
	}
	a.AddMember(api.AgentMember{Name: s.RPCAddr, Addr: "127.0.0.1", Port: 1, Status: 1, Tags: tags})
	return s
}

func portOf(address string) string {
	_, port, _ := net.SplitHostPort(address)
	return port
}

// Stop closes the server's ports. Gossip has not noticed, so it stays listed.
func (s *Server) Stop() { s.stop() }

// Silence makes the server accept requests and never answer.
func (s *Server) Silence() { s.silent.Store(true) }

// Tokens returns the token of each signing request that reached the server.
func (s *Server) Tokens() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.tokens)
}

func (s *Server) answerRPC(ctx context.Context, method string, args rpcArgs) (any, error) {
	switch {
	case s.silent.Load():
		<-ctx.Done()
		return nil, ctx.Err()
	case method == "Status.Peers":
		return s.options.peers(s.options.Home, args.Datacenter, "No path to datacenter")
	case method != "ConnectCA.Sign":
		return nil, errors.New("rpc: can't find method " + method)
	case args.Datacenter != s.options.Home:
		return nil, errors.New("No path to datacenter") //nolint:staticcheck // Consul's words
	}
	chain, err := s.sign(ctx, args.CSR, args.Token)
	return struct{ SerialNumber, CertPEM string }{"00", chain}, err
}

var errBadCSR = errors.New("invalid CSR")

func (s *Server) sign(ctx context.Context, csrPEM, token string) (string, error) {
	s.mu.Lock()
	s.tokens = append(s.tokens, token)
	s.mu.Unlock()

	a := s.agent
	csr, id, err := parseCSR(csrPEM)
	switch domain := a.CA.Snapshot().trustDomain; {
	case err != nil:
		return "", fmt.Errorf("%w: %w", errBadCSR, err)
	case id.TrustDomain != domain:
		return "", fmt.Errorf("%w: SPIFFE ID in CSR from a different trust domain: %s, we are %s", errBadCSR, id.TrustDomain, domain)
	case id.Datacenter != s.options.Home:
		return "", fmt.Errorf("%w: SPIFFE ID in CSR from a different datacenter: %s", errBadCSR, id.Datacenter)
	}
	a.mu.Lock()
	faults := a.faults
	turn, err := a.admitSigning(token, id.Service)
	a.mu.Unlock()
	if err != nil || !wait.Sleep(ctx, time.Until(turn)+faults.LeafDelay) {
		return "", cmp.Or(err, ctx.Err())
	}
	if err := a.CA.Review(csr); err != nil {
		return "", err
	}
	want := identity.Spec{Service: id.Service, DNSNames: csr.DNSNames}
	for _, ip := range csr.IPAddresses {
		address, _ := netip.AddrFromSlice(ip)
		want.IPAddresses = append(want.IPAddresses, address)
	}
	chain := string(identity.EncodeCertificates(a.CA.signSpoiled(csr.PublicKey, want, faults.Leaf)...))
	if faults.LeafReply == Oversized {
		chain += strings.Repeat("\n", 8<<20)
	}
	return chain, nil
}

func parseCSR(text string) (*x509.CertificateRequest, identity.ID, error) {
	block, _ := pem.Decode([]byte(text))
	if block == nil {
		return nil, identity.ID{}, errors.New("no PEM-encoded data found")
	}
	csr, err := x509.ParseCertificateRequest(block.Bytes)
	if err != nil {
		return nil, identity.ID{}, err
	}
	if len(csr.URIs) != 1 {
		return nil, identity.ID{}, errors.New("CSR SAN contains an invalid number of URIs")
	}
	id, err := identity.ParseID(csr.URIs[0])
	return csr, id, errors.Join(err, csr.CheckSignature())
}

type grpcCA struct {
	pbconnectca.UnimplementedConnectCAServiceServer
	server *Server
}

func (g *grpcCA) Sign(ctx context.Context, request *pbconnectca.SignRequest) (*pbconnectca.SignResponse, error) {
	if g.server.silent.Load() {
		<-ctx.Done()
		return nil, ctx.Err()
	}
	token := strings.Join(metadata.ValueFromIncomingContext(ctx, "x-consul-token"), ",")
	chain, err := g.server.sign(ctx, request.GetCsr(), token)
	if err == nil {
		return &pbconnectca.SignResponse{CertPem: chain}, nil
	}
	for cause, code := range map[error]codes.Code{
		errBadCSR:       codes.InvalidArgument,
		errUnknownToken: codes.Unauthenticated,
		errDenied:       codes.PermissionDenied,
		errRateLimit:    codes.ResourceExhausted,
		errConnectOff:   codes.FailedPrecondition,
	} {
		if errors.Is(err, cause) {
			return nil, status.Error(code, err.Error())
		}
	}
	return nil, status.Error(codes.Internal, "failed to sign leaf certificate")
}

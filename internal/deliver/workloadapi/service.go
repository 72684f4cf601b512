package workloadapi

import (
	"context"
	"crypto/x509"
	"encoding/pem"
	"slices"
	"sync"

	"github.com/spiffe/go-spiffe/v2/proto/spiffe/workload"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
)

// service answers the calls of the standard from one task's bundle.
type service struct {
	workload.UnimplementedSpiffeWorkloadAPIServer

	mu     sync.Mutex
	bundle *identity.Bundle
	// changed is closed and replaced with bundle.
	changed chan struct{}
}

func (s *service) set(bundle *identity.Bundle) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.bundle != bundle {
		close(s.changed)
		s.bundle, s.changed = bundle, make(chan struct{})
	}
}

// follow sends the whole state at once, and again whenever it differs. A caller that
// reads slowly holds up only its own stream, and skips to the latest state.
func follow(s *service, stream grpc.ServerStream, describe func(*identity.Bundle) proto.Message) error {
	for last := proto.Message(nil); ; {
		s.mu.Lock()
		bundle, changed := s.bundle, s.changed
		s.mu.Unlock()
		if next := describe(bundle); !proto.Equal(last, next) {
			if err := stream.SendMsg(next); err != nil {
				return err
			}
			last = next
		}
		select {
		case <-changed:
		case <-stream.Context().Done():
			return nil
		}
	}
}

func joinDER(certs []*x509.Certificate) (der []byte) {
	for _, cert := range certs {
		der = append(der, cert.Raw...)
	}
	return der
}

func trustDomain(bundle *identity.Bundle) string { return "spiffe://" + bundle.ID().TrustDomain }

func (s *service) FetchX509SVID(_ *workload.X509SVIDRequest, stream grpc.ServerStreamingServer[workload.X509SVIDResponse]) error {
	return follow(s, stream, func(b *identity.Bundle) proto.Message {
		key, _ := pem.Decode(b.KeyPEM())
		return &workload.X509SVIDResponse{Svids: []*workload.X509SVID{{
			SpiffeId: b.ID().String(), X509Svid: joinDER(b.Leaf().Chain), X509SvidKey: key.Bytes, Bundle: joinDER(b.Roots().Certificates()),
		}}}
	})
}

func (s *service) FetchX509Bundles(_ *workload.X509BundlesRequest, stream grpc.ServerStreamingServer[workload.X509BundlesResponse]) error {
	return follow(s, stream, func(b *identity.Bundle) proto.Message {
		return &workload.X509BundlesResponse{Bundles: map[string][]byte{trustDomain(b): joinDER(b.Roots().Certificates())}}
	})
}

// FetchJWTBundles sends an empty set of keys. Clients wait for a first message, and
// would retry an error for ever.
func (s *service) FetchJWTBundles(_ *workload.JWTBundlesRequest, stream grpc.ServerStreamingServer[workload.JWTBundlesResponse]) error {
	return follow(s, stream, func(b *identity.Bundle) proto.Message {
		return &workload.JWTBundlesResponse{Bundles: map[string][]byte{trustDomain(b): []byte(`{"keys":[]}`)}}
	})
}

const noJWTs = "Consul signs no JWTs, so this socket serves only X.509 SVIDs"

func (*service) FetchJWTSVID(context.Context, *workload.JWTSVIDRequest) (*workload.JWTSVIDResponse, error) {
	return nil, status.Error(codes.PermissionDenied, noJWTs)
}

func (*service) ValidateJWTSVID(context.Context, *workload.ValidateJWTSVIDRequest) (*workload.ValidateJWTSVIDResponse, error) {
	return nil, status.Error(codes.InvalidArgument, noJWTs)
}

// checkMetadata is the standard's guard against a program that was tricked into calling.
func checkMetadata(ctx context.Context) error {
	if !slices.Equal(metadata.ValueFromIncomingContext(ctx, "workload.spiffe.io"), []string{"true"}) {
		return status.Error(codes.InvalidArgument, `each call needs the metadata "workload.spiffe.io: true"`)
	}
	return nil
}

func (s *service) newServer() *grpc.Server {
	server := grpc.NewServer(append(serverLimits(),
		grpc.UnaryInterceptor(func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
			if err := checkMetadata(ctx); err != nil {
				return nil, err
			}
			return handle(ctx, request)
		}),
		grpc.StreamInterceptor(func(receiver any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, handle grpc.StreamHandler) error {
			if err := checkMetadata(stream.Context()); err != nil {
				return err
			}
			return handle(receiver, stream)
		}),
	)...)
	workload.RegisterSpiffeWorkloadAPIServer(server, s)
	return server
}

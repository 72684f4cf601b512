package plugin

import (
	"context"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"github.com/hashicorp/go-msgpack/v2/codec"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/test/bufconn"
	"google.golang.org/protobuf/testing/protocmp"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/driver"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/plugin/proto"
)

func TestMain(m *testing.M) {
	if LaunchedByNomad() {
		Serve() // see launch
		return
	}
	goleak.VerifyTestMain(m)
}

// fakeDriver reports each call's arguments, and answers from its fields.
type fakeDriver struct {
	calls chan []any

	err         error
	handle      driver.Handle
	exit        driver.Exit
	status      driver.TaskStatus
	fingerprint driver.Fingerprint
	event       driver.Event
	usage       driver.Usage
	exec        func(context.Context, driver.Session) (driver.Exit, error)
}

func (f *fakeDriver) called(args ...any) error {
	f.calls <- args
	return f.err
}

// oneThenSilence sends value, and closes the channel when ctx ends.
func oneThenSilence[T any](ctx context.Context, value T) <-chan T {
	values := make(chan T, 1)
	values <- value
	context.AfterFunc(ctx, func() { close(values) })
	return values
}

func (f *fakeDriver) Configure(p config.Plugin, mhz float64) { _ = f.called(p.Issuer, mhz) }
func (f *fakeDriver) Recover(handle driver.Handle) error     { return f.called(handle) }
func (f *fakeDriver) Destroy(id string, force bool) error    { return f.called(id, force) }
func (f *fakeDriver) Signal(id, signal string) error         { return f.called(id, signal) }

func (f *fakeDriver) Inspect(id string) (driver.TaskStatus, error) { return f.status, f.called(id) }

func (f *fakeDriver) Fingerprint(ctx context.Context) <-chan driver.Fingerprint {
	return oneThenSilence(ctx, f.fingerprint)
}

func (f *fakeDriver) Events(ctx context.Context) <-chan driver.Event {
	return oneThenSilence(ctx, f.event)
}

func (f *fakeDriver) Start(_ context.Context, spec driver.TaskSpec) (driver.Handle, error) {
	return f.handle, f.called(spec)
}

func (f *fakeDriver) Wait(_ context.Context, id string) (driver.Exit, error) {
	return f.exit, f.called(id)
}

func (f *fakeDriver) Stop(_ context.Context, id string, timeout time.Duration, signal string) error {
	return f.called(id, timeout, signal)
}

func (f *fakeDriver) Stats(ctx context.Context, id string, interval time.Duration) (<-chan driver.Usage, error) {
	return oneThenSilence(ctx, f.usage), f.called(id, interval)
}

func (f *fakeDriver) Exec(ctx context.Context, id string, session driver.Session) (driver.Exit, error) {
	_ = f.called(id, session.Command, session.TTY)
	return f.exec(ctx, session)
}

// nomadClient is the client's side of both services.
type nomadClient struct {
	proto.BasePluginClient
	proto.DriverClient
}

func serve(t *testing.T, fake *fakeDriver) nomadClient {
	t.Helper()
	fake.calls = make(chan []any, 16)
	listener, server := bufconn.Listen(1<<20), grpc.NewServer(grpc.WaitForHandlers(true))
	if err := (&services{driver: fake}).GRPCServer(nil, server); err != nil {
		t.Fatal(err)
	}
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	return dial(t, "passthrough:///plugin", grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
		return listener.DialContext(ctx)
	}))
}

func dial(t *testing.T, target string, options ...grpc.DialOption) nomadClient {
	t.Helper()
	conn := must(grpc.NewClient(target, append(options, grpc.WithTransportCredentials(insecure.NewCredentials()))...))(t)
	t.Cleanup(func() { _ = conn.Close() })
	return nomadClient{proto.NewBasePluginClient(conn), proto.NewDriverClient(conn)}
}

func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

func equal(t *testing.T, got, want any) {
	t.Helper()
	if diff := cmp.Diff(want, got, protocmp.Transform(), cmpopts.EquateComparable(netip.Addr{})); diff != "" {
		t.Errorf("(-want +got)\n%s", diff)
	}
}

func (f *fakeDriver) wantCall(t *testing.T, args ...any) {
	t.Helper()
	select {
	case got := <-f.calls:
		equal(t, got, args)
	default:
		t.Errorf("the driver was not called, want %v", args)
	}
}

type block = map[string]any

func msgpack(t *testing.T, value any) (encoded []byte) {
	t.Helper()
	if err := codec.NewEncoderBytes(&encoded, &codec.MsgpackHandle{WriteExt: true}).Encode(value); err != nil {
		t.Fatal(err)
	}
	return encoded
}

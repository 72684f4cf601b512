// Package plugin speaks Nomad's task driver protocol: the handshake, the two
// gRPC services and the configuration schemas. It translates to and from the
// plain types of package driver, and holds no state of its own.
package plugin

import (
	"context"
	"errors"
	"os"
	"os/signal"
	"runtime/debug"
	"strings"
	"syscall"
	"time"

	"github.com/hashicorp/go-hclog"
	goplugin "github.com/hashicorp/go-plugin"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/driver"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/plugin/proto"
)

const (
	apiVersion = "v0.1.0"

	protocolVersion = 2
	cookieKey       = "NOMAD_PLUGIN_MAGIC_COOKIE"
	cookieValue     = "e4327c2e01eabfd75a8a67adb114fb34a757d57eee7728d857a8cec6e91a7255"
)

// taskDriver is what the services need of a *driver.Driver.
type taskDriver interface {
	Configure(p config.Plugin, mhzPerCore float64)
	Fingerprint(ctx context.Context) <-chan driver.Fingerprint
	Events(ctx context.Context) <-chan driver.Event
	Start(ctx context.Context, spec driver.TaskSpec) (driver.Handle, error)
	Recover(handle driver.Handle) error
	Wait(ctx context.Context, id string) (driver.Exit, error)
	Stop(ctx context.Context, id string, timeout time.Duration, signal string) error
	Destroy(id string, force bool) error
	Signal(id, signal string) error
	Inspect(id string) (driver.TaskStatus, error)
	Stats(ctx context.Context, id string, interval time.Duration) (<-chan driver.Usage, error)
	Exec(ctx context.Context, id string, session driver.Session) (driver.Exit, error)
}

func serveConfig(d taskDriver, logger hclog.Logger) *goplugin.ServeConfig {
	return &goplugin.ServeConfig{
		HandshakeConfig: goplugin.HandshakeConfig{
			ProtocolVersion:  protocolVersion,
			MagicCookieKey:   cookieKey,
			MagicCookieValue: cookieValue,
		},
		// Nomad resolves plugin names on its own side, so one entry serves both.
		Plugins:    goplugin.PluginSet{"driver": &services{driver: d}},
		GRPCServer: goplugin.DefaultGRPCServer,
		Logger:     logger,
	}
}

type services struct {
	goplugin.NetRPCUnsupportedPlugin
	driver taskDriver
}

func (s *services) GRPCServer(_ *goplugin.GRPCBroker, server *grpc.Server) error {
	proto.RegisterBasePluginServer(server, &baseService{driver: s.driver})
	proto.RegisterDriverServer(server, &driverService{driver: s.driver})
	return nil
}

func (s *services) GRPCClient(context.Context, *goplugin.GRPCBroker, *grpc.ClientConn) (any, error) {
	return nil, errors.New("the client of this plugin is Nomad")
}

// failure turns any error into a status with our own code. Returned bare, an
// error that wraps a status from Consul would keep that one's code, and Nomad
// takes Unavailable for the death of the plugin.
func failure(code codes.Code, err error) error {
	if err == nil {
		return nil
	}
	result := status.New(code, wireText(err.Error()))
	if _, ok := errors.AsType[*driver.RecoverableError](err); ok {
		if marked, err := result.WithDetails(&proto.RecoverableError{Recoverable: true}); err == nil {
			result = marked
		}
	}
	return result.Err()
}

// wireText makes text fit for a protobuf string. One stray byte, as from a
// script's output, would otherwise fail the whole message.
func wireText(text string) string { return strings.ToValidUTF8(text, "\ufffd") }

// LaunchedByNomad reports whether the environment holds Nomad's handshake.
func LaunchedByNomad() bool { return os.Getenv(cookieKey) == cookieValue }

// Serve answers Nomad until it ends the plugin. Tasks keep running afterwards.
func Serve() {
	// Once Nomad's client has been killed, stderr is a broken pipe, and the next
	// log line would end this process. Ignoring the signal would pass to tasks.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)

	// The heap is small and mostly idle, so collecting sooner costs little.
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(50)
	}

	// Nomad reads JSON lines from stderr, and filters them by its own log level.
	logger := hclog.New(&hclog.LoggerOptions{Level: hclog.Debug, JSONFormat: true, Output: os.Stderr})
	d := driver.New(logger)
	defer d.Close()
	goplugin.Serve(serveConfig(d, logger))
}

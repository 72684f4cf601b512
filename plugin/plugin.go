// Package plugin speaks Nomad's task driver protocol: the handshake, the two
// gRPC services and the configuration schemas. It translates to and from the
// plain types of package driver, and holds no state of its own.
package plugin

import (
	"context"
	"errors"
	"time"

	"github.com/hashicorp/go-hclog"
	goplugin "github.com/hashicorp/go-plugin"
	"google.golang.org/grpc"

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

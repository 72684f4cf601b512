package plugin

import (
	"cmp"
	"context"
	"os"

	"google.golang.org/grpc/codes"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/version"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/plugin/proto"
)

// baseService is the service that every kind of Nomad plugin has.
type baseService struct {
	proto.UnimplementedBasePluginServer
	driver taskDriver
}

func (*baseService) PluginInfo(context.Context, *proto.PluginInfoRequest) (*proto.PluginInfoResponse, error) {
	return &proto.PluginInfoResponse{
		Type:              proto.PluginType_DRIVER,
		PluginApiVersions: []string{apiVersion},
		PluginVersion:     version.String(),
		Name:              nomad.DriverName,
	}, nil
}

func (*baseService) ConfigSchema(context.Context, *proto.ConfigSchemaRequest) (*proto.ConfigSchemaResponse, error) {
	return &proto.ConfigSchemaResponse{Spec: specOf(config.PluginSchema())}, nil
}

// SetConfig starts no work. Nomad also calls it in a short-lived process, only
// to validate, while an older plugin may still be serving the node's tasks.
func (s *baseService) SetConfig(_ context.Context, req *proto.SetConfigRequest) (*proto.SetConfigResponse, error) {
	raw, err := decodeBlock(req.GetMsgpackConfig())
	if err != nil {
		return nil, failure(codes.InvalidArgument, err)
	}
	settings, err := config.DecodePlugin(raw, os.Getenv)
	if err != nil {
		return nil, failure(codes.InvalidArgument, err)
	}
	s.driver.Configure(settings, mhzPerCore(req.GetNomadConfig().GetDriver().GetTopology()))
	return &proto.SetConfigResponse{}, nil
}

// mhzPerCore returns the mean speed that Nomad schedules by, or 0 before
// Nomad 1.7, which sends no topology.
func mhzPerCore(topology *proto.ClientTopology) float64 {
	cores := topology.GetCores()
	if len(cores) == 0 {
		return 0
	}
	var total uint64
	for _, core := range cores {
		total += cmp.Or(core.GetBaseSpeed(), core.GetMaxSpeed(), core.GetGuessSpeed())
	}
	return float64(cmp.Or(topology.GetOverrideTotalCompute(), total)) / float64(len(cores))
}

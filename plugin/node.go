package plugin

import (
	"context"
	"os"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/driver"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/plugin/proto"
)

// driverService is Nomad's Driver service. This file has the methods that
// concern the whole node.
type driverService struct {
	proto.UnimplementedDriverServer
	driver taskDriver
}

func (*driverService) TaskConfigSchema(context.Context, *proto.TaskConfigSchemaRequest) (*proto.TaskConfigSchemaResponse, error) {
	return &proto.TaskConfigSchemaResponse{Spec: specOf(config.TaskSchema())}, nil
}

func (*driverService) Capabilities(context.Context, *proto.CapabilitiesRequest) (*proto.CapabilitiesResponse, error) {
	return &proto.CapabilitiesResponse{Capabilities: capabilities(os.Geteuid() == 0)}, nil
}

func capabilities(root bool) *proto.DriverCapabilities {
	offered := &proto.DriverCapabilities{
		SendSignals:           true,
		Exec:                  true,
		NetworkIsolationModes: []proto.NetworkIsolationSpec_NetworkIsolationMode{proto.NetworkIsolationSpec_HOST, proto.NetworkIsolationSpec_GROUP},
		// Also where the client is not root, since our refusal gives the reason and Nomad's does not.
		MountConfigs: proto.DriverCapabilities_ANY_MOUNTS,
	}
	// For these two, Nomad's client makes bind mounts and changes owners.
	if root {
		offered.FsIsolation = proto.DriverCapabilities_UNVEIL
		offered.DynamicWorkloadUsers = true
	}
	return offered
}

func (s *driverService) Fingerprint(_ *proto.FingerprintRequest, stream grpc.ServerStreamingServer[proto.FingerprintResponse]) error {
	return forward(s.driver.Fingerprint(stream.Context()), stream, fingerprintMessage)
}

func fingerprintMessage(f driver.Fingerprint) *proto.FingerprintResponse {
	message := &proto.FingerprintResponse{
		Attributes:        map[string]*proto.Attribute{},
		Health:            proto.FingerprintResponse_UNHEALTHY,
		HealthDescription: wireText(f.Description),
	}
	if f.Healthy {
		message.Health = proto.FingerprintResponse_HEALTHY
	}
	for name, flag := range f.Flags {
		message.Attributes[name] = &proto.Attribute{Value: &proto.Attribute_BoolVal{BoolVal: flag}}
	}
	for name, label := range f.Labels {
		message.Attributes[name] = &proto.Attribute{Value: &proto.Attribute_StringVal{StringVal: wireText(label)}}
	}
	return message
}

func (s *driverService) TaskEvents(_ *proto.TaskEventsRequest, stream grpc.ServerStreamingServer[proto.DriverTaskEvent]) error {
	return forward(s.driver.Events(stream.Context()), stream, func(event driver.Event) *proto.DriverTaskEvent {
		return &proto.DriverTaskEvent{
			TaskId:    event.TaskID,
			AllocId:   event.AllocID,
			TaskName:  event.TaskName,
			Timestamp: timestamppb.New(event.Time),
			Message:   wireText(event.Message),
		}
	})
}

// forward sends each value until the driver closes the channel, which it does
// at the latest when the stream's context ends.
func forward[T, Message any](values <-chan T, stream grpc.ServerStreamingServer[Message], convert func(T) *Message) error {
	for value := range values {
		if err := stream.Send(convert(value)); err != nil {
			return err
		}
	}
	return nil
}

package plugin

import (
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/driver"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/plugin/proto"
)

func TestSetConfig(t *testing.T) {
	fake := &fakeDriver{}
	client := serve(t, fake)

	must(client.SetConfig(t.Context(), &proto.SetConfigRequest{}))(t)
	fake.wantCall(t, config.IssuerAgent, 0.0)

	topology := &proto.ClientTopology{Cores: []*proto.ClientTopologyCore{{BaseSpeed: 3000, MaxSpeed: 4000}, {GuessSpeed: 2000}}}
	request := &proto.SetConfigRequest{
		MsgpackConfig: msgpack(t, block{"issuer": "servers", "consul": block{"servers": []any{"127.0.0.1"}}, "other_release": nil}),
		NomadConfig:   &proto.NomadConfig{Driver: &proto.NomadDriverConfig{Topology: topology}},
	}
	must(client.SetConfig(t.Context(), request))(t)
	fake.wantCall(t, config.IssuerServers, 2500.0)

	topology.OverrideTotalCompute = 1000
	must(client.SetConfig(t.Context(), request))(t)
	fake.wantCall(t, config.IssuerServers, 500.0)

	for want, encoded := range map[string][]byte{
		"start_timeout: 60 has no unit": msgpack(t, block{"start_timeout": "60"}),
		"not a msgpack map":             msgpack(t, block{"issuer": "servers"})[:10],
	} {
		_, err := client.SetConfig(t.Context(), &proto.SetConfigRequest{MsgpackConfig: encoded})
		if err == nil || !strings.Contains(err.Error(), want) || len(fake.calls) > 0 {
			t.Errorf("got %v after %d calls to the driver, want %q and none", err, len(fake.calls), want)
		}
	}
}

func TestOnlyARootClientIsAskedForMountsAndDynamicUsers(t *testing.T) {
	for _, root := range []bool{true, false} {
		got := capabilities(root)
		equal(t, got.GetFsIsolation() == proto.DriverCapabilities_UNVEIL, root)
		equal(t, got.GetDynamicWorkloadUsers(), root)
		equal(t, got.GetMountConfigs(), proto.DriverCapabilities_ANY_MOUNTS)
	}
}

func TestFingerprint(t *testing.T) {
	for healthy, health := range map[bool]proto.FingerprintResponse_HealthState{
		true: proto.FingerprintResponse_HEALTHY, false: proto.FingerprintResponse_UNHEALTHY,
	} {
		client := serve(t, &fakeDriver{fingerprint: driver.Fingerprint{
			Healthy: healthy, Description: "why\xff",
			Flags: map[string]bool{"ready": healthy}, Labels: map[string]string{"issuer": "agent"},
		}})
		stream := must(client.Fingerprint(t.Context(), &proto.FingerprintRequest{}))(t)
		equal(t, must(stream.Recv())(t), &proto.FingerprintResponse{
			Health: health, HealthDescription: "why\ufffd",
			Attributes: map[string]*proto.Attribute{
				"ready":  {Value: &proto.Attribute_BoolVal{BoolVal: healthy}},
				"issuer": {Value: &proto.Attribute_StringVal{StringVal: "agent"}},
			},
		})
	}
}

func TestAnEventWithStrayBytesStillArrives(t *testing.T) {
	now := time.Now()
	client := serve(t, &fakeDriver{event: driver.Event{TaskID: "id", AllocID: "alloc", TaskName: "web", Time: now, Message: "said \xff"}})
	stream := must(client.TaskEvents(t.Context(), &proto.TaskEventsRequest{}))(t)
	equal(t, must(stream.Recv())(t), &proto.DriverTaskEvent{
		TaskId: "id", AllocId: "alloc", TaskName: "web", Timestamp: timestamppb.New(now), Message: "said \ufffd",
	})
}

package plugin

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/driver"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/plugin/proto"
)

func TestStartThenRecover(t *testing.T) {
	handle := driver.Handle{TaskID: "id", Version: 1, State: []byte("state")}
	fake := &fakeDriver{handle: handle}
	client := serve(t, fake)
	raw := block{"service": "web", "deliver": []any{block{"task": "db", "owner": "1", "change_mode": "noop"}}, "pkcs12": nil}
	env := map[string]string{"CONSUL_HTTP_TOKEN": "secret"}

	started := must(client.StartTask(t.Context(), &proto.StartTaskRequest{Task: &proto.TaskConfig{
		Id: "id", AllocId: "alloc", Name: "task", TaskGroupName: "group",
		Namespace: "ns", JobId: "job", ParentJobId: "parent", JobName: "job name",
		MsgpackDriverConfig: msgpack(t, raw), Env: env, User: "www",
		AllocDir: "/alloc", StdoutPath: "/out", StderrPath: "/err",
		Resources: &proto.Resources{
			AllocatedResources: &proto.AllocatedTaskResources{
				Cpu:      &proto.AllocatedCpuResources{CpuShares: 100},
				Memory:   &proto.AllocatedMemoryResources{MemoryMb: 10, MemoryMaxMb: 20},
				Networks: []*proto.NetworkResource{{Ip: "fd00::3"}},
			},
			Ports:          []*proto.PortMapping{{HostIp: "10.0.0.2"}, {HostIp: "10.0.0.2"}, {}},
			LinuxResources: &proto.LinuxResources{CpusetCpus: "0-1", CpusetCgroup: "/cgroup"},
		},
		NetworkIsolationSpec: &proto.NetworkIsolationSpec{Path: "/netns", HostsConfig: &proto.HostsConfig{Address: "172.26.64.1"}},
		Dns:                  &proto.DNSConfig{Servers: []string{"server"}, Searches: []string{"search"}, Options: []string{"option"}},
		Mounts:               []*proto.Mount{{TaskPath: "/mount", HostPath: "/host", Readonly: true, PropagationMode: "host-to-task"}},
		Devices:              []*proto.Device{{TaskPath: "/device"}},
	}}))(t)
	fake.wantCall(t, driver.TaskSpec{
		ID: "id", AllocID: "alloc", Name: "task", Group: "group",
		Namespace: "ns", JobID: "job", ParentJobID: "parent", JobName: "job name",
		Config: must(config.DecodeTask(raw))(t), Env: env, User: "www",
		AllocDir: "/alloc", StdoutPath: "/out", StderrPath: "/err",
		Resources:        driver.Resources{CPUShares: 100, MemoryMB: 10, MemoryMaxMB: 20, CPUSet: "0-1", CgroupPath: "/cgroup"},
		NetworkNamespace: "/netns",
		DNS:              &driver.DNS{Servers: []string{"server"}, Searches: []string{"search"}, Options: []string{"option"}},
		Mounts:           []string{"/mount"}, Devices: []string{"/device"},
		Volumes:   []driver.Volume{{Source: "/host", Destination: "/mount", ReadOnly: true, FollowHost: true}},
		Addresses: []netip.Addr{netip.MustParseAddr("172.26.64.1"), netip.MustParseAddr("10.0.0.2"), netip.MustParseAddr("fd00::3")},
	})
	equal(t, started.GetHandle(), &proto.TaskHandle{
		Version: 1, Config: &proto.TaskConfig{Id: "id"}, State: proto.TaskState_RUNNING, DriverState: []byte("state"),
	})

	must(client.RecoverTask(t.Context(), &proto.RecoverTaskRequest{Handle: started.GetHandle()}))(t)
	fake.wantCall(t, handle)
}

func TestHowAFailedStartTravels(t *testing.T) {
	fromConsul := fmt.Errorf("sign \xff: %w", status.Error(codes.Unavailable, "no leader"))
	for _, c := range []struct {
		raw         block
		err         error
		text        string
		recoverable bool
	}{
		{block{"service": "web"}, fromConsul, "no leader", false},
		{block{"service": "web"}, fmt.Errorf("start: %w", &driver.RecoverableError{Err: fromConsul}), "no leader", true},
		{block{"service": "a/b"}, nil, `service: "a/b" is not a service name`, false},
	} {
		_, err := serve(t, &fakeDriver{err: c.err}).StartTask(t.Context(),
			&proto.StartTaskRequest{Task: &proto.TaskConfig{MsgpackDriverConfig: msgpack(t, c.raw)}})
		got := status.Convert(err)
		if got.Code() == codes.Unavailable || !strings.Contains(got.Message(), c.text) {
			t.Errorf("got %v, want %q under any code but Unavailable", err, c.text)
		}
		want := []any{}
		if c.recoverable {
			want = append(want, &proto.RecoverableError{Recoverable: true})
		}
		equal(t, append([]any{}, got.Details()...), want)
	}
}

func TestCallsOnARunningTask(t *testing.T) {
	exit := driver.Exit{Code: 137, Signal: 9, OOMKilled: true, Err: errors.New("lost")}
	result := &proto.ExitResult{ExitCode: 137, Signal: 9, OomKilled: true}
	started, ended := time.Unix(1, 0), time.Unix(2, 0)
	fake := &fakeDriver{exit: exit, status: driver.TaskStatus{ID: "id", Name: "web", StartedAt: started, CompletedAt: ended, Exit: &exit}}
	client, ctx := serve(t, fake), t.Context()

	equal(t, must(client.WaitTask(ctx, &proto.WaitTaskRequest{TaskId: "id"}))(t), &proto.WaitTaskResponse{Result: result, Err: "lost"})
	fake.wantCall(t, "id")
	equal(t, must(client.InspectTask(ctx, &proto.InspectTaskRequest{TaskId: "id"}))(t).GetTask(), &proto.TaskStatus{
		Id: "id", Name: "web", State: proto.TaskState_EXITED, Result: result,
		StartedAt: timestamppb.New(started), CompletedAt: timestamppb.New(ended),
	})
	fake.wantCall(t, "id")
	must(client.SignalTask(ctx, &proto.SignalTaskRequest{TaskId: "id", Signal: "hup"}))(t)
	fake.wantCall(t, "id", "hup")
	must(client.StopTask(ctx, &proto.StopTaskRequest{TaskId: "id", Timeout: durationpb.New(time.Second), Signal: "SIGTERM"}))(t)
	fake.wantCall(t, "id", time.Second, "SIGTERM")
	must(client.DestroyTask(ctx, &proto.DestroyTaskRequest{TaskId: "id", Force: true}))(t)
	fake.wantCall(t, "id", true)
}

func TestTheDriversErrorsReachNomad(t *testing.T) {
	client, ctx := serve(t, &fakeDriver{err: status.Error(codes.Unavailable, "broken")}), t.Context()
	errorOf := func(_ any, err error) error { return err }
	for method, err := range map[string]error{
		"RecoverTask": errorOf(client.RecoverTask(ctx, &proto.RecoverTaskRequest{})),
		"WaitTask":    errorOf(client.WaitTask(ctx, &proto.WaitTaskRequest{})),
		"StopTask":    errorOf(client.StopTask(ctx, &proto.StopTaskRequest{})),
		"DestroyTask": errorOf(client.DestroyTask(ctx, &proto.DestroyTaskRequest{})),
		"SignalTask":  errorOf(client.SignalTask(ctx, &proto.SignalTaskRequest{})),
		"InspectTask": errorOf(client.InspectTask(ctx, &proto.InspectTaskRequest{})),
		"TaskStats":   errorOf(must(client.TaskStats(ctx, &proto.TaskStatsRequest{}))(t).Recv()),
	} {
		if status.Code(err) != codes.Unknown || !strings.Contains(err.Error(), "broken") {
			t.Errorf("%s: got %v", method, err)
		}
	}
}

func TestStats(t *testing.T) {
	now := time.Now()
	sample := func(usage driver.Usage) *proto.TaskResourceUsage {
		fake := &fakeDriver{usage: usage}
		request := &proto.TaskStatsRequest{TaskId: "id", CollectionInterval: durationpb.New(time.Minute)}
		stats := must(must(serve(t, fake).TaskStats(t.Context(), request))(t).Recv())(t).GetStats()
		fake.wantCall(t, "id", time.Minute)
		equal(t, stats.GetTimestamp(), timestamppb.New(now))
		return stats.GetAggResourceUsage()
	}
	// Nomad's client would crash on a part that is absent.
	equal(t, sample(driver.Usage{Time: now}), &proto.TaskResourceUsage{Cpu: &proto.CPUUsage{}, Memory: &proto.MemoryUsage{}})

	equal(t, sample(driver.Usage{
		Time:   now,
		CPU:    &driver.CPUUsage{Percent: 3, UserPercent: 2, SystemPercent: 1, MHz: 60},
		Memory: &driver.MemoryUsage{RSS: 1, Cache: 2, Swap: 3, Usage: 4},
	}), &proto.TaskResourceUsage{
		Cpu:    &proto.CPUUsage{Percent: 3, UserMode: 2, SystemMode: 1, TotalTicks: 60, MeasuredFields: []proto.CPUUsage_Fields{0, 1, 2, 5}},
		Memory: &proto.MemoryUsage{Rss: 1, Cache: 2, Swap: 3, Usage: 4, MeasuredFields: []proto.MemoryUsage_Fields{0, 1, 6, 5}},
	})
}

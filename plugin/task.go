package plugin

import (
	"context"
	"net/netip"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/driver"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/plugin/proto"
)

func (s *driverService) StartTask(ctx context.Context, req *proto.StartTaskRequest) (*proto.StartTaskResponse, error) {
	spec, err := taskSpec(req.GetTask())
	if err != nil {
		return nil, failure(codes.InvalidArgument, err)
	}
	handle, err := s.driver.Start(ctx, spec)
	if err != nil {
		return nil, failure(codes.Unknown, err)
	}
	// Nomad writes the handle to disk, so it gets the ID and none of the
	// environment, which may hold tokens.
	return &proto.StartTaskResponse{Handle: &proto.TaskHandle{
		Version:     int32(handle.Version),
		Config:      &proto.TaskConfig{Id: spec.ID},
		State:       proto.TaskState_RUNNING,
		DriverState: handle.State,
	}}, nil
}

func taskSpec(task *proto.TaskConfig) (driver.TaskSpec, error) {
	raw, err := decodeBlock(task.GetMsgpackDriverConfig())
	if err != nil {
		return driver.TaskSpec{}, err
	}
	settings, err := config.DecodeTask(raw)
	if err != nil {
		return driver.TaskSpec{}, err
	}
	allocated, linux := task.GetResources().GetAllocatedResources(), task.GetResources().GetLinuxResources()
	spec := driver.TaskSpec{
		ID:          task.GetId(),
		AllocID:     task.GetAllocId(),
		Name:        task.GetName(),
		Group:       task.GetTaskGroupName(),
		Namespace:   task.GetNamespace(),
		JobID:       task.GetJobId(),
		ParentJobID: task.GetParentJobId(),
		JobName:     task.GetJobName(),
		Config:      settings,
		Env:         task.GetEnv(),
		User:        task.GetUser(),
		AllocDir:    task.GetAllocDir(),
		StdoutPath:  task.GetStdoutPath(),
		StderrPath:  task.GetStderrPath(),
		Resources: driver.Resources{
			CPUShares:   allocated.GetCpu().GetCpuShares(),
			MemoryMB:    allocated.GetMemory().GetMemoryMb(),
			MemoryMaxMB: allocated.GetMemory().GetMemoryMaxMb(),
			CPUSet:      linux.GetCpusetCpus(),
			CgroupPath:  linux.GetCpusetCgroup(),
		},
		NetworkNamespace: task.GetNetworkIsolationSpec().GetPath(),
		Addresses:        addresses(task),
	}
	if dns := task.GetDns(); dns != nil {
		spec.DNS = &driver.DNS{Servers: dns.GetServers(), Searches: dns.GetSearches(), Options: dns.GetOptions()}
	}
	for _, mount := range task.GetMounts() {
		spec.Mounts = append(spec.Mounts, mount.GetTaskPath())
		spec.Volumes = append(spec.Volumes, driver.Volume{
			Source: mount.GetHostPath(), Destination: mount.GetTaskPath(), ReadOnly: mount.GetReadonly(),
			// A task can mount nothing, so to it these two are the same.
			FollowHost: mount.GetPropagationMode() == "host-to-task" || mount.GetPropagationMode() == "bidirectional",
		})
	}
	for _, device := range task.GetDevices() {
		spec.Devices = append(spec.Devices, device.GetTaskPath())
	}
	return spec, nil
}

// addresses lists those that Nomad says it gave the allocation.
func addresses(task *proto.TaskConfig) (list []netip.Addr) {
	texts := []string{task.GetNetworkIsolationSpec().GetHostsConfig().GetAddress()}
	for _, port := range task.GetResources().GetPorts() {
		texts = append(texts, port.GetHostIp())
	}
	for _, network := range task.GetResources().GetAllocatedResources().GetNetworks() {
		texts = append(texts, network.GetIp())
	}
	for _, text := range texts {
		if address, err := netip.ParseAddr(text); err == nil && !slices.Contains(list, address.Unmap()) {
			list = append(list, address.Unmap())
		}
	}
	return list
}

// RecoverTask reads only the ID from the handle's config. After a restart of
// Nomad's client, the task's own config block is no longer in it.
func (s *driverService) RecoverTask(_ context.Context, req *proto.RecoverTaskRequest) (*proto.RecoverTaskResponse, error) {
	handle := req.GetHandle()
	err := s.driver.Recover(driver.Handle{
		TaskID:  handle.GetConfig().GetId(),
		Version: int(handle.GetVersion()),
		State:   handle.GetDriverState(),
	})
	return &proto.RecoverTaskResponse{}, failure(codes.Unknown, err)
}

func (s *driverService) WaitTask(ctx context.Context, req *proto.WaitTaskRequest) (*proto.WaitTaskResponse, error) {
	exit, err := s.driver.Wait(ctx, req.GetTaskId())
	if err != nil {
		return nil, failure(codes.Unknown, err)
	}
	response := &proto.WaitTaskResponse{Result: exitResult(exit)}
	if exit.Err != nil {
		response.Err = wireText(exit.Err.Error())
	}
	return response, nil
}

func exitResult(exit driver.Exit) *proto.ExitResult {
	return &proto.ExitResult{ExitCode: int32(exit.Code), Signal: int32(exit.Signal), OomKilled: exit.OOMKilled}
}

func (s *driverService) StopTask(ctx context.Context, req *proto.StopTaskRequest) (*proto.StopTaskResponse, error) {
	err := s.driver.Stop(ctx, req.GetTaskId(), req.GetTimeout().AsDuration(), req.GetSignal())
	return &proto.StopTaskResponse{}, failure(codes.Unknown, err)
}

func (s *driverService) DestroyTask(_ context.Context, req *proto.DestroyTaskRequest) (*proto.DestroyTaskResponse, error) {
	return &proto.DestroyTaskResponse{}, failure(codes.Unknown, s.driver.Destroy(req.GetTaskId(), req.GetForce()))
}

func (s *driverService) SignalTask(_ context.Context, req *proto.SignalTaskRequest) (*proto.SignalTaskResponse, error) {
	return &proto.SignalTaskResponse{}, failure(codes.Unknown, s.driver.Signal(req.GetTaskId(), req.GetSignal()))
}

func (s *driverService) InspectTask(_ context.Context, req *proto.InspectTaskRequest) (*proto.InspectTaskResponse, error) {
	task, err := s.driver.Inspect(req.GetTaskId())
	if err != nil {
		return nil, failure(codes.Unknown, err)
	}
	message := &proto.TaskStatus{
		Id:          task.ID,
		Name:        task.Name,
		State:       proto.TaskState_RUNNING,
		StartedAt:   timestamppb.New(task.StartedAt),
		CompletedAt: timestamppb.New(task.CompletedAt),
	}
	if task.Exit != nil {
		message.State, message.Result = proto.TaskState_EXITED, exitResult(*task.Exit)
	}
	return &proto.InspectTaskResponse{Task: message}, nil
}

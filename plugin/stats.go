package plugin

import (
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/driver"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/plugin/proto"
)

func (s *driverService) TaskStats(req *proto.TaskStatsRequest, stream grpc.ServerStreamingServer[proto.TaskStatsResponse]) error {
	samples, err := s.driver.Stats(stream.Context(), req.GetTaskId(), req.GetCollectionInterval().AsDuration())
	if err != nil {
		return failure(codes.Unknown, err)
	}
	return forward(samples, stream, func(usage driver.Usage) *proto.TaskStatsResponse {
		return &proto.TaskStatsResponse{Stats: &proto.TaskStats{
			Id:               req.GetTaskId(),
			Timestamp:        timestamppb.New(usage.Time),
			AggResourceUsage: &proto.TaskResourceUsage{Cpu: cpuUsage(usage.CPU), Memory: memoryUsage(usage.Memory)},
		}}
	})
}

// cpuUsage and memoryUsage never return nil. Nomad shows only the fields that
// are listed as measured.
func cpuUsage(cpu *driver.CPUUsage) *proto.CPUUsage {
	if cpu == nil {
		return &proto.CPUUsage{}
	}
	return &proto.CPUUsage{
		SystemMode: cpu.SystemPercent,
		UserMode:   cpu.UserPercent,
		TotalTicks: cpu.MHz,
		Percent:    cpu.Percent,
		MeasuredFields: []proto.CPUUsage_Fields{
			proto.CPUUsage_SYSTEM_MODE, proto.CPUUsage_USER_MODE, proto.CPUUsage_TOTAL_TICKS, proto.CPUUsage_PERCENT,
		},
	}
}

func memoryUsage(memory *driver.MemoryUsage) *proto.MemoryUsage {
	if memory == nil {
		return &proto.MemoryUsage{}
	}
	return &proto.MemoryUsage{
		Rss:   memory.RSS,
		Cache: memory.Cache,
		Swap:  memory.Swap,
		Usage: memory.Usage,
		MeasuredFields: []proto.MemoryUsage_Fields{
			proto.MemoryUsage_RSS, proto.MemoryUsage_CACHE, proto.MemoryUsage_SWAP, proto.MemoryUsage_USAGE,
		},
	}
}

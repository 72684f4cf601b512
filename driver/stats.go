package driver

import (
	"context"
	"errors"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/cgroup"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/kernelfile"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const defaultStatsInterval = time.Second

// Stats sends a sample at once and then at each interval, until ctx or the task
// ends. The samples of a task with no process are empty.
func (d *Driver) Stats(ctx context.Context, id string, interval time.Duration) (<-chan Usage, error) {
	t, err := d.tasks.get(id)
	if err != nil {
		return nil, err
	}
	if interval <= 0 {
		interval = defaultStatsInterval
	}
	samples := make(chan Usage)
	meter := &meter{task: t, mhzPerCore: d.mhzPerCore}
	if meter.mhzPerCore == 0 {
		meter.mhzPerCore = hostMHz()
	}
	go func() {
		defer close(samples)
		defer meter.files.Close()
		for !t.ended() && wait.Send(ctx, samples, meter.sample()) && wait.Sleep(ctx, d.untilNextSample(interval)) {
		}
	}()
	return samples, nil
}

// untilNextSample has all tasks sampled on the same tick. It skips a tick that is too
// close for the kernel's coarse CPU times to give a rate.
func (d *Driver) untilNextSample(interval time.Duration) time.Duration {
	wait := d.ticker.Next(interval)
	if wait < interval/2 {
		wait += interval
	}
	return wait
}

// meter turns a task's running totals into rates.
type meter struct {
	task       *task
	mhzPerCore float64
	files      kernelfile.Reader

	previous   cgroup.Usage
	previousAt time.Time
}

func (m *meter) sample() Usage {
	now := time.Now()
	total, err := m.task.program.Usage(&m.files)
	if err != nil {
		if !errors.Is(err, errNoProcess) {
			m.task.logger.Debug("cannot measure the task", "error", err)
		}
		return Usage{Time: now}
	}

	var cpu CPUUsage
	if !m.previousAt.IsZero() {
		// Without a cgroup, the total falls when a process exits.
		percent := func(used time.Duration) float64 {
			return 100 * max(used, 0).Seconds() / now.Sub(m.previousAt).Seconds()
		}
		cpu.UserPercent, cpu.SystemPercent = percent(total.User-m.previous.User), percent(total.System-m.previous.System)
		cpu.Percent = cpu.UserPercent + cpu.SystemPercent
		cpu.MHz = cpu.Percent / 100 * m.mhzPerCore
	}
	m.previous, m.previousAt = total, now
	return Usage{Time: now, CPU: &cpu, Memory: &MemoryUsage{RSS: total.RSS, Cache: total.Cache, Swap: total.Swap, Usage: total.Total}}
}

// hostMHz is the speed of a core where Nomad, before 1.7, does not say. It is 0
// where the kernel does not either.
var hostMHz = sync.OnceValue(func() float64 {
	cores, _ := kernelfile.Read("/proc/cpuinfo")
	_, first, _ := strings.Cut(cores, "cpu MHz")
	line, _, _ := strings.Cut(first, "\n")
	mhz, _ := strconv.ParseFloat(strings.TrimLeft(line, "\t :"), 64)
	return mhz
})

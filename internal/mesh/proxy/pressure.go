package proxy

import (
	"bytes"
	"cmp"
	"io"
	"maps"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// fillRate is the fastest, in bytes a second, that sockets are expected to fill.
const fillRate = 2 << 30

// pressure keeps the task within its memory under cgroup v2, which charges it for the
// kernel's socket buffers. A stream whose reader has stopped holds a few hundred KiB
// there, and no cap on connections that allowed for that would be of any use. So near
// the limit the fullest connections are closed, rather than all with the process.
type pressure struct {
	// These are the cgroup's memory.current, memory.stat and memory.max.
	current, stat io.ReaderAt
	limit         int64
	// margin is kept free for what arrives between two measurements.
	margin int64
	wake   wait.Signal

	// measuring guards buffer and used, and holds every relay up while a measurement is due.
	measuring sync.Mutex
	buffer    [4 << 10]byte
	used      int64
	dueAt     atomic.Pointer[time.Time]

	mu       sync.Mutex
	carriers map[carrier]struct{}
}

// carrier is a relay, or one connection that carries HTTP.
type carrier interface {
	sockets() []*socket
	// shed closes it for want of memory.
	shed()
}

const outOfMemory = "its data is piling up, and the task is out of memory; give it more"

// watchMemory must come before the first connection. Without it s.pressure is nil,
// and its methods do nothing.
func (s *server) watchMemory(current, stat io.ReaderAt, limit int64) {
	s.pressure = &pressure{
		current: current, stat: stat, limit: limit, margin: min(limit/4, 16<<20), wake: wait.NewSignal(), carriers: map[carrier]struct{}{},
	}
	s.pressure.dueAt.Store(new(time.Now()))
	go s.pressure.run()
}

func (p *pressure) add(c carrier) {
	if p != nil {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.carriers[c] = struct{}{}
	}
}

func (p *pressure) remove(c carrier) {
	if p != nil {
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.carriers, c)
	}
}

func (p *pressure) untilDue() time.Duration { return time.Until(*p.dueAt.Load()) }

// notice says that data is moving. The relays take the measurements themselves, since a
// goroutine of its own would wait its turn behind them. An idle proxy measures nothing.
func (p *pressure) notice() {
	if p != nil {
		p.wake.Notify()
		p.measureIfDue()
	}
}

func (p *pressure) measureIfDue() {
	if p.untilDue() > 0 {
		return
	}
	p.measuring.Lock()
	defer p.measuring.Unlock()
	if p.untilDue() <= 0 {
		p.relieve()
	}
}

// run follows the buffers as they go on filling after the last read.
func (p *pressure) run() {
	for range p.wake {
		time.Sleep(p.untilDue())
		p.measureIfDue()
	}
}

func (p *pressure) relieve() {
	// memory.stat is exact, but costs the kernel far more.
	used, _ := strconv.ParseInt(string(p.read(p.current)), 10, 64)
	if used > p.limit-p.margin {
		var sockets int64
		// If the sockets hold little, it is the program that is near the limit.
		if used, sockets = p.measure(); used > p.limit-p.margin && sockets > p.margin/4 {
			p.free(min(used+p.margin-p.limit, sockets-p.margin/4))
		}
	}
	if used > p.used {
		p.wake.Notify()
	}
	p.used = used
	p.dueAt.Store(new(time.Now().Add(time.Duration(float64(max(p.limit-p.margin-used, p.margin)) / fillRate * float64(time.Second)))))
}

func (p *pressure) read(file io.ReaderAt) []byte {
	n, _ := file.ReadAt(p.buffer[:], 0) // it always ends in io.EOF
	return bytes.TrimSpace(p.buffer[:n])
}

// measure leaves out what the kernel can reclaim.
func (p *pressure) measure() (used, sockets int64) {
	for line := range bytes.Lines(p.read(p.stat)) {
		name, value, _ := bytes.Cut(bytes.TrimSpace(line), []byte(" "))
		size, _ := strconv.ParseInt(string(value), 10, 64)
		switch string(name) {
		case "sock":
			sockets, used = size, used+size
		case "anon", "shmem", "kernel_stack", "pagetables", "slab_unreclaimable":
			used += size
		}
	}
	return used, sockets
}

// free closes the fullest connections, but none that is keeping up.
func (p *pressure) free(excess int64) {
	p.mu.Lock()
	carriers := slices.Collect(maps.Keys(p.carriers))
	p.mu.Unlock()
	held := make(map[carrier]int64, len(carriers))
	for _, c := range carriers {
		for _, k := range c.sockets() {
			held[c] += k.kernelMemory()
		}
	}
	slices.SortFunc(carriers, func(a, b carrier) int { return cmp.Compare(held[b], held[a]) })
	for _, c := range carriers {
		if excess <= 0 || held[c] < 2*recordSize {
			return
		}
		for _, k := range c.sockets() {
			k.disconnect()
		}
		p.remove(c)
		excess -= held[c]
		c.shed()
	}
}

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

// backlog is how much a connection must hold to give way without being compared with the others.
const backlog = 8 * recordSize

// statBuffer has room for memory.stat.
type statBuffer [4 << 10]byte

var statBuffers = sync.Pool{New: func() any { return new(statBuffer) }}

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

	// measuring guards used, and holds every relay up while a measurement is due.
	measuring sync.Mutex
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

// remove reports whether c was still there.
func (p *pressure) remove(c carrier) bool {
	if p == nil {
		return false
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	_, found := p.carriers[c]
	delete(p.carriers, c)
	return found
}

func (p *pressure) untilDue() time.Duration { return time.Until(*p.dueAt.Load()) }

// notice says that data is moving on c, which is nil during a handshake. The relays take the measurements
// themselves, since a goroutine of its own would wait its turn behind them. An idle proxy measures nothing.
func (p *pressure) notice(c carrier) {
	if p != nil {
		p.wake.Notify()
		p.measureIfDue(c)
	}
}

func (p *pressure) measureIfDue(c carrier) {
	if p.untilDue() > 0 {
		return
	}
	if !p.measuring.TryLock() {
		p.giveWay(c)
		p.measuring.Lock()
	}
	defer p.measuring.Unlock()
	if p.untilDue() <= 0 {
		p.relieve()
	}
}

// giveWay closes c if it has a backlog and half the margin is gone. A goroutine that is preempted
// while it measures goes on only after every other has had its turn, and the buffers fill meanwhile.
func (p *pressure) giveWay(c carrier) {
	if c == nil || kernelMemory(c) < backlog {
		return
	}
	if _, excess := p.over(p.limit - p.margin/2); excess > 0 {
		p.shed(c)
	}
}

// run follows the buffers as they go on filling after the last read.
func (p *pressure) run() {
	for range p.wake {
		time.Sleep(p.untilDue())
		p.measureIfDue(nil)
	}
}

func (p *pressure) relieve() {
	used, excess := p.over(p.limit - p.margin)
	if excess > 0 {
		p.free(excess)
	}
	if used > p.used {
		p.wake.Notify()
	}
	p.used = used
	p.dueAt.Store(new(time.Now().Add(time.Duration(float64(max(p.limit-p.margin-used, p.margin)) / fillRate * float64(time.Second)))))
}

// over returns the memory in use. If excess is positive, the sockets should give up that much of what is over threshold.
func (p *pressure) over(threshold int64) (used, excess int64) {
	buffer := statBuffers.Get().(*statBuffer)
	defer statBuffers.Put(buffer)
	if used = p.total(buffer); used <= threshold {
		return used, 0
	}
	used, sockets := p.measure(buffer)
	// If the sockets hold little, it is the program that is near the limit.
	return used, min(used-threshold, sockets-p.margin/4)
}

func (b *statBuffer) read(file io.ReaderAt) []byte {
	n, _ := file.ReadAt(b[:], 0) // it always ends in io.EOF
	return bytes.TrimSpace(b[:n])
}

// total includes what the kernel can reclaim, but costs it far less than measure.
func (p *pressure) total(buffer *statBuffer) int64 {
	used, _ := strconv.ParseInt(string(buffer.read(p.current)), 10, 64)
	return used
}

// measure leaves out what the kernel can reclaim.
func (p *pressure) measure(buffer *statBuffer) (used, sockets int64) {
	for line := range bytes.Lines(buffer.read(p.stat)) {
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
		held[c] = kernelMemory(c)
	}
	slices.SortFunc(carriers, func(a, b carrier) int { return cmp.Compare(held[b], held[a]) })
	for _, c := range carriers {
		if excess <= 0 || held[c] < 2*recordSize {
			return
		}
		p.shed(c)
		excess -= held[c]
	}
}

func (p *pressure) shed(c carrier) {
	if p.remove(c) {
		for _, k := range c.sockets() {
			k.disconnect()
		}
		c.shed()
	}
}

func kernelMemory(c carrier) (held int64) {
	for _, k := range c.sockets() {
		held += k.kernelMemory()
	}
	return held
}

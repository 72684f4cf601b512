package proxy

import "time"

const (
	maxSnapshot = 16 << 20

	// baseMemory is what a proxy needs with no connection, and connectionMemory what
	// each adds once it has carried data.
	baseMemory       = 6 << 20
	connectionMemory = 48 << 10
	// stalledMemory is about what the kernel holds for a stream whose reader has stopped.
	// Under cgroup v2 that is charged to the task.
	stalledMemory = 256 << 10

	// defaultConnectTimeout is Consul's.
	defaultConnectTimeout = 5 * time.Second
)

// limits keep a proxy within its memory.
type limits struct {
	goMemory    int64
	connections int
	// stalled is how many streams may be blocked before new connections are refused.
	stalled int
	// waiting is how many callers may be yet to start a handshake.
	waiting, handshakes int
	largeBuffers        int
	// receiveBuffer is the kernel's for each socket, or 0 to let the kernel choose.
	receiveBuffer int

	handshakeTimeout time.Duration
	// halfClosedTimeout is how long a connection may be silent once one side has ended.
	halfClosedTimeout time.Duration
}

func limitsFor(memory int64, descriptors uint64) limits {
	l := limits{
		goMemory:         memory * 3 / 4,
		connections:      max(int((memory-baseMemory)/connectionMemory), 16),
		stalled:          max(int(memory/2/stalledMemory), 8),
		largeBuffers:     max(int(memory/16/largeBuffer), 4),
		handshakeTimeout: 10 * time.Second, halfClosedTimeout: 5 * time.Minute,
	}
	// A connection takes two descriptors, and as many callers again may be waiting.
	l.connections = int(min(uint64(l.connections), descriptors/4))
	l.waiting, l.handshakes = l.connections, max(l.connections/8, 16)
	if memory < 64<<20 {
		l.receiveBuffer = max(int(memory/128), 128<<10)
	}
	return l
}

package proxy

import (
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/forward"
)

const (
	maxSnapshot = 16 << 20

	// smallProxy holds smallConnections with nothing to spare when all of them carry bulk
	// data. Each connection beyond those gets twice connectionMemory, to leave room.
	smallProxy, smallConnections = 16 << 20, 208
	connectionMemory             = 64 << 10
	// untouched is what Go's runtime counts against its limit and never uses.
	untouched = 2 << 20

	// maxHeaders is a little more than Envoy's. minWindow is the one that HTTP/2 starts with.
	maxHeaders, minWindow = 64 << 10, 64 << 10

	// defaultConnectTimeout is Consul's.
	defaultConnectTimeout = 5 * time.Second
)

// limits keep a proxy within its memory.
type limits struct {
	// goMemory is what the collector aims for, and liveMemory what it may find in use.
	goMemory, liveMemory int64
	connections          int
	// waiting is how many callers may be yet to start a handshake.
	waiting, handshakes int
	// bufferMemory is for the relays' buffers, apart from small ones.
	bufferMemory int64
	// requests is how many HTTP requests may be under way, and window the bytes that one
	// HTTP/2 stream may have waiting in each direction.
	requests, window int
	// receiveBuffer is the kernel's for each socket, or 0 to let the kernel choose.
	receiveBuffer int

	handshakeTimeout time.Duration
	// halfClosedTimeout is how long a connection may be silent once one side has ended.
	halfClosedTimeout time.Duration
	// switchTimeout is how long a connection is still carried as TCP once its service speaks HTTP.
	switchTimeout time.Duration
}

func limitsFor(memory int64, socketsCharged bool, descriptors uint64) limits {
	extra := memory - smallProxy
	l := limits{
		goMemory:         memory*3/4 + untouched,
		liveMemory:       max(memory*5/8-untouched, 4<<20),
		connections:      max(smallConnections+int(min(extra/connectionMemory, extra/connectionMemory/2)), 16),
		bufferMemory:     memory / 24,
		handshakeTimeout: 10 * time.Second, halfClosedTimeout: 5 * time.Minute, switchTimeout: time.Minute,
	}
	// A connection takes two descriptors, and as many callers again may be waiting.
	l.connections = int(min(uint64(l.connections), descriptors/4))
	l.waiting, l.handshakes = l.connections, max(l.connections/8, 16)
	l.requests, l.window = l.connections, int(min(max(memory/512, minWindow), 1<<20))
	if socketsCharged && memory < 64<<20 {
		l.receiveBuffer = max(int(memory/128), 128<<10)
	}
	return l
}

// http has room for more streams than the proxy takes, so that a client is refused and does not queue.
func (l limits) http() forward.Limits {
	return forward.Limits{HeaderBytes: maxHeaders, Streams: 2 * l.requests, Window: l.window}
}

// strangers is for callers that no intention allows.
func strangers() forward.Limits {
	return forward.Limits{HeaderBytes: 16 << 10, Streams: maxExposedRequests, Window: minWindow, Timeout: strangerTimeout}
}

package proxy

import (
	"errors"
	"io"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// stream is one side of a relay.
type stream interface {
	io.WriteCloser
	CloseWrite() error
	// readNow returns EAGAIN where Read would wait.
	readNow([]byte) (int, error)
	abort()
	// base returns the socket beneath it.
	base() *socket
}

// relay joins two streams until both directions have ended.
type relay struct {
	server        *server
	plain, secure stream
	// name says who calls whom.
	name     string
	counters *counters
	done     func()

	broken atomic.Bool
	ended  atomic.Int32
	// silence is set once one direction has ended. An open connection has no timer.
	silence atomic.Pointer[time.Timer]
}

// The collector lets garbage grow as large as the memory in use. With many connections that
// is megabytes, and halving it costs little, since a relay makes next to none.
const manyConnections = 128

var collectSooner = sync.OnceFunc(func() { debug.SetGCPercent(50) })

// relay returns at once, so that the stack that a handshake has grown is freed.
func (s *server) relay(name string, plain, secure stream, c *counters, done func()) {
	r := &relay{server: s, plain: plain, secure: secure, name: name, counters: c, done: done}
	if s.pressure.add(r); s.open.Load() > manyConnections {
		collectSooner()
	}
	s.work.Go(func() { r.forward(secure, plain, &c.sent) })
	s.work.Go(func() { r.forward(plain, secure, &c.received) })
}

func (r *relay) abort() {
	r.plain.abort()
	r.secure.abort()
}

func (r *relay) sockets() []*socket { return []*socket{r.plain.base(), r.secure.base()} }

func (r *relay) shed() {
	go r.abort()
	r.counters.overLimit.Add(1)
	r.server.log.printf("closed %s: %s", r.name, outOfMemory)
}

func (r *relay) forward(to, from stream, count *atomic.Uint64) {
	readErr, writeErr := r.copy(to, from, count)
	if errors.Is(readErr, io.EOF) {
		// A reset is reported once, and reads as an ordinary end if a write got it first.
		if readErr = nil; !r.broken.Load() {
			writeErr = to.CloseWrite()
		}
	}
	switch {
	case writeErr != nil:
		// The other direction still passes on what that peer had sent, such as a refusal.
		r.broken.Store(true)
	case readErr != nil || r.broken.Load():
		to.base().flush()
		r.abort()
	}
	if r.ended.Add(1) == 1 {
		timer := time.AfterFunc(r.server.limits.halfClosedTimeout, r.abort)
		if r.silence.Store(timer); r.ended.Load() == 2 {
			timer.Stop()
		}
		return
	}
	if timer := r.silence.Load(); timer != nil {
		timer.Stop()
	}
	if r.broken.Load() {
		from.base().flush()
		r.abort()
	}
	_, _ = r.plain.Close(), r.secure.Close() // both have said all that they will
	r.server.pressure.remove(r)
	r.done()
}

// copy holds a buffer only while it has data to pass on.
func (r *relay) copy(to, from stream, count *atomic.Uint64) (readErr, writeErr error) {
	for full := false; ; {
		buffer := r.server.buffers.borrow(full)
		n, err := fill(from, buffer.data)
		if full = n == len(buffer.data); n > 0 {
			r.server.pressure.notice(r)
			_, writeErr = to.Write(buffer.data[:n])
		}
		if buffer.giveBack(); writeErr != nil {
			return nil, writeErr
		}
		count.Add(uint64(n))
		if timer := r.silence.Load(); timer != nil && n > 0 {
			timer.Reset(r.server.limits.halfClosedTimeout)
		}
		if err != nil && !errors.Is(err, unix.EAGAIN) {
			return err, nil
		}
		// After a full buffer, crypto/tls may hold more than the socket shows.
		if !full {
			from.base().awaitData()
		}
	}
}

// fill reads on for as long as whole records arrive.
func fill(from stream, buffer []byte) (total int, err error) {
	for n := recordSize; n >= recordSize && total < len(buffer) && err == nil; total += n {
		n, err = from.readNow(buffer[total:])
	}
	return total, err
}

package proxy

import (
	"crypto/tls"
	"errors"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// Each direction has a small buffer, and borrows a large one while it is busy.
	smallBuffer = 2 << 10
	// largeBuffer makes records that a peer's crypto/tls reads into 16 KiB, and not 32.
	largeBuffer = 15 << 10
	loanTime    = time.Second
)

// stream is one side of a relay.
type stream interface {
	io.ReadWriteCloser
	CloseWrite() error
	SetReadDeadline(time.Time) error
	abort()
	// base returns the socket beneath it.
	base() *socket
}

// secured is a stream with TLS.
type secured struct {
	*tls.Conn

	socket *socket
}

func (s secured) handshake() error {
	s.socket.records = &recordReader{}
	err := s.Handshake()
	s.socket.records.established, s.socket.records.total = true, 0
	return err
}

func (s secured) Close() error  { return s.socket.Close() } // CloseWrite has told the peer
func (s secured) base() *socket { return s.socket }
func (s secured) abort()        { s.socket.abort() }

// buffers lends a bounded number of large buffers.
type buffers struct {
	limit int64
	lent  atomic.Int64
	pool  sync.Pool
}

// borrow returns nil if all are lent.
func (b *buffers) borrow() *[largeBuffer]byte {
	if b.lent.Add(1) > b.limit {
		b.lent.Add(-1)
		return nil
	}
	if buffer, ok := b.pool.Get().(*[largeBuffer]byte); ok {
		return buffer
	}
	return new([largeBuffer]byte)
}

func (b *buffers) giveBack(buffer *[largeBuffer]byte) {
	if buffer != nil {
		b.pool.Put(buffer)
		b.lent.Add(-1)
	}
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

// relay returns at once, so that the stack that a handshake has grown is freed.
func (s *server) relay(name string, plain, secure stream, c *counters, done func()) {
	r := &relay{server: s, plain: plain, secure: secure, name: name, counters: c, done: done}
	s.pressure.add(r)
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

func (r *relay) copy(to, from stream, count *atomic.Uint64) (readErr, writeErr error) {
	small := make([]byte, smallBuffer)
	var large *[largeBuffer]byte
	defer func() { r.server.buffers.giveBack(large) }()
	for buffer := small; ; {
		n, err := from.Read(buffer)
		if n > 0 {
			r.server.pressure.notice()
			if _, err := to.Write(buffer[:n]); err != nil {
				return nil, err
			}
			count.Add(uint64(n))
			if timer := r.silence.Load(); timer != nil {
				timer.Reset(r.server.limits.halfClosedTimeout)
			}
		}
		// Setting a deadline fails only for a closed socket, which the next read reports.
		switch {
		case large != nil && errors.Is(err, os.ErrDeadlineExceeded):
			r.server.buffers.giveBack(large)
			large, buffer = nil, small
			_ = from.SetReadDeadline(time.Time{})
		case err != nil:
			return err, nil
		case large == nil && n == len(small):
			if large = r.server.buffers.borrow(); large != nil {
				buffer = large[:]
				_ = from.SetReadDeadline(time.Now().Add(loanTime))
			}
		}
	}
}

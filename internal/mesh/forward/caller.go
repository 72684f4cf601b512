package forward

import (
	"bufio"
	"errors"
	"io"
	"net"
	"net/http"
	"sync"
	"time"
)

// After its last response, a caller's connection is read for this long, or until it has
// been silent. To close it with an upload unread would reset it, and lose that response.
const lingerTime, lingerSilence = 30 * time.Second, 5 * time.Second

// callerConn is a connection as net/http's server sees it.
type callerConn struct {
	conn        Conn
	side        Side
	handle      func(*Exchange)
	headerBytes int
	// listed is guarded by the server's mu.
	listed bool

	mu sync.Mutex
	// unused means that nothing has been handled or written since the last HTTP/1 response.
	unused bool
	http1  bool
	// muted has writes dropped.
	muted  bool
	closed bool
}

func (c *callerConn) LocalAddr() net.Addr               { return c.conn.LocalAddr() }
func (c *callerConn) RemoteAddr() net.Addr              { return c.conn.RemoteAddr() }
func (c *callerConn) SetDeadline(t time.Time) error     { return c.conn.SetReadDeadline(t) }
func (c *callerConn) SetReadDeadline(t time.Time) error { return c.conn.SetReadDeadline(t) }
func (*callerConn) SetWriteDeadline(time.Time) error    { return nil }

func (c *callerConn) Read(data []byte) (int, error) {
	n, err := c.conn.Read(data)
	if errors.Is(err, io.EOF) {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.unused = false // no request is on its way
	}
	return n, err
}

func (c *callerConn) Write(data []byte) (int, error) {
	c.mu.Lock()
	muted, closed := c.muted, c.closed
	c.unused = false
	c.mu.Unlock()
	switch {
	case closed:
		return 0, net.ErrClosed
	case muted:
		return len(data), nil
	}
	return c.conn.Write(data)
}

func (c *callerConn) mute(muted bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.muted = muted
}

// beginRequest reports whether the connection is still open.
func (c *callerConn) beginRequest(http1 bool) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.unused, c.http1 = false, http1
	return !c.closed
}

// endRequest reports whether the connection speaks HTTP/1.
func (c *callerConn) endRequest() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.unused = c.http1
	return c.http1
}

func (c *callerConn) closeIfUnused() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.unused && c.closeLocked()
}

// Close does not wait, since the server calls it under its own lock.
func (c *callerConn) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closeLocked()
	return nil
}

func (c *callerConn) closeLocked() (wasOpen bool) {
	if wasOpen, c.closed = !c.closed, true; wasOpen && c.unused {
		go c.dismiss()
	} else if wasOpen {
		go c.linger()
	}
	return wasOpen
}

// dismiss answers a request that may be on its way from another proxy, as HTTP has it for
// an idle connection. A program's own client copes better with a plain close.
func (c *callerConn) dismiss() {
	defer time.AfterFunc(lingerSilence, c.conn.Abort).Stop()
	defer c.conn.Close()
	reply := http.Response{StatusCode: http.StatusRequestTimeout, ProtoMajor: 1, ProtoMinor: 1, Close: true, Header: http.Header{}}
	c.side.markUndelivered(reply.Header, "it has closed the idle connection")
	writer := bufio.NewWriter(c.conn)
	if c.side.Identity != "" && reply.Write(writer) == nil && writer.Flush() == nil {
		c.conn.Flush()
	}
}

func (c *callerConn) linger() {
	defer c.conn.Close()
	timer := time.AfterFunc(lingerSilence, func() { _ = c.conn.Close() })
	defer timer.Stop()
	if c.conn.CloseWrite() != nil || c.conn.SetReadDeadline(time.Now().Add(lingerTime)) != nil {
		return
	}
	var buffer copyBuffer
	defer buffer.release()
	for n, err := 0, error(nil); err == nil; timer.Reset(lingerSilence) {
		n, err = c.conn.Read(buffer.after(n))
	}
}

package forward

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"net/http"
	"strings"
	"syscall"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const (
	// uploadSilence is how long an upload may pause once its response has ended.
	uploadSilence = 2 * time.Second
	// resetDelay is how long after its FIN a peer's reset may come.
	resetDelay = 20 * time.Millisecond
)

// http1Conn carries one request at a time to the next hop.
type http1Conn struct {
	conn Conn
	// limited lies beneath reader, and bounds the head of a response.
	limited io.LimitedReader
	reader  *bufio.Reader
	writer  *bufio.Writer
	// usedAt is zero for a new connection.
	usedAt time.Time
}

// sendHTTP1 gives a program each request that is not safe on a new connection. A program
// may close an idle one just as we write to it, and then nothing shows for certain whether
// it has acted on the request. Another proxy says so when it has not.
func (p *Pool) sendHTTP1(x *Exchange, mayReuse bool) (*Response, *Failure) {
	c := p.takeIdle()
	if c != nil && (!mayReuse || p.Identity == "" && !x.isSafe()) {
		_ = c.conn.Close() // or a program that serves one connection at a time would wait on it
		c = nil
	}
	if c == nil {
		conn, err := p.Dial(x.ctx, false)
		if err != nil {
			return nil, p.unreachable(x, err)
		}
		c = &http1Conn{conn: conn, limited: io.LimitedReader{R: conn}, writer: bufio.NewWriter(conn)}
		c.reader = bufio.NewReader(&c.limited)
	}
	return c.roundTrip(p, x)
}

// roundTrip reads while it writes, and goes on reading if the write fails, since a server
// may refuse an upload and close.
func (c *http1Conn) roundTrip(p *Pool, x *Exchange) (*Response, *Failure) {
	stop := context.AfterFunc(x.ctx, c.conn.Abort)
	request, body := x.outgoing()
	written := make(chan error, 1)
	if body == nil {
		written <- c.write(request)
	} else {
		body.flush = c.writer.Flush
		go func() { written <- c.write(request) }()
	}
	end := func(keep bool) {
		if body != nil {
			_ = body.Close()
		}
		if stop() && keep {
			p.putIdle(c)
		} else {
			_ = c.conn.Close()
		}
	}

	c.limited.N = int64(p.Client.limits.HeaderBytes)
	if _, err := c.reader.Peek(1); err != nil {
		failure := p.unanswered(x, err)
		if !c.usedAt.IsZero() && x.isSafe() && x.ctx.Err() == nil && c.closedUnread(err) {
			failure.Undelivered, failure.stale = true, true
		}
		end(false)
		return nil, failure
	}
	head, err := c.readHead(x, request, p.Client.limits.HeaderBytes) //nolint:bodyclose // Close would read all of it
	if err != nil {
		end(false)
		return nil, p.unanswered(x, err)
	}
	r := &Response{head: head, bodyHasBegun: head.ContentLength > 0 && c.reader.Buffered() > 0}
	if head.StatusCode == http.StatusSwitchingProtocols && x.websocket && isWebSocket(head.Header) {
		r.tunnel = c
	}
	r.release = func(whole bool) {
		whole = whole && x.awaitUpload(written, head.StatusCode)
		// A program that has left a body unread would take it for the next caller's request.
		end(whole && !head.Close && !request.Close && c.reader.Buffered() == 0 && (body == nil || p.Identity != ""))
	}
	return r, nil
}

func (c *http1Conn) write(request *http.Request) error {
	// Given the bufio.Writer itself, net/http would read the body into its buffer, which
	// could then not be flushed while the caller pauses.
	writer := struct {
		io.Writer
		io.ByteWriter
	}{c.writer, c.writer}
	if err := request.Write(writer); err != nil {
		return err
	}
	return c.writer.Flush()
}

// closedUnread reports whether the kernel says that the peer closed with the request unread.
func (c *http1Conn) closedUnread(err error) bool {
	return errors.Is(err, syscall.ECONNRESET) || wait.Poll(resetDelay, c.conn.WasReset)
}

func (c *http1Conn) readHead(x *Exchange, request *http.Request, limit int) (*http.Response, error) {
	for ; ; c.limited.N = int64(limit) {
		head, err := http.ReadResponse(c.reader, request)
		switch {
		case err != nil && c.limited.N <= 0:
			return nil, fmt.Errorf("its headers are longer than %d KiB", limit>>10)
		case err != nil:
			return nil, withoutPeersText(err)
		case head.StatusCode/100 != 1 || head.StatusCode == http.StatusSwitchingProtocols:
			c.limited.N = math.MaxInt64
			return head, nil
		}
		x.inform(head.StatusCode, head.Header)
	}
}

// withoutPeersText keeps a malformed response, which net/http quotes, out of logs and replies.
func withoutPeersText(err error) error {
	if _, isNetwork := errors.AsType[*net.OpError](err); isNetwork || errors.Is(err, io.ErrUnexpectedEOF) {
		return err
	}
	return errors.New("its answer is not valid HTTP/1.1; check the service's protocol")
}

// awaitUpload reports whether all of the request has been written. A server may answer
// first and read afterwards, so only an error or a redirect ends an upload.
func (x *Exchange) awaitUpload(written <-chan error, status int) bool {
	select {
	case err := <-written:
		return err == nil
	default:
	}
	if !x.upload.stopKeeping() && status >= http.StatusMultipleChoices || x.write(nil, true) != nil {
		return false
	}
	for x.silence() < uploadSilence {
		select {
		case err := <-written:
			return err == nil
		case <-x.ctx.Done():
			return false
		case <-time.After(uploadSilence - x.silence()):
		}
	}
	return false
}

func isRefusedCertificate(err error) bool {
	alert, ok := errors.AsType[*net.OpError](err)
	return ok && alert.Op == "remote error" && strings.Contains(alert.Err.Error(), "certificate")
}

package forward

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net/http"
	"time"
)

// halfClosedTimeout is how long a WebSocket may be silent once one side has ended.
const halfClosedTimeout = 5 * time.Minute

// carryWebSocket joins the two connections until both directions have ended.
func (x *Exchange) carryWebSocket(next *http1Conn) *Failure {
	x.stopWatching()
	x.unlessEnded(func() {
		if x.requestTimer != nil {
			x.requestTimer.Stop() // the response is whole
		}
	})
	x.w.Header().Set("Connection", "Upgrade")
	x.w.Header().Set("Upgrade", "websocket")
	x.writeHeader(http.StatusSwitchingProtocols)
	_, buffered, err := http.NewResponseController(x.w).Hijack()
	if err != nil {
		return errCallerGone
	}
	caller := x.caller.conn
	defer caller.Close()
	defer context.AfterFunc(x.ctx, caller.Abort)()

	sent := make(chan struct{})
	go func() {
		defer close(sent)
		x.pipe(next.conn, caller, buffered.Reader)
	}()
	x.pipe(caller, next.conn, next.reader)
	<-sent
	if why := x.Cancelled(); why != nil {
		if caller.Abort(); why != errCallerGone {
			return why
		}
	}
	return nil
}

// pipe starts with what was read along with the head of the request or the response.
func (x *Exchange) pipe(to, from Conn, buffered *bufio.Reader) {
	reader := io.MultiReader(io.LimitReader(buffered, int64(buffered.Buffered())), from)
	var buffer copyBuffer
	defer buffer.release()
	for n := 0; ; {
		var err error
		space := buffer.after(n)
		if n, err = reader.Read(space); n > 0 {
			x.moved()
			x.writers.Add(1)
			_, writeErr := to.Write(space[:n])
			if x.writers.Add(-1); writeErr != nil {
				break // the other direction still passes on what that peer had sent
			}
		}
		if errors.Is(err, io.EOF) && to.CloseWrite() == nil {
			break
		} else if err != nil {
			to.Flush()
			x.cancel(errCallerGone)
			return
		}
	}
	x.limitSilence(halfClosedTimeout)
}

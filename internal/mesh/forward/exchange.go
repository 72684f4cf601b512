package forward

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/httprule"
)

// cancelGrace is how long a caller has to take the last words of a request that was cut.
const cancelGrace = time.Second

// Exchange is one request and its response. Cancel, Cancelled, Stalled, Elapsed and HasBody
// are safe for concurrent use, and the other methods belong to the handler.
type Exchange struct {
	// Request is set by Prepare, and is exactly what Send sends. The handler may change it
	// in between.
	Request httprule.Request
	// HTTP2 has the request sent on in that version. A WebSocket always goes in HTTP/1.1.
	HTTP2 bool
	// LastOnConnection tells an HTTP/1 server to read nothing after this request.
	LastOnConnection bool

	w      http.ResponseWriter
	r      *http.Request
	caller *callerConn
	// http1 is the caller's version.
	http1, websocket bool
	// upload is nil for a request without a body.
	upload *upload

	began  time.Time
	ctx    context.Context
	cancel context.CancelCauseFunc
	// stopWatching keeps the caller's leaving from cancelling ctx.
	stopWatching func() bool
	// movedAt is the time from began at which data last moved, and writers counts the
	// writes that have not returned.
	movedAt atomic.Int64
	writers atomic.Int32

	// status is that of the response, once its head is written. broken means that it
	// must not end as a whole one.
	status int
	broken bool

	mu                                  sync.Mutex
	ended                               bool
	requestTimeout                      time.Duration
	requestTimer, idleTimer, graceTimer *time.Timer
}

func newExchange(w http.ResponseWriter, r *http.Request, caller *callerConn) *Exchange {
	x := &Exchange{w: w, r: r, caller: caller, began: time.Now()}
	_, x.http1 = w.(http.Hijacker) // the request's own version can lie
	x.ctx, x.cancel = context.WithCancelCause(context.Background())
	x.stopWatching = context.AfterFunc(r.Context(), func() { x.cancel(errCallerGone) })
	if r.ContentLength != 0 {
		x.upload = newUpload(x)
	}
	return x
}

// Context ends when the request is cancelled, or its caller has gone.
func (x *Exchange) Context() context.Context { return x.ctx }

// Client returns the caller's address, which is the zero value for a Unix socket.
func (x *Exchange) Client() netip.AddrPort {
	client, _ := netip.ParseAddrPort(x.r.RemoteAddr)
	return client
}

// Elapsed returns the time since the request's head arrived.
func (x *Exchange) Elapsed() time.Duration { return time.Since(x.began) }

// IsHTTP2 reports whether the caller speaks that version.
func (x *Exchange) IsHTTP2() bool { return !x.http1 }

// HasBody reports whether the request has one.
func (x *Exchange) HasBody() bool { return x.upload != nil }

// IsWebSocket reports whether the caller asks for one.
func (x *Exchange) IsWebSocket() bool { return x.websocket }

// CloseCaller ends the caller's connection after the requests that it has begun. Call
// it before the first Send.
func (x *Exchange) CloseCaller() { x.r.Close = true }

// Begin starts to read the body, and starts the timers that are not 0. request runs from
// the end of the request to the end of the response, and idle while nothing moves.
func (x *Exchange) Begin(request, idle time.Duration) {
	x.limitSilence(idle)
	if x.requestTimeout = request; x.upload == nil {
		x.requestEnded()
	} else {
		x.upload.begin()
	}
}

func (x *Exchange) requestEnded() {
	x.mu.Lock()
	defer x.mu.Unlock()
	if limit := x.requestTimeout; limit > 0 && !x.ended {
		x.requestTimer = time.AfterFunc(limit, func() { x.Cancel(Failf(Timeout, "no whole response within the request timeout of %s", limit)) })
	}
}

// limitSilence does nothing if there is a limit already.
func (x *Exchange) limitSilence(limit time.Duration) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if limit <= 0 || x.idleTimer != nil {
		return
	}
	x.idleTimer = time.AfterFunc(limit, func() {
		if left := limit - x.silence(); left <= 0 {
			x.Cancel(Failf(Timeout, "nothing was sent or received within the idle timeout of %s", limit))
		} else {
			x.unlessEnded(func() { x.idleTimer.Reset(left) })
		}
	})
}

func (x *Exchange) unlessEnded(do func()) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if !x.ended {
		do()
	}
}

func (x *Exchange) moved()                 { x.movedAt.Store(int64(x.Elapsed())) }
func (x *Exchange) silence() time.Duration { return x.Elapsed() - time.Duration(x.movedAt.Load()) }

// Stalled reports whether data is waiting for one side to take it, and since when nothing has moved.
func (x *Exchange) Stalled() (silence time.Duration, stalled bool) {
	return x.silence(), x.writers.Load() > 0 || x.upload != nil && x.upload.isBackedUp()
}

// Cancel cuts the request off from the next hop at once. The caller is told why, if it
// can still be told.
func (x *Exchange) Cancel(why *Failure) {
	x.cancel(why)
	if x.writers.Load() > 0 {
		x.unlessEnded(x.interrupt)
	} else {
		x.unlessEnded(func() { x.graceTimer = time.AfterFunc(cancelGrace, func() { x.unlessEnded(x.interrupt) }) })
	}
}

// interrupt fails the writes to a caller that is not reading.
func (x *Exchange) interrupt() {
	if x.http1 {
		x.caller.conn.Abort()
	} else {
		_ = http.NewResponseController(x.w).SetWriteDeadline(x.began) // HTTP/2 has that method
	}
}

// Cancelled returns why the request was cancelled, or nil.
func (x *Exchange) Cancelled() *Failure {
	why, _ := errors.AsType[*Failure](context.Cause(x.ctx))
	return why
}

// explain words an error of the next hop, unless a cancellation has caused it.
func (x *Exchange) explain(kind Kind, format string, args ...any) *Failure {
	if why := x.Cancelled(); why != nil {
		return why
	}
	return &Failure{Kind: kind, Reason: fmt.Sprintf(format, args...)}
}

// End answers with a failure, if there is one, or cuts short a response that has begun. It
// returns the status that the request counts as.
func (x *Exchange) End(failure *Failure) (status int) {
	x.stopWatching()
	if status = x.status; failure != nil {
		status = failure.Status
		x.fail(failure)
	}
	x.cancel(errCallerGone)
	if x.upload != nil {
		x.upload.end()
	}
	x.mu.Lock()
	defer x.mu.Unlock()
	x.ended = true
	for _, timer := range []*time.Timer{x.requestTimer, x.idleTimer, x.graceTimer} {
		if timer != nil {
			timer.Stop()
		}
	}
	return status
}

package forward

import (
	"errors"
	"io"
	"net/http"
	"reflect"
	"slices"
	"sync"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/neterr"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const (
	// MaxReplay is how much of a body is kept until there is a response, for another attempt.
	MaxReplay = 64 << 10
	// continueTimeout is how long clients commonly wait for 100 Continue.
	continueTimeout = time.Second
)

var errUploadClosed = errors.New("the request's body is no longer wanted")

// upload is a request's body. It is read on a goroutine of its own, so that an attempt
// can be abandoned while the caller is silent, and the next can start from the beginning.
type upload struct {
	x *Exchange
	// declared lists the trailers that the caller has announced.
	declared []string
	// expected is set if an HTTP/2 caller waits for 100 Continue, which the first read sends.
	expected wait.Signal

	mu      sync.Mutex
	changed sync.Cond
	// data is what has been read, less the first dropped bytes.
	data    []byte
	dropped int
	keep    bool
	// last is the size of the last read, and err its error.
	last    int
	err     error
	reading bool
	current *uploadReader
}

func newUpload(x *Exchange) *upload {
	u := &upload{x: x, keep: true}
	u.changed.L = &u.mu
	for name := range x.r.Trailer {
		if mayTrail(name) {
			u.declared = append(u.declared, name)
		}
	}
	if !x.http1 && waitsForContinue(x.r.Body) {
		u.expected = wait.NewSignal()
	}
	return u
}

// waitsForContinue looks where net/http keeps that for HTTP/2, having removed the header.
func waitsForContinue(body io.Reader) bool {
	value := reflect.Indirect(reflect.ValueOf(body))
	if value.Kind() != reflect.Struct {
		return false
	}
	field := value.FieldByName("needsContinue")
	return field.Kind() == reflect.Bool && field.Bool()
}

func (u *upload) begin() {
	if x := u.x; x.http1 {
		_ = http.NewResponseController(x.w).EnableFullDuplex() // HTTP/1 has that method
		// net/http would say this at the first read. Once it thinks it has, it leaves it to the program.
		if httpguts.HeaderValuesContainsToken(x.r.Header["Expect"], "100-continue") {
			x.caller.mute(true)
			x.w.WriteHeader(http.StatusContinue)
			x.caller.mute(false)
		}
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	u.startRead()
}

// startRead needs mu, and all of data to have been sent.
func (u *upload) startRead() {
	if !u.keep || len(u.data) > MaxReplay {
		u.keep, u.dropped, u.data = false, u.dropped+len(u.data), u.data[:0]
	}
	size := smallBuffer
	if u.last >= smallBuffer {
		size = largeBuffer
	}
	if len(u.data) == 0 && cap(u.data) > 2*size {
		u.data = nil
	}
	u.data, u.reading = slices.Grow(u.data, size), true
	go u.read(u.data[len(u.data):len(u.data)+size], u.dropped+len(u.data) == 0)
}

func (u *upload) read(into []byte, first bool) {
	x := u.x
	if first && u.expected != nil {
		select {
		case <-u.expected:
		case <-time.After(continueTimeout):
		case <-x.ctx.Done():
			u.finishRead(0, errUploadClosed)
			return
		}
	}
	n, err := x.r.Body.Read(into)
	if x.moved(); errors.Is(err, io.EOF) {
		x.requestEnded()
	} else if err != nil && x.r.Context().Err() != nil {
		x.cancel(errCallerGone)
	} else if err != nil {
		x.cancel(Failf(BadRequest, "the request's body cannot be read: %v", neterr.Plain(err)))
	}
	u.finishRead(n, err)
}

func (u *upload) finishRead(n int, err error) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.data, u.last, u.err, u.reading = u.data[:len(u.data)+n], n, err, false
	u.changed.Broadcast()
}

// Rewind reports whether the request can be sent again. If so, it takes the body from the last attempt.
func (x *Exchange) Rewind() bool {
	u := x.upload
	if u == nil {
		return x.ctx.Err() == nil
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.dropped > 0 || x.ctx.Err() != nil {
		return false
	}
	u.current = nil
	u.changed.Broadcast()
	return true
}

// stopKeeping reports whether the caller has sent all of the body.
func (u *upload) stopKeeping() bool {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.keep = false
	return errors.Is(u.err, io.EOF)
}

func (u *upload) isBackedUp() bool {
	u.mu.Lock()
	defer u.mu.Unlock()
	return !u.reading && u.err == nil
}

// end returns when nothing reads the body any more, as net/http requires of a handler.
func (u *upload) end() {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.current = nil
	u.changed.Broadcast()
	if errors.Is(u.err, io.EOF) {
		return
	}
	if u.x.http1 {
		_ = u.x.caller.SetReadDeadline(u.x.began) // else the read fails anyway
	} else {
		_ = u.x.r.Body.Close() // it never fails
	}
	for u.reading {
		u.changed.Wait()
	}
}

// uploadReader is the body for one attempt.
type uploadReader struct {
	*upload

	offset int
	// trailer is filled in at the end of the body.
	trailer http.Header
	// flush, if set, is called before a read that has to wait.
	flush func() error
}

func (u *upload) newReader() *uploadReader {
	r := &uploadReader{upload: u}
	// Only HTTP/1 passes on trailers that were not announced.
	if len(u.declared) > 0 || u.x.http1 && u.x.r.ContentLength < 0 {
		r.trailer = http.Header{}
	}
	for _, name := range u.declared {
		r.trailer[name] = nil
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	u.current = r
	return r
}

func (r *uploadReader) Read(into []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for flushed := r.flush == nil; ; {
		switch {
		case r.current != r:
			return 0, errUploadClosed
		case r.offset < r.dropped+len(r.data):
			n := copy(into, r.data[r.offset-r.dropped:])
			r.offset += n
			r.x.moved()
			return n, nil
		case errors.Is(r.err, io.EOF):
			r.copyTrailer()
			return 0, io.EOF
		case r.err != nil:
			return 0, r.err
		case !r.reading:
			r.startRead()
		case !flushed:
			r.mu.Unlock()
			err := r.flush()
			r.mu.Lock()
			if flushed = true; err != nil {
				return 0, err
			}
		default:
			r.changed.Wait()
		}
	}
}

func (r *uploadReader) copyTrailer() {
	for name, values := range r.x.r.Trailer {
		if r.trailer != nil && mayTrail(name) {
			r.trailer[name] = values
		}
	}
}

// Close interrupts a Read.
func (r *uploadReader) Close() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.current == r {
		r.current = nil
		r.changed.Broadcast()
	}
	return nil
}

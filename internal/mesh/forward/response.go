package forward

import (
	"errors"
	"io"
	"maps"
	"net/http"
	"net/textproto"
	"slices"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/httprule"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/neterr"
)

// Response is the head of a response, whose body is still to be read. It must be passed
// to Respond, or discarded.
type Response struct {
	Status int
	// Header may be changed before Respond.
	Header textproto.MIMEHeader

	from *Pool
	head *http.Response
	// bodyHasBegun means that the first read will not have to wait.
	bodyHasBegun bool
	// tunnel is set after an upgrade.
	tunnel *http1Conn
	// release ends the attempt. whole says whether the body was read to its end.
	release func(whole bool)
}

// Discard drops the response.
func (r *Response) Discard() { r.release(false) }

// inform passes on a 1xx response.
func (x *Exchange) inform(status int, header http.Header) {
	x.moved()
	if status == http.StatusContinue && x.upload != nil && x.upload.expected != nil {
		defer x.upload.expected.Notify()
	}
	if x.r.ProtoAtLeast(1, 1) {
		removeHopByHop(header)
		maps.Copy(x.w.Header(), header)
		x.writers.Add(1)
		x.w.WriteHeader(status)
		x.writers.Add(-1)
		clear(x.w.Header())
	}
}

func (x *Exchange) writeHeader(status int) {
	header := x.w.Header()
	// The rest of an upload may never come, and then there is no telling where the next request starts.
	if unfinished := x.upload != nil && !x.upload.stopKeeping(); (x.r.Close || x.http1 && unfinished) && status != http.StatusSwitchingProtocols {
		header.Set("Connection", "close")
	}
	// A name with no value keeps net/http from making one up.
	for _, name := range []string{"Date", "Content-Type", "Content-Length"} {
		if _, set := header[name]; !set && (name != "Content-Length" || !x.http1) {
			header[name] = nil
		}
	}
	x.status = status
	x.w.WriteHeader(status)
	clear(header) // from here on it holds the trailers
}

// Respond passes a response on to the caller, to its end.
func (x *Exchange) Respond(r *Response) *Failure {
	x.moved()
	header := x.w.Header()
	maps.Copy(header, http.Header(r.Header))
	if r.tunnel != nil {
		defer r.Discard()
		return x.carryWebSocket(r.tunnel)
	}
	length := r.head.ContentLength
	if x.r.Method == http.MethodHead || r.Status == http.StatusNotModified {
		length = 0
	} else if len(r.head.Trailer) > 0 {
		header["Trailer"], length = slices.Sorted(maps.Keys(r.head.Trailer)), -1
		delete(header, "Content-Length")
	}
	x.writeHeader(r.Status)
	readErr, writeErr := x.copyBody(r, length)
	if readErr != nil || writeErr != nil {
		r.Discard()
		if writeErr != nil {
			return x.explain(CallerGone, "%s", errCallerGone.Reason)
		}
		return x.explain(NoResponse, "%s broke off its response: %v", r.from.Name, neterr.Plain(readErr))
	}
	for name, values := range r.head.Trailer {
		if len(values) > 0 && mayTrail(name) {
			header[http.TrailerPrefix+name] = values
		}
	}
	r.release(true)
	x.status = httprule.EffectiveStatus(httprule.EffectiveStatus(r.Status, r.Header), textproto.MIMEHeader(r.head.Trailer))
	return nil
}

// copyBody holds nothing back, but lets a short response leave in one piece. One with no
// body must do so, or gRPC's error before the first message would read as a broken stream.
func (x *Exchange) copyBody(r *Response, length int64) (readErr, writeErr error) {
	if length != 0 && !r.bodyHasBegun {
		if err := x.write(nil, true); err != nil {
			return nil, err
		}
	}
	var buffer copyBuffer
	defer buffer.release()
	n := 0
	if length > 0 {
		n = largeBuffer // it is given back soon, and so cheaper than a small one
	}
	for {
		space := buffer.after(n)
		n, readErr = r.head.Body.Read(space)
		whole := errors.Is(readErr, io.EOF)
		if whole {
			x.stopWatching() // a caller that has its response may leave, and its upload must still arrive
		}
		if n > 0 || length < 0 || !whole {
			if err := x.write(space[:n], !whole || length < 0); err != nil {
				return nil, err
			}
		}
		if whole {
			return nil, nil
		} else if readErr != nil {
			return readErr, nil
		}
	}
}

func (x *Exchange) write(data []byte, flush bool) (err error) {
	x.moved()
	x.writers.Add(1)
	defer x.writers.Add(-1)
	if len(data) > 0 {
		_, err = x.w.Write(data)
	}
	if err == nil && flush {
		err = http.NewResponseController(x.w).Flush()
	}
	return err
}

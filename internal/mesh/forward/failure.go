package forward

import (
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/printable"
)

// Kind is a class of the proxy's own replies.
type Kind struct {
	Status int
	// Name is the error's in the Proxy-Status header, from RFC 9209.
	Name string
	// code is gRPC's, as Envoy chooses it.
	code int
}

// The values of Kind.
var (
	Redirect     = Kind{http.StatusTemporaryRedirect, "proxy_internal_response", 13}
	BadRequest   = Kind{http.StatusBadRequest, "http_request_error", 13}
	Denied       = Kind{http.StatusForbidden, "http_request_denied", 7}
	NoRoute      = Kind{http.StatusNotFound, "destination_not_found", 12}
	HeadTooLarge = Kind{http.StatusRequestHeaderFieldsTooLarge, "http_request_error", 8}
	CallerGone   = Kind{499, "connection_terminated", 1} // nginx's number
	NoResponse   = Kind{http.StatusBadGateway, "http_response_incomplete", 14}
	Unavailable  = Kind{http.StatusServiceUnavailable, "destination_unavailable", 14}
	OverLimit    = Kind{http.StatusServiceUnavailable, "connection_limit_reached", 14}
	Timeout      = Kind{http.StatusGatewayTimeout, "http_response_timeout", 14}
)

// Failure is why a request got no whole response from a program.
type Failure struct { //nolint:errname // it is a reply, and an error only to be a context's cause
	Kind

	Reason string
	// Undelivered means that the request cannot have reached the program.
	Undelivered bool
	// stale means that only the connection was at fault, and that a new one may work.
	stale bool
}

var errCallerGone = &Failure{Kind: CallerGone, Reason: "the caller has gone"}

// Failf returns a failure. One that is Unavailable or OverLimit is Undelivered.
func Failf(kind Kind, format string, args ...any) *Failure {
	return &Failure{Kind: kind, Reason: fmt.Sprintf(format, args...), Undelivered: kind == Unavailable || kind == OverLimit}
}

func (f *Failure) Error() string { return f.Reason }

// undeliveredHeader tells the caller's proxy that it may send a request elsewhere. It
// holds the service's identity and the reason, and goes no further than one hop.
const undeliveredHeader = "Leaf-Undelivered"

func (s Side) markUndelivered(header http.Header, reason string) {
	if s.Identity != "" {
		header[undeliveredHeader] = []string{s.Identity + " " + reason}
	}
}

// takeUndelivered believes only the service that was called. A program behind another
// proxy may have passed on what a third service told it.
func takeUndelivered(header http.Header, identity string) (reason string, marked bool) {
	reason, marked = strings.CutPrefix(header.Get(undeliveredHeader), identity+" ")
	delete(header, undeliveredHeader)
	return reason, marked && identity != ""
}

func (x *Exchange) isGRPC() bool {
	rest, found := strings.CutPrefix(x.r.Header.Get("Content-Type"), "application/grpc")
	return found && (rest == "" || rest[0] == '+' || rest[0] == ';')
}

func (x *Exchange) fail(f *Failure) {
	reason := printable.Line(f.Reason)
	if f.Kind == Denied {
		reason = "RBAC: access denied: " + reason // Envoy's words, which people search for
	}
	text := fmt.Sprintf("%s (%s, %s)", reason, nomad.PluginName, x.caller.side.Name)
	switch header := x.w.Header(); {
	case f.Kind == CallerGone, x.status != 0 && (x.http1 || !x.isGRPC()):
		if x.broken = true; x.http1 {
			if f.Kind == NoResponse {
				x.caller.conn.Flush()
			}
			x.caller.conn.Abort()
		}
	case x.status != 0:
		header.Set(http.TrailerPrefix+"Grpc-Status", strconv.Itoa(f.code))
		header.Set(http.TrailerPrefix+"Grpc-Message", url.PathEscape(text))
	default:
		header.Set("Proxy-Status", fmt.Sprintf("%+q; error=%s", x.caller.side.Name, f.Name))
		if f.Undelivered {
			x.caller.side.markUndelivered(header, reason)
		}
		x.reply(f.Kind, text)
	}
}

func (x *Exchange) reply(kind Kind, text string) {
	header := x.w.Header()
	if x.isGRPC() {
		header.Set("Content-Type", "application/grpc")
		header.Set("Grpc-Status", strconv.Itoa(kind.code))
		header.Set("Grpc-Message", url.PathEscape(text))
		x.writeHeader(http.StatusOK)
		return
	}
	if kind == Redirect {
		// A client would take two slashes for another host.
		header.Set("Location", "/"+strings.TrimLeft(x.Request.Path, `/\`)+x.Request.Query)
	}
	header.Set("Content-Type", "text/plain; charset=utf-8")
	header.Set("X-Content-Type-Options", "nosniff")
	x.writeHeader(kind.Status)
	_, _ = io.WriteString(x.w, text+"\n") // the caller has gone
}

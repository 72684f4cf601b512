package forward

import (
	"net/http"
	"net/textproto"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/httprule"
)

// CallerHeader tells a program who is calling. No caller's own is passed on.
const CallerHeader = "X-Forwarded-Client-Cert"

// lineCost is what HTTP/2 counts for each header besides its text.
const lineCost = 32

// Prepare sets Request to what the next hop would receive, so that this can be judged.
// Set HTTP2 first. defaultHost is for a request that names none.
func (x *Exchange) Prepare(defaultHost string) *Failure {
	r := x.r
	x.Request = httprule.Request{Method: r.Method, Host: r.Host, Header: textproto.MIMEHeader(r.Header)}
	if r.Host == "" {
		x.Request.Host = defaultHost
	}
	// HTTP/2 leaves these unchecked, and in HTTP/1 they could start another request.
	switch {
	case r.Method == http.MethodConnect:
		return Failf(Denied, "CONNECT is not allowed")
	case !httpguts.ValidHeaderFieldName(r.Method) || r.Method == "PRI":
		return Failf(BadRequest, "the request's method is not valid")
	case !httpguts.ValidHostHeader(r.Host) || strings.Contains(r.Host, "%"):
		return Failf(BadRequest, "the request's host is not valid")
	}
	if err := x.Request.SetTarget(originForm(r)); err != nil {
		return Failf(BadRequest, "%v", err)
	}
	size := len(r.Method) + len(r.Host) + len(r.RequestURI) + 4*lineCost
	for name, values := range r.Header {
		for i := range values {
			values[i], size = textproto.TrimString(values[i]), size+len(name)+len(values[i])+lineCost
		}
	}
	if limit := x.caller.headerBytes; size > limit {
		return Failf(HeadTooLarge, "the request's headers are longer than %d KiB", limit>>10)
	}
	x.prepareHeader(r.Header)
	return nil
}

// originForm drops the scheme and the host that a client gives a forward proxy.
func originForm(r *http.Request) string {
	_, rest, isAbsolute := strings.Cut(r.RequestURI, "://")
	if !isAbsolute || r.URL.Host == "" {
		return r.RequestURI
	}
	if i := strings.IndexAny(rest, "/?#"); i >= 0 {
		return "/" + strings.TrimPrefix(rest[i:], "/")
	}
	return "/"
}

func (x *Exchange) prepareHeader(header http.Header) {
	// Any other offer of an upgrade is dropped, as HTTP allows.
	x.websocket = x.http1 && x.r.ProtoAtLeast(1, 1) && x.r.Method == http.MethodGet && x.upload == nil && isWebSocket(header)
	takesTrailers := httpguts.HeaderValuesContainsToken(header["Te"], "trailers")
	removeHopByHop(header)
	for name := range header {
		if isCallerHeader(name) || name == "Host" || name == "Trailer" || name == "Content-Length" {
			delete(header, name)
		}
	}
	if x.websocket {
		header["Connection"], header["Upgrade"], x.HTTP2 = []string{"Upgrade"}, []string{"websocket"}, false
	}
	if takesTrailers {
		header["Te"] = []string{"trailers"}
	}
	if length := x.contentLength(); length > 0 {
		header["Content-Length"] = []string{strconv.FormatInt(length, 10)}
	}
	if x.upload != nil && x.upload.expected != nil {
		header["Expect"] = []string{"100-continue"}
	}

	// net/http sends only the first line of this one, and its own in place of none.
	if agent := strings.Join(header["User-Agent"], ","); agent == "" {
		header["User-Agent"] = nil
	} else if len(header["User-Agent"]) > 1 {
		header["User-Agent"] = []string{agent}
	}
	if x.HTTP2 && len(header["Cookie"]) > 0 {
		header["Cookie"] = joinCookies(header["Cookie"])
	}
}

// joinCookies makes one line, as the receiver of HTTP/2 would.
func joinCookies(lines []string) []string {
	cookies := strings.Split(strings.Join(lines, ";"), ";")
	for i := range cookies {
		cookies[i] = textproto.TrimString(cookies[i])
	}
	if cookies = slices.DeleteFunc(cookies, func(cookie string) bool { return cookie == "" }); len(cookies) == 0 {
		return nil
	}
	return []string{strings.Join(cookies, "; ")}
}

func isWebSocket(header http.Header) bool {
	return httpguts.HeaderValuesContainsToken(header["Connection"], "upgrade") && strings.EqualFold(header.Get("Upgrade"), "websocket")
}

// isCallerHeader allows for programs that read an underscore as a hyphen.
func isCallerHeader(name string) bool {
	return len(name) == len(CallerHeader) && strings.EqualFold(strings.ReplaceAll(name, "_", "-"), CallerHeader)
}

func removeHopByHop(header http.Header) {
	for _, line := range header["Connection"] {
		for name := range strings.SplitSeq(line, ",") {
			header.Del(textproto.TrimString(name))
		}
	}
	for _, name := range httprule.HopByHop() {
		delete(header, name)
	}
}

// mayTrail is false for what must not come after the body, where no rule sees it.
func mayTrail(name string) bool {
	return httpguts.ValidHeaderFieldName(name) && httpguts.ValidTrailerHeader(name) && !isCallerHeader(name) && !slices.Contains(httprule.HopByHop(), name)
}

// contentLength is -1 for a body that goes in chunks, as one with trailers must.
func (x *Exchange) contentLength() int64 {
	if x.upload != nil && len(x.upload.declared) > 0 {
		return -1
	}
	return x.r.ContentLength
}

// isSafe reports whether the request only reads, by HTTP's definition.
func (x *Exchange) isSafe() bool {
	return x.upload == nil && slices.Contains([]string{http.MethodGet, http.MethodHead, http.MethodOptions}, x.Request.Method)
}

// outgoing returns the request for one attempt, and its body if it has one.
func (x *Exchange) outgoing() (*http.Request, *uploadReader) {
	r := &x.Request
	target := &url.URL{Scheme: "http", Host: r.Host, Opaque: r.Path, RawQuery: strings.TrimPrefix(r.Query, "?"), ForceQuery: r.Query != ""}
	if strings.HasPrefix(r.Path, "//") {
		// As Opaque, this would be taken for a host. httprule has seen to it that RawPath is used.
		target.Path, _ = url.PathUnescape(r.Path)
		target.Opaque, target.RawPath = "", r.Path
	}
	out := &http.Request{Method: r.Method, URL: target, Host: r.Host, Header: http.Header(r.Header), Close: x.LastOnConnection && !x.HTTP2 && !x.websocket}
	if x.upload == nil {
		return out, nil
	}
	if out.ContentLength = x.contentLength(); out.ContentLength < 0 {
		out.TransferEncoding = []string{"chunked"}
	}
	body := x.upload.newReader()
	out.Body, out.Trailer = body, body.trailer
	return out, body
}

// Package httprule has what the mesh says about HTTP requests: how their paths are
// normalised, which of them a rule matches, and how a route changes and repeats them.
// It does no I/O. The tags of its types are part of a snapshot's stored format.
package httprule

import (
	"errors"
	"net/textproto"
	"net/url"
	"strings"
)

// Request is the head of a request, spelled as it will be sent on.
type Request struct {
	Method, Host string
	// Path has its escapes. Query starts with the question mark, unless there is none.
	Path, Query string
	// Header has canonical names. One with no values is absent.
	Header textproto.MIMEHeader

	// literal means that the operator has turned normalisation off.
	literal bool
}

// SetTarget sets Path and Query from what stands between the method and the version.
func (r *Request) SetTarget(target string) error {
	if strings.ContainsFunc(target, func(c rune) bool { return c <= ' ' || c == 0x7f || c == '#' }) {
		return errors.New("the request's target has a space, a control character or a #")
	}
	path, _, _ := strings.Cut(target, "?")
	if !strings.HasPrefix(path, "/") && target != "*" {
		return errors.New("the request's path does not start with /")
	}
	if _, err := url.PathUnescape(path); err != nil {
		return errors.New("the request's path has a % that starts no escape")
	}
	r.Query = target[len(path):]
	r.setPath(path)
	return nil
}

func (r *Request) setPath(path string) {
	// net/http can send a path that starts with two slashes only if it is properly escaped.
	if r.Path = path; strings.HasPrefix(path, "//") {
		r.Path = escape(path)
	}
}

// values takes a name from HeaderName.
func (r *Request) values(name string) []string {
	switch name {
	case hostName:
		return []string{r.Host}
	case ":method":
		return []string{r.Method}
	case ":path":
		return []string{r.Path + r.Query}
	case ":scheme":
		return []string{"http"}
	}
	return r.Header[name]
}

const hostName = ":authority"

// HeaderName returns the one spelling of a header's name, or of a pseudo-header's.
func HeaderName(name string) string {
	if name = strings.ToLower(name); name == "host" {
		return hostName
	}
	return textproto.CanonicalMIMEHeaderKey(name)
}

// parameter returns the first value of a query parameter. Like Envoy, it decodes nothing.
func (r *Request) parameter(name string) (value string, found bool) {
	for pair := range strings.SplitSeq(strings.TrimPrefix(r.Query, "?"), "&") {
		if key, value, _ := strings.Cut(pair, "="); key == name {
			return value, true
		}
	}
	return "", false
}

func (r *Request) cookie(name string) (value string, found bool) {
	for _, line := range r.Header["Cookie"] {
		for pair := range strings.SplitSeq(line, ";") {
			if key, value, _ := strings.Cut(textproto.TrimString(pair), "="); key == name {
				return strings.Trim(value, `"`), true
			}
		}
	}
	return "", false
}

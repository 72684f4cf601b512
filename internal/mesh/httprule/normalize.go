package httprule

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// Normalization is what the mesh config entry asks of inbound requests. Its zero value
// is Consul's default.
type Normalization struct {
	// Disabled leaves dot segments, backslashes and escapes as they are.
	Disabled       bool     `json:"disabled,omitempty"`
	MergeSlashes   bool     `json:"merge_slashes,omitempty"`
	EscapedSlashes Handling `json:"escaped_slashes,omitempty"`
	// Underscores is for headers with one in their name.
	Underscores Handling `json:"underscores,omitempty"`
}

// Handling is what becomes of a doubtful part of a request. An unknown value rejects.
type Handling string

// The values of Handling. Unescape and Redirect are for slashes, and Drop is for headers.
const (
	Keep     Handling = ""
	Reject   Handling = "reject"
	Unescape Handling = "unescape"
	Redirect Handling = "redirect"
	Drop     Handling = "drop"
)

// ErrRedirect means that the caller must ask again, for the request's new path.
var ErrRedirect = errors.New("the path has an escaped slash")

// Apply changes a request into the one that is judged and sent on. Its path must have
// passed SetTarget.
func (n Normalization) Apply(r *Request) error {
	if n.Underscores != Keep {
		for name := range r.Header {
			if !strings.Contains(name, "_") {
				continue
			}
			if n.Underscores != Drop {
				return fmt.Errorf("the mesh refuses headers with an underscore in their name, such as %.64s", name)
			}
			delete(r.Header, name)
		}
	}
	path, redirect := r.Path, false
	if n.EscapedSlashes != Keep {
		path = unescape(path, func(c byte) bool { return c == '/' || c == '\\' })
		if path != r.Path && n.EscapedSlashes != Unescape {
			if redirect = n.EscapedSlashes == Redirect; !redirect {
				return errors.New("the mesh refuses paths with an escaped slash")
			}
		}
	}
	if r.literal = n.Disabled; !n.Disabled {
		if strings.Contains(path, "%00") {
			return errors.New("the request's path has a NUL")
		}
		path = resolveDots(escape(strings.ReplaceAll(unescape(path, isUnreserved), `\`, "/")))
	}
	if n.MergeSlashes {
		path = mergeSlashes(path)
	}
	if r.setPath(path); redirect {
		return ErrRedirect
	}
	return nil
}

func isUnreserved(c byte) bool {
	return 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' || '0' <= c && c <= '9' || c == '-' || c == '.' || c == '_' || c == '~'
}

// unescape decodes the chosen characters, and leaves other escapes as they are spelled.
func unescape(path string, chosen func(byte) bool) string {
	if !strings.Contains(path, "%") {
		return path
	}
	var out strings.Builder
	for i := 0; i < len(path); i++ {
		c := path[i]
		if c == '%' && i+2 < len(path) {
			if code, err := strconv.ParseUint(path[i+1:i+3], 16, 8); err == nil && chosen(byte(code)) {
				c, i = byte(code), i+2
			}
		}
		out.WriteByte(c)
	}
	return out.String()
}

// escape encodes the characters that a URL's path may not hold.
func escape(path string) string {
	forbidden := func(c rune) bool { return c > '~' || strings.ContainsRune("\"<>\\^`{|}", c) }
	if !strings.ContainsFunc(path, forbidden) {
		return path
	}
	var out strings.Builder
	for _, c := range []byte(path) {
		if forbidden(rune(c)) {
			fmt.Fprintf(&out, "%%%02X", c)
		} else {
			out.WriteByte(c)
		}
	}
	return out.String()
}

// resolveDots follows RFC 3986. path.Clean would also merge slashes, and drop a last one.
func resolveDots(path string) string {
	if !strings.Contains(path, "/.") {
		return path
	}
	var kept []string
	segments := strings.Split(path[1:], "/")
	for i, segment := range segments {
		if segment == ".." && len(kept) > 0 {
			kept = kept[:len(kept)-1]
		}
		if segment != "." && segment != ".." {
			kept = append(kept, segment)
		} else if i == len(segments)-1 {
			kept = append(kept, "")
		}
	}
	return "/" + strings.Join(kept, "/")
}

func mergeSlashes(path string) string {
	for strings.Contains(path, "//") {
		path = strings.ReplaceAll(path, "//", "/")
	}
	return path
}

// lenientPaths returns a path as the most lenient programs read it: they decode every
// escape, merge slashes, and drop each segment's parameters, before or after decoding. If
// that uncovers a "..", where it leads depends on the program, and known is false.
func lenientPaths(path string) (lenient [2]string, known bool) {
	if !strings.ContainsAny(path, "%;") && !strings.Contains(path, "//") {
		return [2]string{path, path}, true
	}
	known = true
	for i, reading := range []string{path, dropParameters(path)} {
		reading = unescape(reading, func(byte) bool { return true })
		reading = dropParameters(strings.ReplaceAll(reading, `\`, "/"))
		known = known && !slices.Contains(strings.Split(reading, "/"), "..")
		lenient[i] = resolveDots(mergeSlashes(reading))
	}
	return lenient, known
}

func dropParameters(path string) string {
	segments := strings.Split(path, "/")
	for i := range segments {
		segments[i], _, _ = strings.Cut(segments[i], ";")
	}
	return strings.Join(segments, "/")
}

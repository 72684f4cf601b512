package httprule

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// Match holds for a request that passes all of its tests. Its zero value holds for any.
type Match struct {
	Path Text `json:"path,omitzero"`
	// Methods is empty for any method.
	Methods []string `json:"methods,omitempty"`
	Headers []Field  `json:"headers,omitempty"`
	Query   []Field  `json:"query,omitempty"`
}

// Text is a test of one value. At most one of its strings and Regex is set, and with
// none it passes any value.
type Text struct {
	Exact    string `json:"exact,omitempty"`
	Prefix   string `json:"prefix,omitempty"`
	Suffix   string `json:"suffix,omitempty"`
	Contains string `json:"contains,omitempty"`
	// Regex comes from WholeValue. IgnoreCase does not apply to it.
	Regex      *regexp.Regexp `json:"regex,omitempty"`
	IgnoreCase bool           `json:"ignore_case,omitempty"`
}

// Field is a test of a header or a query parameter. With an empty Text it tests that
// there is one.
type Field struct {
	// Name comes from HeaderName, for a header.
	Name string `json:"name"`
	Text
	Invert bool `json:"invert,omitempty"`
}

// WholeValue compiles a regular expression that must match from the first byte to the last.
func WholeValue(expression string) (*regexp.Regexp, error) {
	// Alone first, or one such as "a)|(b" would escape the anchors.
	if _, err := regexp.Compile(expression); err != nil {
		return nil, err
	}
	return regexp.Compile(`^(?:` + expression + `)$`)
}

func (t Text) isEmpty() bool { return t == Text{IgnoreCase: t.IgnoreCase} }

func (t Text) passes(value string) bool {
	if t.Regex != nil {
		return t.Regex.MatchString(value)
	}
	if t.IgnoreCase {
		value, t.Exact, t.Prefix, t.Suffix, t.Contains = lower(value), lower(t.Exact), lower(t.Prefix), lower(t.Suffix), lower(t.Contains)
	}
	return (t.Exact == "" || value == t.Exact) && strings.HasPrefix(value, t.Prefix) && strings.HasSuffix(value, t.Suffix) && strings.Contains(value, t.Contains)
}

// lower changes only ASCII. strings.ToLower would take the Kelvin sign for a K.
func lower(text string) string {
	out := []byte(text)
	for i, c := range out {
		if 'A' <= c && c <= 'Z' {
			out[i] += 'a' - 'A'
		}
	}
	return string(out)
}

// passes tests a repeated header as one value. An absent one fails even an inverted
// test, unless that is for its presence.
func (f Field) passes(values []string) bool {
	if len(values) == 0 {
		return f.Invert && f.isEmpty()
	}
	return f.Text.passes(strings.Join(values, ",")) != f.Invert
}

// Matches goes by the request's spelling, as Envoy does. Routes use it.
func (m Match) Matches(r *Request) bool {
	if !m.Path.passes(r.Path) || len(m.Methods) > 0 && !slices.Contains(m.Methods, r.Method) {
		return false
	}
	for _, f := range m.Query {
		if value, found := r.parameter(f.Name); !found || !f.Text.passes(value) {
			return false
		}
	}
	return !slices.ContainsFunc(m.Headers, func(f Field) bool { return !f.passes(r.values(f.Name)) })
}

// SurelyMatches is Matches, unless a program could take the path to lead elsewhere.
// Permissions that allow use it.
func (m Match) SurelyMatches(r *Request) bool {
	if !m.Matches(r) {
		return false
	}
	_, known := lenientPaths(r.Path)
	return known || r.literal || m.Path.isEmpty() || m.Path == Text{Prefix: "/"}
}

// MayMatch also holds if a lenient program could read the request as one that matches.
// Permissions that deny use it. They have no Query.
func (m Match) MayMatch(r *Request) bool {
	if len(m.Methods) > 0 && !slices.ContainsFunc(m.Methods, func(method string) bool { return strings.EqualFold(method, r.Method) }) {
		return false
	}
	for _, f := range m.Headers {
		if !f.mayPass(r.values(f.Name)) {
			return false
		}
	}
	return m.Path.passes(r.Path) || !r.literal && m.Path.mayPassPath(r.Path)
}

// mayPass allows for a program that reads only one of a header's lines, and for a host in another case.
func (f Field) mayPass(values []string) bool {
	if f.passes(values) {
		return true
	}
	f.IgnoreCase = f.IgnoreCase || f.Name == hostName
	return slices.ContainsFunc(values, func(value string) bool { return f.passes([]string{value}) })
}

func (t Text) mayPassPath(path string) bool {
	lenient, known := lenientPaths(path)
	if !known || lenient == [2]string{path, path} {
		return !known
	}
	// The rule itself may have escapes, which the caller has spelled otherwise.
	exact, _ := lenientPaths(t.Exact)
	prefix, _ := lenientPaths(t.Prefix)
	decoded := Text{Exact: exact[0], Prefix: prefix[0], Regex: t.Regex}
	return slices.ContainsFunc(lenient[:], func(path string) bool { return t.passes(path) || decoded.passes(path) })
}

// String describes the match for an operator.
func (m Match) String() string {
	var parts []string
	if len(m.Methods) > 0 {
		parts = append(parts, strings.Join(m.Methods, " or "))
	}
	if !m.Path.isEmpty() {
		parts = append(parts, "path "+m.Path.String())
	}
	for _, f := range m.Headers {
		parts = append(parts, "header "+f.String())
	}
	for _, f := range m.Query {
		parts = append(parts, "parameter "+f.String())
	}
	if len(parts) == 0 {
		return "any request"
	}
	return strings.Join(parts, ", ")
}

func (f Field) String() string {
	if f.Invert {
		return f.Name + " not " + f.Text.String()
	}
	return f.Name + " " + f.Text.String()
}

func (t Text) String() string {
	if t.Regex != nil {
		return "matching " + t.Regex.String()
	}
	for _, test := range [][2]string{{"equal to", t.Exact}, {"starting with", t.Prefix}, {"ending in", t.Suffix}, {"containing", t.Contains}} {
		if test[1] != "" && t.IgnoreCase {
			return fmt.Sprintf("%s %q in any case", test[0], test[1])
		} else if test[1] != "" {
			return fmt.Sprintf("%s %q", test[0], test[1])
		}
	}
	return "present"
}
